"""Image-text models give the logits of transformers' own pipeline."""

import json
import string
from types import SimpleNamespace

import pytest
import torch
from torchvision.transforms.functional import to_tensor

import robustbench_nas as rb
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.data.built_in.downloads import CIFAR10
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.models.io.loading import open_model
from robustbench_nas.models.zoo.baselines import lenet5
from robustbench_nas.models.zoo.zero_shot import prompts_for
from robustbench_nas.stages.inputs import open_given
from robustbench_nas.stages.specs import GivenModel
from tests.command import rbnas
from tests.models.test_libraries import photograph

NAMES = ("cat", "sea_lion", "a very long name")


def save_tiny(folder, family):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    letters = {
        letter: number for number, letter in enumerate(["<pad>", "?", *string.printable[:66], "<end>"])
    }
    end = letters["<end>"]
    words = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    words.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", None, [("<end>", end)])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": end + 1, "max_position_embeddings": 64, "eos_token_id": end, "bos_token_id": 0}
    config = getattr(transformers, f"{family}Config")(
        text_config=sizes | text, vision_config=sizes | {"image_size": 16, "patch_size": 8}
    )
    network, side = getattr(transformers, f"{family}Model")(config), {"height": 16, "width": 16}
    for name, weight in network.named_parameters():
        if name.startswith("logit"):
            weight.data.fill_(2.5)
    network.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(folder)
    getattr(transformers, f"{family}ImageProcessor")(size=side, do_center_crop=False).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("clip"), "CLIP")


def data(names=NAMES):
    shape = {"height": 16, "width": 16, "classes": 3, "class_names": names}
    return SimpleNamespace(info=CIFAR10.info.model_copy(update=shape))


def opened(text, dataset=None, weights=None):
    return open_model(
        text, dataset=dataset or data(), weights=weights, mean=None, std=None, size=NetworkSize()
    )


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_the_logits_are_those_of_the_pipeline(tmp_path, family):
    from transformers import pipeline

    folder, image = save_tiny(tmp_path, family), photograph(16, 16)
    theirs, seen = pipeline("zero-shot-image-classification", str(folder), device="cpu"), []
    theirs.model.register_forward_hook(lambda *call: seen.append(call[-1].logits_per_image))
    words = [name.replace("_", " ") for name in NAMES]
    theirs(image, candidate_labels=words)
    theirs(image, candidate_labels=words, hypothesis_template="art, of {}")
    for option, expected in zip(("", ',template="art, of {}"'), seen, strict=True):
        found = opened(f"hf:{folder}{option}")(to_tensor(image)[None])
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert not torch.allclose(*seen, atol=1e-3)


def test_the_text_is_encoded_once(clip, monkeypatch):
    opened(f"hf:{clip}")
    monkeypatch.setattr("robustbench_nas.models.zoo.hugging_face.encoded", None)
    model = opened(f"hf:{clip}")
    assert model(torch.rand(2, 3, 16, 16)).shape == (2, 3)
    assert not [name for name in model.state_dict() if "text" in name]


def test_the_key_has_the_template_the_names_and_the_text_encoder_but_no_rounding(tmp_path, monkeypatch):
    def key(options="", names=NAMES):
        given = GivenModel(name=f"hf:{tmp_path}{options}", weights=None, mean=None, std=None)
        return open_given(given, data(names))[1]

    save_tiny(tmp_path, "CLIP")
    keys = [key(), key(",template=a {}"), key(names=("dog", *NAMES[1:]))]
    network = pytest.importorskip("transformers").AutoModel.from_pretrained(tmp_path)
    network.text_projection.weight.data.normal_()
    network.save_pretrained(tmp_path)
    assert len({*keys, last := key()}) == 4
    (tmp_path / "config.json").touch()
    monkeypatch.setattr("robustbench_nas.models.zoo.zero_shot.normalize", lambda x, dim: x)
    assert key() == last


def test_names_can_be_given_and_are_asked_for(clip, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(NAMES))
    x = torch.rand(2, 3, 16, 16)
    for option in (tmp_path / "names.txt", json.dumps(NAMES)):
        assert torch.equal(opened(f"hf:{clip},class_names={option}", data(None))(x), opened(f"hf:{clip}")(x))
    for names in (None, ("cat", "", "dog"), ("cat", "dog", "n99999999")):
        with pytest.raises(rb.InputError, match="class_names=FILE"):
            opened(f"hf:{clip}", data(names))
    for option, message in [("template=a photo", "needs {}"), ("class_names=gone.txt", "Cannot read")]:
        with pytest.raises(rb.InputError, match=message):
            opened(f"hf:{clip},{option}")


def test_weights_replace_the_image_encoder_alone(clip, tmp_path):
    tuned, x = opened(f"hf:{clip}"), torch.rand(2, 3, 16, 16)
    before = tuned(x)
    tuned.model.visual_projection.weight.data.normal_()
    torch.save(tuned.model.state_dict(), tmp_path / "tuned.pth")
    found = opened(f"hf:{clip}", weights=tmp_path / "tuned.pth")(x)
    torch.testing.assert_close(found, tuned(x))
    assert not torch.allclose(found, before, atol=1e-3)


def photographs(folder, names):
    for name in names:
        (folder / name).mkdir(parents=True)
        photograph(16, 16).save(folder / name / "0.png")
    return folder


def test_a_factory_gets_the_names_and_wordnet_ids_become_words(tmp_path):
    def factory(info):
        seen.append(info)
        return lenet5(info)

    seen = []
    for name in ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100", "svhn"):
        rb.create_model(factory, dataset=name)
        assert len(set(seen[-1].class_names)) == seen[-1].classes
    info = open_dataset(resolve_dataset(str(photographs(tmp_path, ["n01443537", "n04399382"]))), None).info
    prompts = prompts_for(info, "a {}", None)
    assert (prompts[1], prompts[850], len(set(prompts))) == ("a goldfish", "a teddy", 1000)


@pytest.mark.slow
def test_the_command_attacks_it_in_a_run_folder(clip, tmp_path):
    folder = photographs(tmp_path / "photos", ["cat", "dog"])
    done = rbnas(
        *("evaluate", f"hf:{clip}", "--dataset", folder, "--eps", 0.5, "--attack", "pgd"),
        *("--out", tmp_path / "run", "--json"),
    )
    assert done.code == 0, done.err
    found = json.loads(done.out)
    assert (found["clean_accuracy"], found["robust_accuracy"]) == (0.5, 0)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", ",template=none"])
def test_it_is_fine_tuned_and_opens_again(clip, tmp_path, options):
    keys = {"train.epochs": 1, "train.epoch_images": 64, "train.held_out": 8}
    model = rb.train(
        f"hf:{clip}{options}", dataset="digits", eps=0.01, set=keys, out=tmp_path, progress=False
    )
    again, x = rb.load_model(next(tmp_path.glob("stages/train-*/model.safetensors"))), torch.rand(2, 1, 8, 8)
    torch.testing.assert_close(again(x), model(x))
    assert any("classifier" in name for name in again.state_dict()) == bool(options)
