"""Fine-tuning, extra images, and the best and the last epoch, as stages."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import robustbench_nas as rb
from robustbench_nas.core.results import Epoch
from robustbench_nas.models.io.files import read_tensors
from robustbench_nas.plugins.components import resolve
from robustbench_nas.stages.compute import compute_stage
from robustbench_nas.stages.kinds.epochs import EpochSpec
from robustbench_nas.stages.kinds.training import TrainSpec
from robustbench_nas.stages.specs import DataRef, read_spec
from robustbench_nas.stages.training_files import training_files
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.training.loop.final import FinalTraining
from robustbench_nas.training.settings import TrainSettings
from tests.training.helpers import DIGITS, IMAGES, QUICK, THREAT

DATA = DataRef(dataset=resolve("datasets", "digits"), split="train", fingerprint=IMAGES.fingerprint())


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


def training(folder=Path(), **keys):
    settings = TrainSettings(**QUICK | {"epochs": 2, "epoch_images": 32} | keys)
    return TrainSpec(
        data=DATA,
        threads=1,
        network=resolve("models", "wong-mnist"),
        defense=resolve("defenses", "fgsm-rs"),
        threat=THREAT,
        settings=settings,
        seed=0,
        **training_files(settings, DIGITS.info, folder),
    )


def computed(run, spec):
    stage = run.stage(spec.key)
    write_atomically(stage.spec_file, spec.model_dump_json())
    stage.write_record(compute_stage(run, spec.key, device="cpu", data_dir=None, progress=lambda _: None))
    return stage


def epoch_of(spec, epoch):
    return EpochSpec(data=spec.data, threads=1, training=spec.key, epoch=epoch)


def test_one_training_gives_the_weights_of_both_its_best_and_its_last_epoch(run, monkeypatch):
    def worsening(self, number):
        return Epoch(loss=self.trainer.run_epoch(number - 1), clean=0.9, robust=0.1 / number)

    monkeypatch.setattr(FinalTraining, "_run_epoch", worsening)
    specs = {keep: training(keep=keep) for keep in ("best", "last")}
    models = {keep: computed(run, spec).model_file.read_bytes() for keep, spec in specs.items()}
    assert models["best"] != models["last"]
    monkeypatch.delattr(FinalTraining, "_run_epoch")
    for spec in specs.values():
        for number, epoch in enumerate(models, start=1):
            stage = computed(run, epoch_of(spec, epoch))
            assert (stage.model_file.read_bytes(), stage.record().result.kept_epoch) == (
                models[epoch],
                number,
            )
    damaged = run.stage(specs["best"].key).path / "last.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + bytes(4))
    with pytest.raises(rb.InputError, match="gone or damaged"):
        computed(run, epoch_of(specs["best"], "last"))


def test_a_released_training_has_no_other_epoch_and_says_how_to_get_it(tmp_path):
    run = RunFolder(shutil.copytree(Path(__file__).parents[1] / "formats/v1/run", tmp_path / "run"))
    spec = read_spec(run, next(run.root.glob("stages/train-*")).name)
    stage = run.stage(spec.key)
    record = stage.record()
    stage.write_record(
        record.model_copy(update={"result": record.result.model_copy(update={"kept_epoch": 1})})
    )
    with pytest.raises(rb.InputError, match=r"earlier rbnas stored only the kept one.*delete .*result\.json"):
        computed(run, epoch_of(spec, "last"))


def test_fine_tuning_starts_from_our_file_or_a_plain_checkpoint(run, tmp_path):
    start = computed(run, training(lr=0.5)).model_file
    weights = read_tensors(start)
    torch.save(rb.load_model(start).model.state_dict(), tmp_path / "plain.pt")
    for file in (start, tmp_path / "plain.pt"):
        tuned = read_tensors(computed(run, training(start_from=str(file), lr=1e-4)).model_file)
        torch.testing.assert_close(tuned, weights, rtol=0, atol=1e-3)
        assert not all(torch.equal(tuned[name], weights[name]) for name in weights)


def test_fine_tuning_takes_the_set_of_weights_that_its_key_names(run, tmp_path):
    states = {name: rb.create_model("wong-mnist", dataset="digits").model.state_dict() for name in ("a", "b")}
    states["b"] = {name: value + 1 for name, value in states["b"].items()}
    torch.save(states, tmp_path / "two.pt")
    first, second = (training(tmp_path, start_from=f"two.pt:{name}", lr=1e-9, epochs=1) for name in states)
    assert first.key != second.key
    torch.testing.assert_close(
        rb.load_model(computed(run, second).model_file).model.state_dict(), states["b"]
    )


def test_weights_that_are_missing_changed_or_for_another_network_are_refused(run, tmp_path):
    with pytest.raises(rb.InputError, match="Cannot read the weights"):
        training(tmp_path, start_from="w.pt")
    torch.save({"other": torch.ones(1)}, tmp_path / "w.pt")
    spec = training(tmp_path, start_from="w.pt")
    with pytest.raises(rb.InputError, match="other"):
        computed(run, spec)
    torch.save({"other": torch.ones(2)}, tmp_path / "w.pt")
    with pytest.raises(rb.InputError, match="changed after"):
        computed(run, spec)


def test_a_key_has_the_content_of_the_files_and_not_their_paths(run, tmp_path):
    def keyed(name, value):
        np.savez(tmp_path / f"{name}.npz", image=np.full((3, 8, 8), value, np.uint8), label=np.arange(3))
        (tmp_path / f"{name}.pt").write_text(str(value))
        extra = training(tmp_path, extra_images=f"{name}.npz", extra_share=0.5)
        return extra, training(tmp_path, start_from=f"{name}.pt")

    first, moved, changed = keyed("a", 0), keyed("b", 0), keyed("c", 255)
    for kind in range(2):
        assert first[kind].key == moved[kind].key != changed[kind].key
    assert computed(run, first[0]).record().result.epochs != computed(run, changed[0]).record().result.epochs


def test_curves_for_tensorboard_change_no_key():
    pytest.importorskip("tensorboard")
    assert training(tensorboard=True).key == training().key
