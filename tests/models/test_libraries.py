"""Models of torchvision and transformers answer as those libraries' own pipelines do."""

from types import SimpleNamespace

import pytest
import torch
from torchvision import models
from torchvision.transforms.functional import to_pil_image, to_tensor

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.data.built_in.downloads import CIFAR10
from robustbench_nas.models.io.loading import open_model
from tests.models.helpers import built, disturbed


def photograph(height, width, channels=3):
    """Smooth, so that it matters little whether resizing rounds to 8 bits."""
    coarse = torch.rand(1, channels, 5, 6, generator=torch.Generator().manual_seed(0))
    return to_pil_image(torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")[0])


def opened(text, image, classes, **options):
    shape = {"channels": len(image.getbands()), "height": image.height, "width": image.width}
    dataset = SimpleNamespace(info=CIFAR10.info.model_copy(update=shape | {"classes": classes}))
    settings = {"weights": None, "mean": None, "std": None} | options
    return open_model(text, dataset=dataset, size=NetworkSize(), **settings)


def input_of(layer, model, x):
    seen = []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    return model(x), seen[0]


@pytest.fixture
def squeezenet(tmp_path, monkeypatch):
    """torchvision's cache holds weights, so nothing is downloaded."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    network, weights = models.squeezenet1_1().eval(), models.SqueezeNet1_1_Weights.DEFAULT
    file = tmp_path / "hub" / "checkpoints" / weights.url.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    torch.save(network.state_dict(), file)
    return SimpleNamespace(network=network, prepare=weights.transforms(), file=file)


@pytest.mark.parametrize("channels", [1, 3])
def test_torchvision_prepares_images_as_its_weights_say(squeezenet, channels):
    image = photograph(90, 130, channels)
    model = opened("torchvision:squeezenet1_1", image, 1000)
    logits, seen = input_of(model.model.features, model, to_tensor(image)[None])
    prepared = squeezenet.prepare(image.convert("RGB"))[None]
    torch.testing.assert_close(seen, prepared, rtol=0, atol=0.02)
    torch.testing.assert_close(logits, squeezenet.network(seen), rtol=1e-3, atol=1e-4)


def test_torchvision_keeps_the_pretrained_body_under_a_new_head(squeezenet):
    model = built("torchvision:squeezenet1_1,pretrained=true", CIFAR10.info)
    assert torch.equal(model.model.features[0].weight, squeezenet.network.features[0].weight)
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 10)


def test_torchvisions_cache_runs_no_code(squeezenet):
    torch.save(SimpleNamespace(), squeezenet.file)
    with pytest.raises(InputError, match=r"UnpicklingError.*--weights"):
        opened("torchvision:squeezenet1_1", photograph(32, 32), 1000)


@pytest.mark.parametrize(
    ("name", "message"), [("resnet15", "Did you mean"), ("resnet18.V9", "IMAGENET1K_V1")]
)
def test_torchvision_names_get_help(name, message):
    with pytest.raises(InputError, match=message):
        opened(f"torchvision:{name}", photograph(32, 32), 1000)


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2.lvd142m", "vit_base_patch16_clip_224.openai"])
def test_timm_refuses_a_backbone_for_its_lack_of_a_classifier(name):
    with pytest.raises(InputError, match="has no trained classifier"):
        opened(f"timm:{name}", photograph(32, 32), 10)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def tiny_config(transformers):
    return transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 28}, "image_mean": [0.4, 0.5, 0.6]}),
        ("ViT", {"size": {"height": 24, "width": 20}}),
        ("ViT", {"do_resize": False, "do_normalize": False, "do_rescale": False}),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": {"height": 28, "width": 28}}),
        ("Levit", {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}),
        ("EfficientNet", {"size": {"height": 24, "width": 24}}),
    ],
)
def test_hf_prepares_images_as_its_processor_does(transformers, tmp_path, processor, settings):
    network = disturbed(transformers.ResNetForImageClassification(tiny_config(transformers))).eval()
    processor = getattr(transformers, f"{processor}ImageProcessor")(**settings)
    for part in (network, processor):
        part.save_pretrained(tmp_path)
    image = photograph(60, 90)
    model = opened(f"hf:{tmp_path}", image, 5)
    logits, seen = input_of(model.model.resnet, model, to_tensor(image)[None])
    prepared = processor(image, return_tensors="pt")["pixel_values"].float()
    torch.testing.assert_close(seen, prepared, rtol=0, atol=0.01 * float(prepared.max() - prepared.min()))
    torch.testing.assert_close(logits, network(seen).logits, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_hf_refuses_a_backbone_and_code_that_comes_with_a_model(transformers, tmp_path):
    transformers.ResNetModel(tiny_config(transformers)).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(do_resize=False).save_pretrained(tmp_path)
    for classes in (5, 10):
        with pytest.raises(InputError, match=r"no trained classifier \(no trained weights for classifier"):
            opened(f"hf:{tmp_path}", photograph(32, 32), classes)
    # It can be fine-tuned, even for as many classes as its configuration happens to name.
    model = built(f"hf:{tmp_path},pretrained=true", CIFAR10.info.model_copy(update={"classes": 5}))
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 5)
    (tmp_path / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="code of its own"):
        opened(f"hf:{tmp_path}", photograph(32, 32), 5)
    assert not (tmp_path / "ran").exists()
