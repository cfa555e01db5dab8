"""Snapshots of models that memory cannot hold twice, and files without the frozen weights."""

import os
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

from nbtrain import CheckpointError, _scratch, io
from support import assert_equal, assert_same_run, make, run_python, straight, weights


def frozen_trunk(config=None):
    trunk = nn.Sequential(nn.Linear(4, 500), nn.Tanh(), nn.Linear(500, 500)).requires_grad_(False)
    return nn.Sequential(trunk, nn.Dropout(0.1), nn.Linear(500, 3))


def at_every_step(trainer):
    trainer._engine.snapshots.clock = lambda: trainer.total_steps_done
    return trainer._engine.snapshots


def test_snapshots_hold_only_what_has_changed_though_it_was_changed_unseen():
    trainer = make(frozen_trunk, save_checkpoints=False)
    snapshots = at_every_step(trainer)
    trainer.step(4)
    trainer.model[0][2].weight.data[499, 499] += 1
    trainer.step(2)
    assert [snapshot.size > 10**6 for snapshot in snapshots.kept] == [True, False, False, False, True, False]
    trainer.rewind(3)
    assert_same_run(trainer, straight(3, model=frozen_trunk))


def test_what_memory_cannot_hold_goes_to_nameless_files_within_their_budget(monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setattr(_scratch, "folder", lambda: Path("scratch"))

    def build(**more):
        return make(lambda _: frozen_trunk().requires_grad_(), snapshot_budget_mb=1, snapshot_disk_mb=9, **more)

    trainer = build(save_checkpoints=False)
    snapshots = at_every_step(trainer)
    trainer.step(12)
    assert snapshots.kept[0].step == 0 and len(snapshots.kept) > 1
    assert os.listdir("scratch") == [] or os.name == "nt"  # there a file keeps its name until it is closed
    assert all(s.is_on_disk for s in snapshots.kept) and sum(s.size for s in snapshots.kept) <= 9e6
    for step in (11, 1):
        trainer.rewind(step)
        assert_same_run(trainer, straight(step, build))
    trainer.switch(0)
    assert_same_run(trainer, straight(12, build))


def test_no_room_for_the_first_step_is_said_when_training_starts(capsys):
    trainer = make(frozen_trunk, snapshot_budget_mb=0.5, snapshot_disk_mb=0.5)
    trainer.step()
    assert "no room, so rewind() reaches back only to the oldest checkpoint" in capsys.readouterr().out
    trainer.fit(2)
    assert "no room" not in capsys.readouterr().out


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a folder in memory")
def test_a_temporary_folder_in_memory_is_passed_over(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert _scratch.folder() != Path("/dev/shm")


def test_a_file_without_frozen_weights_resumes_exactly_and_only_on_the_same_base():
    first = make(frozen_trunk, save_frozen=False)
    path = first.fit(2).checkpoint
    assert max(file.stat().st_size for file in path.parent.iterdir()) < 100_000
    resumed = make(frozen_trunk)
    resumed.load()
    assert resumed.fit(1).checkpoint.stat().st_size < 100_000
    assert_same_run(resumed, straight(15, model=frozen_trunk))

    other = make(frozen_trunk)
    other.model[0][2].weight.data[7, 7] += 1e-3
    before = weights(other)
    for attempt in (other.load, other.restore_model, lambda file: io.load_checkpoint(other.model, file)):
        with pytest.raises(CheckpointError, match="without its frozen weights, and this model has others: 0.2.weight"):
            attempt(path)
    assert_equal(weights(other), before)


def test_frozen_weights_that_have_changed_are_saved_and_the_built_ones_can_still_be_had():
    trainer = make(frozen_trunk, save_frozen=False)
    early = trainer.fit(1).checkpoint
    trainer.model[0][0].requires_grad_()
    trainer.fit(1)
    trainer.model[0][0].requires_grad_(False)
    trainer.model[0][2].bias.data += 1
    assert set(torch.load(trainer.save())["model"]) == {"0.0.weight", "0.0.bias", "0.2.bias", "2.weight", "2.bias"}
    trainer.load(early)
    assert_same_run(trainer, straight(5, model=frozen_trunk))


def test_save_frozen_is_suggested_once_where_it_would_save_much(capsys, monkeypatch):
    make(frozen_trunk).fit(1)
    monkeypatch.setattr("nbtrain._folder.saving._WORTH_LEAVING_OUT", 1e6)
    make(frozen_trunk, save_frozen=True).fit(1)
    assert "save_frozen" not in capsys.readouterr().out
    trainer = make(frozen_trunk, save_step=1)
    trainer.fit(1)
    assert capsys.readouterr().out.count("With save_frozen=False") == 1
    trainer.config.save_frozen = False
    assert trainer.fit(1).checkpoint.stat().st_size < 100_000


MEMORY = """
import re, threading, time, torch, support
def private():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
layers = [torch.nn.Linear(3000, 3000) for _ in range(4)]
trainer = support.make(torch.nn.Sequential(torch.nn.Linear(4, 3000), *layers, torch.nn.Linear(3000, 3)), lr=1e-5)
assert trainer.step(3).layers["1"]["update_norm"] > 0  # that takes a copy of the weights, for a moment
usual, seen = private(), [0]
def watch():
    while True:
        seen[0] = max(seen[0], private())
        time.sleep(0.002)
threading.Thread(target=watch, daemon=True).start()
trainer.fit(1), trainer.rewind(4), trainer.load(trainer.save()), trainer.switch(0)
print((seen[0] - usual) / sum(p.nbytes for p in trainer.model.parameters()))
"""


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's count of memory")
def test_no_call_but_step_makes_a_whole_copy_in_memory():
    assert float(run_python("-c", MEMORY).split()[-1]) < 0.7


@pytest.mark.parametrize("goal", [{"epochs": 2}, {"steps": 10}])
def test_the_last_best_model_of_a_call_is_written_without_being_held_first(goal, monkeypatch):
    monkeypatch.setattr("nbtrain._folder.best.keeping.SMALL", 0)
    scores = iter(range(1000, 0, -1))
    trainer, held = make(metrics={"falls": lambda *_: next(scores)}, target_loss="falls", target_mode="min"), []
    monkeypatch.setattr(trainer._engine.snapshots, "hold", held.append)
    trainer.fit(**goal)
    assert held == [] and torch.load(trainer.output_path / "best_model.pth.tar")["step"] == 10
