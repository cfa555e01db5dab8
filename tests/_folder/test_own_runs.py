"""Which run `load` takes, and whose files it leaves alone."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from nbtrain import CheckpointError, TrainingArgs
from support import assert_equal, assert_same_run, data, kinds, make, plain_net, straight, weights


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_present_run_gives_way_only_to_a_longer_one():
    old, new = make(), make()
    old.fit(steps=5), new.fit(steps=20)
    assert new.load().parent == new.output_path == make().load().parent
    restarted = make()
    restarted.fit(steps=3)  # as Run All does before it reaches the load() cell
    assert restarted.load().parent == new.output_path
    assert restarted.load().parent == new.output_path == make().load().parent


def test_a_run_that_was_loaded_does_not_give_way_to_an_older_and_longer_one():
    old, new, again = make(), make(), make()
    old.fit(steps=20), new.fit(steps=5)
    assert again.load().parent == again.load().parent == new.output_path


@pytest.mark.parametrize(
    "other",
    [
        {"lr": 0.1},
        {"training_seed": 2},
        {"grad_clip": 1.0},
        {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)},
        {"valid": data(13, 2)},
        {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1)},
    ],
    ids=lambda other: next(iter(other)),
)
def test_a_run_with_the_codes_settings_comes_before_a_newer_one(other, capsys):
    first, second = make(), make(**other)
    first.fit(1), second.fit(1)
    assert make(**other).load().parent == second.output_path and "fit too" not in capsys.readouterr().out
    assert make().load().parent == first.output_path
    assert f"Runs with other settings fit too: {second.output_path.name}" in capsys.readouterr().out


def test_settings_that_a_run_has_changed_on_its_way_do_not_count_against_it():
    make().fit(1)
    newer = make()
    newer.config.epochs = 2
    newer.set(batch_size=4)
    newer.fit()
    assert make().load().parent == newer.output_path


class Rows(Dataset):
    def __init__(self, x, y, noise=None):
        self.x, self.y, self.transforms = x, y, {"noise": [noise]}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        noise = self.transforms["noise"][0]
        return self.x[row] + (noise() if noise else 0), self.y[row]


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def nothing(worker):
    pass


X, Y = data(40)
FORMS = {
    "tensors": lambda rows: {"train": (X[rows], Y[rows])},
    "a frame": lambda rows: {"train": (pd.DataFrame(X[rows].numpy()), pd.Series(Y[rows].numpy()))},
    "a subset": lambda rows: {"train": Subset(TensorDataset(X, Y), rows)},
    "a loader": lambda rows: {"train": DataLoader(Rows(X[rows], Y[rows]), 8, shuffle=True)},
    "a list": lambda rows: {"train": [(X[row], Y[row]) for row in rows], "collate_fn": default_collate},
    "batches": lambda rows: {"train": list(zip(X[rows].split(8), Y[rows].split(8), strict=True))},
    "a stream": lambda rows: {"train": Stream(X[rows], Y[rows])},
    "workers": lambda rows: {"train": DataLoader(Rows(X[rows], Y[rows]), 8, num_workers=1, worker_init_fn=nothing)},
    "a generator": lambda rows: {"train": Rows(X[rows], Y[rows], np.random.default_rng().normal)},
    "system noise": lambda rows: {"train": Rows(X[rows], Y[rows], lambda: os.urandom(1)[0] / 255)},
}


@pytest.mark.parametrize("form", kinds(FORMS))
def test_folds_are_told_apart_by_their_rows(form, capsys):
    def fold(number):
        return make(plain_net, **FORMS[form]([row for row in range(40) if row // 8 != number]))

    folds = [fold(0), fold(1)]
    for trainer in folds:
        assert trainer.load(missing_ok=True) is None
        trainer.fit(1)
    before, again = contents(folds[1].output_path), fold(0)
    assert again.load().parent == folds[0].output_path
    assert_equal(weights(again), weights(folds[0]))
    again.fit(1)
    assert fold(0).load().parent == folds[0].output_path and contents(folds[1].output_path) == before
    with pytest.raises(CheckpointError, match=f"runs/{folds[1].output_path.name} has other training data"):
        fold(2).load()
    capsys.readouterr()
    assert fold(2).load(missing_ok=True) is None and "This is a new run, since" in capsys.readouterr().out


def test_one_row_tells_two_folds_apart_and_rounding_does_not():
    first = make(train=Rows(X[1:], Y[1:]))
    first.fit(1)
    rows = [0, *range(2, 40)]
    assert make(train=Rows(X[rows], Y[rows])).load(missing_ok=True) is None
    assert make(train=(X[rows], Y[rows])).load(missing_ok=True) is None
    rounded = (X[1:].double() * (1 + 1e-6 * torch.randn(39, 4))).numpy()
    assert make(train=(rounded, Y[1:].numpy())).load().parent == first.output_path


def test_data_that_was_mended_or_has_grown_on_the_way_is_still_the_runs():
    x, rows = X.clone(), list(zip(X[:30], Y[:30], strict=True))
    mended, grown = make(train=(x, Y)), make(train=rows, collate_fn=default_collate, run_name="grown")
    mended.fit(1), grown.fit(1)
    x[3] = 0
    rows += rows[:5]
    mended.fit(1), grown.fit(1)
    assert [make(train=(one, Y)).load().parent for one in (X, x)] == [mended.output_path] * 2
    for one in (rows, rows[:30]):
        assert make(train=one, collate_fn=default_collate, run_name="grown").load().parent == grown.output_path


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"hparams": {"fold": 1}}, "hparams={'fold': 0}"),
        ({"hparams": {}}, "hparams={'fold': 0}"),
        ({"model": lambda _: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))}, "Tanh for the layer 1"),
        ({"train": data(38, 5)}, "other training data"),
        ({"train": data(30)}, "other training data"),
    ],
    ids=["hparams", "no hparams", "a layer", "data", "shorter data"],
)
@pytest.mark.parametrize("way", ["load", "continue_path"])
def test_another_trainers_run_is_named_and_its_files_are_left_alone(other, reason, way, capsys):
    options = {"model": plain_net, "hparams": {"fold": 0}}
    theirs = make(**options)
    theirs.fit(2)
    before = contents(theirs.output_path)
    with pytest.raises(CheckpointError) as caught:
        make(**options | other).load()
    assert f"runs/{theirs.output_path.name} has {reason}" in str(caught.value)
    ours = make(**options | other, args=TrainingArgs(continue_path=theirs.output_path) if way != "load" else None)
    if way == "load":
        ours.load(theirs.output_path)
    assert f"That run has {reason}, so its files are left alone" in capsys.readouterr().out
    ours.rewind("best")
    ours.fit(1)
    assert contents(theirs.output_path) == before and make(**options | other).load().parent == ours.output_path


def test_a_path_brings_its_hparams_to_a_trainer_that_gives_none():
    first, second = make(hparams={"fold": 0}), make()
    second.load(first.fit(1).checkpoint)
    assert (second.config.hparams, second.output_path) == ({"fold": 0}, first.output_path)


def test_missing_ok_is_the_whole_restart_logic():
    for expected in (None, "checkpoint_10.pth.tar"):
        trainer = make(epochs=2)
        assert getattr(trainer.load(missing_ok=True), "name", None) == expected
        trainer.fit()
    assert_same_run(trainer, straight(10))
    assert make().load("nowhere", missing_ok=True) is None
    with pytest.raises(CheckpointError, match="These folders inside it do"):
        make().load("runs", missing_ok=True)


@pytest.mark.filterwarnings("ignore:Passing over")
@pytest.mark.parametrize(
    "damage", [lambda old: old[:200], lambda old: b"", lambda old: old[:600] + bytes(8) + old[608:]]
)
def test_a_damaged_run_is_an_error_and_no_older_run_is_taken_for_it(damage):
    older, newer, unrelated = make(), make(), make(hparams={"fold": 1})
    for trainer in (older, newer, unrelated):
        trainer.fit(1)
    for path in (*newer.output_path.glob("*.tar"), *unrelated.output_path.glob("*.tar")):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"{newer.output_path.name}.*damaged"):
        make().load(missing_ok=True)
    shutil.rmtree(newer.output_path)
    assert make().load(missing_ok=True).parent == older.output_path


def test_looking_at_the_data_leaves_no_trace():
    class Counting(Rows):
        calls = 0

        def __getitem__(self, row):
            self.calls += 1
            return super().__getitem__(row)

    generator = np.random.default_rng(0)
    train = Counting(X, Y, generator.normal)
    make(train=train)
    assert (train.calls, generator.normal()) == (8, np.random.default_rng(0).normal())  # it checks one batch


@pytest.mark.parametrize("chosen", ["Infinity", "1e300", "-1", '"soon"'])
def test_a_ledger_with_a_wrong_time_is_named_and_decides_nothing(chosen):
    older, newer = make(), make()
    older.fit(1), newer.fit(1)
    ledger = json.dumps({"branches": [], "taken": {}, "moves": [], "chosen": 0}).replace("0}", chosen + "}")
    (older.output_path / "nbtrain-lines.json").write_text(ledger)
    assert make().load().parent == newer.output_path
    with pytest.warns(UserWarning, match="nbtrain-lines.json, which is damaged"):
        make().load(older.output_path)


def test_runs_of_one_second_are_named_in_the_order_of_their_making():
    names = [make().output_path.name for _ in range(5)]
    assert names == sorted(set(names))


def test_a_second_run_of_a_notebook_loads_its_own_new_run():
    for steps in (9, 3):
        make(display="bar").fit(steps=steps)
        trainer = make()
        trainer.load()
        assert trainer.total_steps_done == steps
        trainer.fit(steps=2)


def test_a_backup_beside_the_run_is_left_alone_and_a_loaded_copy_has_each_branch_once():
    trainer = make()
    trainer.fit(steps=10)
    trainer.rewind(3)
    backup = shutil.copytree(trainer.output_path, f"{trainer.output_path}_backup")
    assert make().load().parent == trainer.output_path
    trainer.load(backup)
    assert len(trainer.branches) == 1
