"""The catalogue of warnings. A code never changes. The manual's page is made from this file's text."""

from enum import StrEnum, auto

from robustbench_nas.core.results import ResultWarning


class Code(StrEnum):
    """A warning's code. Calling it with a message gives the warning."""

    @staticmethod
    def _generate_next_value_(name: str, *_: object) -> str:
        return name.lower().replace("_", "-")

    def __call__(self, message: str) -> ResultWarning:
        return ResultWarning(code=self.value, message=message)

    # Reading a model.
    SEVERAL_WEIGHT_SETS = auto()
    """The checkpoint has other weights that fit, such as averaged ones."""
    UNUSED_WEIGHTS = auto()
    """The checkpoint has values that the model has no place for."""
    STORED_NORMALISATION = auto()
    """The checkpoint's mean and std were taken from outside its state dict, or as being for 0 to 255."""
    UNTRAINED_WEIGHTS = auto()
    """The weights still look as an initialiser leaves them."""
    EXTRA_OUTPUT = auto()
    """The model has one output more than the data has classes."""
    OTHER_IMAGE_SIZE = auto()
    """Pretrained weights are for another size of image."""
    PUBLISHED_ACCURACY = auto()
    """A model of RobustBench's zoo misses its published clean accuracy, by more than the choice of images
    explains. The weights are not that model's."""

    # Reading data. These reach every row that was trained or evaluated on the data.
    ONE_CLASS = auto()
    """All images fall in one class, so the subfolders may not be the classes."""
    MISSING_IMAGES = auto()
    """The file of labels, or the list of test images, names images that are not there."""
    BIT_DEPTH = auto()
    """16-bit images leave their top bits unused, so their depth was inferred."""
    DARK_IMAGES = auto()
    """The pixels are so dark that they may have been scaled twice."""

    # The fit of model and data.
    NEAR_CHANCE = auto()
    """Clean accuracy is about what guessing gives. The message names the cause if one of these changes fixes
    it: adding or removing a normalisation, BGR, inverted grey, or labels off by one or in another order."""
    MISMATCHED_INPUT = auto()
    """Clean accuracy is under 80%, and one of the same changes raises it by over 15 points."""
    NORMALISED_TWICE = auto()
    """The model normalises its input itself, and is no worse without the given `mean` and `std`."""
    SEVERAL_OUTPUTS = auto()
    """The model returns tensors of several widths, and none has exactly one column for each label. The
    narrowest was taken for the logits."""

    # The model's outputs and gradients. These come from probes of up to 32 correctly classified images. On a
    # CPU, if the attacks met only sound gradients, a few images are probed first, and the rest only if those
    # give cause for doubt.
    ZERO_GRADIENTS = auto()
    """The gradient is zero, at the image or a random point near it, for over 10% of the images, or autograd
    fails on the model. The cascade then lets Square decide."""
    NAN_GRADIENTS = auto()
    """A gradient is NaN or infinite. NaN entries count as zero, and the cascade lets Square decide those
    images."""
    MISLEADING_GRADIENTS = auto()
    """For over 20% of the images, five steps up the gradient do less harm than the opposite perturbation."""
    ROBUST_AT_HUGE_EPS = auto()
    """Over 25% of the images survive 10 steps of margin PGD at L∞ ε = 1."""
    PROBABILITIES = auto()
    """The outputs are non-negative and sum to 1 within 0.001. Attacks see the logits before them, or else
    their logarithm."""
    SATURATED_LOGITS = auto()
    """The top logit leads by a median of over 100. The cascade and `cw` are unaffected."""
    RANDOM_MODEL = auto()
    """Six passes differ by over 0.01% of the two leading outputs. [Attacks average several passes, and
    verdicts are votes](../analysis.md#random-models)."""
    BATCH_DEPENDENT = auto()
    """Replacing half a batch moves the other images' logits by over 0.1% of the leading two."""
    STATEFUL_MODEL = auto()
    """A query changes the answer to the next. The model answers each from the state in which it came."""
    NAN_LOGITS = auto()
    """A clean or attacked image, anywhere in the test set, gives NaN. It counts as misclassified."""

    # One attack.
    SEEN_THROUGH = auto()
    """The attack followed a [stand-in](../evaluating.md#seeing-through-a-model)."""
    GRADIENT_MASKING = auto()
    """In `cascade` or `autoattack`, Square breaks over 0.2% of the images, and at least two, that the
    gradient attacks missed. The cascade counts only those that 60 more steps miss too."""
    USELESS_GRADIENTS = auto()
    """The cascade gave every survivor the full Square attack, and gradients were zero or NaN, or missed at
    least two images that it broke."""
    SHORT_REACH = auto()
    """Steps × step is below ε, as in the paper's 10 steps of 0.01 at ε 0.3."""
    UNBOUNDED_ATTACK = auto()
    """An attack of torchattacks has no ε."""

    # Comparing attacks. An attack is compared with the worst case of the iterative gradient attacks that ran,
    # leaving out those of short reach. Its lead must also pass a one-sided McNemar test at 1%, which takes at
    # least eight images.
    GRADIENT_FREE_WINS = auto()
    """`square` leads by over 0.2 points."""
    TRANSFER_WINS = auto()
    """A transfer attack of a [grid](../grids.md) leads by over 1 point."""
    ONE_STEP_WINS = auto()
    """`fgsm` leads by over 1 point."""
    PGD_GAP = auto()
    """`cascade` or `autoattack` leads by over 10 points."""

    # Distances.
    NO_DISTANCE = auto()
    """No adversarial perturbation was found for some images."""
    DISTANCES_WIN = auto()
    """At some ε, the curve lies over a point below the accuracy that the attacks leave."""

    # Proofs.
    NO_BOUNDS = auto()
    """The model [cannot be bounded](../certifying.md#what-can-be-bounded), so nothing is claimed."""
    HOPELESS_BOUNDS = auto()
    """On each of the first open images, linear bounds would miss by many times the clean lead. All images got
    intervals alone."""
    WITHDRAWN_PROOF = auto()
    """The stored proofs come from a version of rbnas that could give false ones, and are not shown. Run their
    command again, which repeats only them."""
    BROKEN_PROOF = auto()
    """An attack broke an image that was proved robust. The model is not what its graph shows, or rbnas has a
    fault. The command fails, and no proved result is shown."""

    # A search.
    SEARCH_FAILED_TRIALS = auto()
    """Some trials earned nothing, because they diverged or could not be bounded."""
    SEARCH_EQUAL_REWARDS = auto()
    """All rewards are equal, so the strategy had nothing to learn from."""
    SEARCH_NEAR_CHANCE = auto()
    """With shared weights, the median reward of the last third of the trials is less than a tenth of the way
    from the commonest class's fraction to 100%."""

    # A training. The accuracies here are those of held-out training images.
    TRAINING_RECOVERED = auto()
    """The training went back to an earlier state and changed its attack or rate, so it is no longer the plain
    defense's."""
    TRAINING_SHORT_REACH = auto()
    """The defense's steps × step is below ε. Raise either."""
    TRAINING_COLLAPSED = auto()
    """Catastrophic overfitting: PGD accuracy fell by over 20 points. The best epoch is stored. Use more
    steps."""
    TRAINING_CHECK_FOOLED = auto()
    """Catastrophic overfitting: the kept weights lose over 20 points more to strong attacks than to PGD-10 or
    to the defense's own. Train with more and smaller steps."""
    TRAINING_CHECK_WEAK = auto()
    """The worst case on the test images is over 30 points below the held-out accuracy under PGD."""
    TRAINING_ESCAPED_ATTACK = auto()
    """With `mode=eval`, examples made in eval mode leave over 20 points more in train mode, so they no longer
    hurt the training. It is logged in the first epoch after `eps_warmup` that shows it, and withdrawn if the
    network recovers. Give the defense `mode=train`."""
    TRAINING_SWITCHED_MODE = auto()
    """The same sign, after which the attack ran in train mode. Give `mode=train` from the start."""
    TRAINING_NEAR_CHANCE = auto()
    """The kept weights are near chance on clean images. Train for longer, or raise `eps_warmup`."""
    TRAINING_NOT_ROBUST = auto()
    """Under attack, the kept weights have less than half the accuracy of guessing. Use a stronger defense, a
    longer training or a smaller ε."""
    TRAINING_IDLE_PARAMETERS = auto()
    """The loss depends on parameters that nothing trains. Make them attributes of the defense, or freeze
    them."""
    TRAINING_SPLIT_BATCHES = auto()
    """A batch did not fit in memory, so batch norm took its statistics from fewer images than was planned."""
    TRAINING_UNCHECKED = auto()
    """A check raised an error, and the training went on without it. The stage's log has the traceback."""
    TRAINING_LEFT_OUT_IMAGES = auto()
    """Some of the extra images are test images, and were left out."""

    # Stored results.
    EARLIER_ATTACKS = auto()
    """An earlier command in this folder broke images of this model that today's attacks leave. They stay
    broken."""
    LOST_RECORD = auto()
    """A model has outcomes, but the record of its search or training is missing or damaged, so the warnings
    from that stage can't be shown."""
    POOLING_FAULT = auto()
    """The stage, or one that it was made from, has a format 1 record from CUDA with a torch before 2.14,
    whose [average pooling](../devices.md) can give wrong gradients."""

    # Earlier releases. Only stored results have these. Today rbnas stops and asks instead.
    CLASS_ORDER = auto()
    """Sorted as text and sorted as a person would, the classes come in different orders."""
    LABEL_FILE_IGNORED = auto()
    """The subfolders were taken for the classes, although a file beside them may hold labels."""
    TRANSPARENT_IMAGES = auto()
    """Some pixels are transparent, and their alpha channel was dropped."""
    TRAINING_NO_EXTRA_IMAGES = auto()
    """The settings ask for extra images, but no file is named."""
