import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from nbtrain import CheckpointError, ConfigError, compare
from support import TESTS, data, make, plain_net


def own_sgd(rate, **options):
    model = plain_net()
    return make(model, optimizer=torch.optim.SGD(model.parameters(), rate, momentum=0.5), lr=..., **options)


def test_a_folder_of_runs_is_listed_without_unpickling_and_the_best_reopens():
    trainers = [own_sgd(rate, hparams={"width": 8}, metrics="accuracy", output_path="runs/a") for rate in (1e-4, 0.3)]
    for trainer in trainers:
        trainer.fit(3)
    with mock.patch("torch.load", side_effect=AssertionError):
        comparison = compare("runs")
    history = trainers[1].history
    assert comparison.table[0] == {
        "run": trainers[1].output_path.name,
        "steps": 15,
        "best loss": trainers[1].best_loss,
        "last loss": history["eval/loss"][-1],
        "best accuracy": max(history["eval/accuracy"]),
        "last accuracy": history["eval/accuracy"][-1],
        "lr": 0.3,
        "optimizer": "sgd",
        "momentum": 0.5,
        "width": 8,
    }
    assert comparison.best == compare("runs/*/run-*").best == compare(*trainers).best == trainers[1].output_path
    assert compare("runs").table[1] == {**compare(*trainers).table[0], "run": trainers[0].output_path.name}
    reopened = own_sgd(0.3)
    reopened.load(comparison.best)
    assert reopened.best_loss == trainers[1].best_loss and len(comparison.plot().axes[0].lines) == 2


def test_settings_are_those_of_the_best_step_and_later_edits_are_marked():
    trainer = make(plain_net, lr=0.01)
    trainer.step(2)
    trainer.set(lr=0.03)
    trainer.step(8)
    trainer.set(lr=3.89, batch_size=4)
    trainer.fit(1)
    trainer.rewind(1)
    for row in (
        compare(trainer, *trainer.branches).table[1],
        compare(trainer, compare(*trainer.branches).best).table[1],
    ):
        assert (row["lr"], row["later edits"]) == (0.03, "batch_size=4 at step 10; lr=3.89 at step 10")
        assert "batch_size" not in row and row["last loss"] > row["best loss"]


def test_older_foreign_and_damaged_runs_in_the_folder():
    shutil.copytree(TESTS / "samples/version_1", "runs/first")
    shutil.copytree(TESTS / "samples/foreign/b_trainer", "runs/coqui")
    with pytest.warns(UserWarning, match="1 of the runs are left out.*another trainer"):
        assert [(row["run"], row["steps"]) for row in compare("runs").table] == [("first", 7)]
    Path("empty").mkdir()
    for nowhere in ("empty", "runs/nothing*"):
        with pytest.raises(CheckpointError, match="no run in"):
            compare(nowhere)


def test_there_is_no_best_among_different_targets():
    trainers = make(), make(metrics="accuracy", target_loss="accuracy")
    with pytest.raises(ConfigError, match="different targets"):
        compare(*trainers).best  # noqa: B018


def test_a_loaders_own_batch_size_is_shown():
    for size in (4, 16):
        make(train=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data()), size)).fit(1)
    table = compare("runs").table
    assert {row["batch_size"] for row in table} == {4, 16} and not any(row.get("later edits") for row in table)
