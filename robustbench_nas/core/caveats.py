"""The catalogue of warnings, from which docs/reference/warnings.md is made. A code never changes."""

from enum import Enum, StrEnum

from robustbench_nas.core.results import Caveat


class Topic(Enum):
    """A section of the manual's page: its title, and what holds for all of its warnings."""

    WEIGHTS = "Reading a model", ""
    DATA = "Reading data", "These reach every row that was trained or evaluated on the data."
    FIT = "The fit of model and data", ""
    PROBES = (
        "The model's outputs and gradients",
        "These come from probes of up to 32 correctly classified images. On a CPU, if the attacks met only "
        "sound gradients, a few images are probed first, and the rest only if those give cause for doubt.",
    )
    ATTACK = "One attack", ""
    COMPARISON = (
        "Comparing attacks",
        "An attack is compared with the worst case of the iterative gradient attacks that ran, leaving out "
        "those of short reach. Its lead must also pass a one-sided McNemar test at 1%, which takes at least "
        "eight images.",
    )
    DISTANCES = "Distances", ""
    SEARCH = "A search", ""
    TRAINING = "A training", "The accuracies here are those of held-out training images."
    STORED = "Stored results", ""


class Code(StrEnum):
    """A warning's code, with its topic and when it is given. Calling it with a message gives the warning."""

    topic: Topic
    when: str

    def __new__(cls, code: str, topic: Topic, when: str) -> "Code":
        member = str.__new__(cls, code)
        member._value_, member.topic, member.when = code, topic, when
        return member

    def __call__(self, message: str) -> Caveat:
        return Caveat(code=self.value, message=message)

    SEVERAL_WEIGHT_SETS = (
        "several-weight-sets",
        Topic.WEIGHTS,
        "The checkpoint has other weights that fit, such as averaged ones.",
    )
    UNUSED_WEIGHTS = (
        "unused-weights",
        Topic.WEIGHTS,
        "The checkpoint has values that the model has no place for.",
    )
    STORED_NORMALISATION = (
        "stored-normalisation",
        Topic.WEIGHTS,
        "The checkpoint's mean and std were taken from outside its state dict, or as being for 0 to 255.",
    )
    UNTRAINED_WEIGHTS = (
        "untrained-weights",
        Topic.WEIGHTS,
        "The weights still look as an initialiser leaves them.",
    )
    EXTRA_OUTPUT = ("extra-output", Topic.WEIGHTS, "The model has one output more than the data has classes.")
    OTHER_IMAGE_SIZE = (
        "other-image-size",
        Topic.WEIGHTS,
        "Pretrained weights are for another size of image.",
    )
    CLASS_ORDER = (
        "class-order",
        Topic.DATA,
        "Sorted as text and sorted as a person would, the classes come in different orders.",
    )
    ONE_CLASS = (
        "one-class",
        Topic.DATA,
        "All images fall in one class, so the subfolders may not be the classes.",
    )
    LABEL_FILE_IGNORED = (
        "label-file-ignored",
        Topic.DATA,
        "The subfolders were taken for the classes, although a file beside them may hold labels.",
    )
    MISSING_IMAGES = ("missing-images", Topic.DATA, "The file of labels names images that are not there.")
    TRANSPARENT_IMAGES = (
        "transparent-images",
        Topic.DATA,
        "Some pixels are transparent, and their alpha channel was dropped.",
    )
    BIT_DEPTH = (
        "bit-depth",
        Topic.DATA,
        "16-bit images leave their top bits unused, so their depth was inferred.",
    )
    DARK_IMAGES = ("dark-images", Topic.DATA, "The pixels are so dark that they may have been scaled twice.")
    NEAR_CHANCE = (
        "near-chance",
        Topic.FIT,
        "Clean accuracy is about what guessing gives. The message names the cause if one of these changes "
        "fixes it: adding or removing a normalisation, BGR, inverted grey, or labels off by one or in "
        "another order.",
    )
    MISMATCHED_INPUT = (
        "mismatched-input",
        Topic.FIT,
        "Clean accuracy is under 80%, and one of the same changes raises it by over 15 points.",
    )
    NORMALISED_TWICE = (
        "normalised-twice",
        Topic.FIT,
        "The model normalises its input itself, and is no worse without the given `mean` and `std`.",
    )
    SEVERAL_OUTPUTS = (
        "several-outputs",
        Topic.FIT,
        "Several of the tensors that the model returns could be the logits. The message says which was used.",
    )
    ZERO_GRADIENTS = (
        "zero-gradients",
        Topic.PROBES,
        "The gradient is zero, at the image or a random point near it, for over 10% of the images, or "
        "autograd fails on the model. The cascade then lets Square decide.",
    )
    NAN_GRADIENTS = (
        "nan-gradients",
        Topic.PROBES,
        "A gradient is NaN or infinite. NaN entries count as zero, and the cascade lets Square decide those "
        "images.",
    )
    MISLEADING_GRADIENTS = (
        "misleading-gradients",
        Topic.PROBES,
        "For over 20% of the images, five steps up the gradient do less harm than the opposite perturbation.",
    )
    ROBUST_AT_HUGE_EPS = (
        "robust-at-huge-eps",
        Topic.PROBES,
        "Over 25% of the images survive 10 steps of margin PGD at L∞ ε = 1.",
    )
    PROBABILITIES = (
        "probabilities",
        Topic.PROBES,
        "The outputs are non-negative and sum to 1 within 0.001. Attacks see the logits before them, or "
        "else their logarithm.",
    )
    SATURATED_LOGITS = (
        "saturated-logits",
        Topic.PROBES,
        "The top logit leads by a median of over 100. The cascade and `cw` are unaffected.",
    )
    RANDOM_MODEL = (
        "random-model",
        Topic.PROBES,
        "Six passes differ by over 0.01% of the two leading outputs. [Attacks average several passes, and "
        "verdicts are votes](../analysis.md#random-models).",
    )
    BATCH_DEPENDENT = (
        "batch-dependent",
        Topic.PROBES,
        "Replacing half a batch moves the other images' logits by over 0.1% of the leading two.",
    )
    NAN_LOGITS = (
        "nan-logits",
        Topic.PROBES,
        "A clean or attacked image, anywhere in the test set, gives NaN. It counts as misclassified.",
    )
    SEEN_THROUGH = (
        "seen-through",
        Topic.ATTACK,
        "The attack followed a [stand-in](../evaluating.md#seeing-through-a-model).",
    )
    GRADIENT_MASKING = (
        "gradient-masking",
        Topic.ATTACK,
        "In `cascade` or `autoattack`, Square breaks over 0.2% of the images, and at least two, that the "
        "gradient attacks missed. The cascade counts only those that 60 more steps miss too.",
    )
    USELESS_GRADIENTS = (
        "useless-gradients",
        Topic.ATTACK,
        "The cascade gave every survivor the full Square attack, and gradients were zero or NaN, or missed "
        "at least two images that it broke.",
    )
    SHORT_REACH = (
        "short-reach",
        Topic.ATTACK,
        "Steps × step is below ε, as in the paper's 10 steps of 0.01 at ε 0.3.",
    )
    UNBOUNDED_ATTACK = ("unbounded-attack", Topic.ATTACK, "An attack of torchattacks has no ε.")
    GRADIENT_FREE_WINS = ("gradient-free-wins", Topic.COMPARISON, "`square` leads by over 0.2 points.")
    TRANSFER_WINS = (
        "transfer-wins",
        Topic.COMPARISON,
        "A transfer attack of a [grid](../grids.md) leads by over 1 point.",
    )
    ONE_STEP_WINS = ("one-step-wins", Topic.COMPARISON, "`fgsm` leads by over 1 point.")
    PGD_GAP = ("pgd-gap", Topic.COMPARISON, "`cascade` or `autoattack` leads by over 10 points.")
    NO_DISTANCE = ("no-distance", Topic.DISTANCES, "No adversarial perturbation was found for some images.")
    DISTANCES_WIN = (
        "distances-win",
        Topic.DISTANCES,
        "At some ε, the curve lies over a point below the accuracy that the attacks leave.",
    )
    SEARCH_FAILED_TRIALS = ("search-failed-trials", Topic.SEARCH, "Some trials diverged or earned nothing.")
    SEARCH_EQUAL_REWARDS = (
        "search-equal-rewards",
        Topic.SEARCH,
        "All rewards are equal, so the strategy had nothing to learn from.",
    )
    SEARCH_NEAR_CHANCE = (
        "search-near-chance",
        Topic.SEARCH,
        "With shared weights, the median reward of the last third of the trials is less than a tenth of the "
        "way from the commonest class's share to 100%.",
    )
    TRAINING_RECOVERED = (
        "training-recovered",
        Topic.TRAINING,
        "The training went back to an earlier state and changed its attack or rate, so it is no longer the "
        "plain defense's.",
    )
    TRAINING_SHORT_REACH = (
        "training-short-reach",
        Topic.TRAINING,
        "The defense's steps × step is below ε. Raise either.",
    )
    TRAINING_COLLAPSED = (
        "training-collapsed",
        Topic.TRAINING,
        "PGD accuracy fell by over 20 points, and the training did not go back. The best epoch is stored. "
        "Set `recover`, or use more steps.",
    )
    TRAINING_CHECK_FOOLED = (
        "training-check-fooled",
        Topic.TRAINING,
        "The kept weights lose over 20 points more to small steps and Square than to PGD-10, or their worst "
        "case on the test images is over 30 points below their held-out PGD accuracy. Set `check` to "
        "`thorough`, or train with more and smaller steps.",
    )
    TRAINING_ESCAPED_ATTACK = (
        "training-escaped-attack",
        Topic.TRAINING,
        "With `mode=eval`, examples made in eval mode leave over 20 points more in train mode, so they no "
        "longer hurt the training. It is logged in the first epoch after `eps_warmup` that shows it, and "
        "withdrawn if the network recovers. Give the defense `mode=train`.",
    )
    TRAINING_SWITCHED_MODE = (
        "training-switched-mode",
        Topic.TRAINING,
        "The same sign, after which the attack ran in train mode. Give `mode=train` from the start.",
    )
    TRAINING_NEAR_CHANCE = (
        "training-near-chance",
        Topic.TRAINING,
        "The kept weights are near chance on clean images. Train for longer, or raise `eps_warmup`.",
    )
    TRAINING_NOT_ROBUST = (
        "training-not-robust",
        Topic.TRAINING,
        "Under attack, the kept weights have less than half the accuracy of guessing. Use a stronger "
        "defense, a longer training or a smaller ε.",
    )
    TRAINING_IDLE_PARAMETERS = (
        "training-idle-parameters",
        Topic.TRAINING,
        "The loss depends on parameters that nothing trains. Make them attributes of the defense, or freeze "
        "them.",
    )
    TRAINING_UNCHECKED = (
        "training-unchecked",
        Topic.TRAINING,
        "A check raised an error, and the training went on without it. The stage's log has the traceback.",
    )
    TRAINING_LEFT_OUT_IMAGES = (
        "training-left-out-images",
        Topic.TRAINING,
        "Some of the extra images are test images, and were left out.",
    )
    TRAINING_NO_EXTRA_IMAGES = (
        "training-no-extra-images",
        Topic.TRAINING,
        "The settings ask for extra images, but no file is named.",
    )
    LOST_RECORD = (
        "lost-record",
        Topic.STORED,
        "A model has outcomes, but the record of its search or training is missing or damaged, so the "
        "warnings from that stage can't be shown.",
    )
    POOLING_FAULT = (
        "pooling-fault",
        Topic.STORED,
        "The stage, or one that it was made from, has a format 1 record from CUDA with a torch before 2.14, "
        "whose [average pooling](../devices.md) can give wrong gradients.",
    )
