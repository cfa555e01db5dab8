"""What Windows, macOS and Colab's Drive do in their own way. `make test-windows` runs these on Windows' Python too."""

import contextlib
import errno
import io
import mmap
import os
import re
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from torch import nn

from nbtrain import CheckpointError, ConfigError, attach, launch
from nbtrain._remote.channel import files
from nbtrain.io import _removing
from nbtrain.testing import SANITIZE_FILE
from support import assert_best_agrees, assert_same_run, at_step, make, names_in, run_python, straight, unix


@pytest.fixture
def held_open(monkeypatch):
    """Holds a file as a reader on Windows does, where it can be neither replaced nor deleted meanwhile."""
    held = set()

    def refusing(function):
        def call(*paths, **options):
            if held.intersection(Path(path) for path in paths):
                raise PermissionError(errno.EACCES, "Access is denied")
            return function(*paths, **options)

        return call

    if sys.platform != "win32":
        monkeypatch.setattr(os, "replace", refusing(os.replace))
        monkeypatch.setattr(Path, "unlink", refusing(Path.unlink))

    @contextlib.contextmanager
    def hold(path):
        held.add(path)
        with path.open("rb"):
            yield
        held.remove(path)

    return hold


def test_a_best_model_that_is_open_elsewhere_stops_nothing(held_open, monkeypatch, capsys):
    monkeypatch.setattr(_removing, "time", SimpleNamespace(sleep=lambda seconds: None))
    trainer = make()
    trainer.fit(1)
    with held_open(trainer.output_path / "best_model.pth.tar"):
        trainer.fit(1)
        assert trainer.fit(1).checkpoint.exists()
        assert [name for name in names_in(trainer.output_path) if "model_" in name] == ["best_model_15.pth.tar"]
    assert capsys.readouterr().out.count("Another program has") == 1
    resumed = make()
    resumed.load()
    resumed.save()
    assert_best_agrees(resumed)


def test_a_stand_in_for_the_best_model_is_removed_also_after_a_load(held_open, monkeypatch):
    monkeypatch.setattr(_removing, "time", SimpleNamespace(sleep=lambda seconds: None))
    trainer = make()
    trainer.fit(1)
    with held_open(trainer.output_path / "best_model.pth.tar"):
        trainer.fit(1)
    assert list(trainer.output_path.glob("best_model_*"))
    trainer.load()
    trainer.fit(1)
    assert not list(trainer.output_path.glob("best_model_*"))


def test_a_checkpoint_that_is_open_elsewhere_is_pruned_later(held_open):
    trainer = make(save_n_checkpoints=1)
    with held_open(first := trainer.fit(steps=1).checkpoint):
        trainer.fit(steps=1)
    assert first.exists()
    trainer = make(save_n_checkpoints=1)
    trainer.load()
    trainer.fit(steps=1)
    assert [name for name in names_in(first.parent) if "checkpoint" in name] == ["checkpoint_3.pth.tar"]


def test_a_kept_error_keeps_no_file_mapped():
    path = make().fit(1).checkpoint
    for call in (make(nn.Linear(4, 3)).load, make(nn.Linear(4, 3)).restore_model):
        with pytest.raises(CheckpointError) as kept:
            call(path)
        mapped = getattr(psutil.Process(), "memory_maps", list)() if sys.platform != "win32" else []
        assert kept.value and str(path) not in {one.path for one in mapped}
    path.unlink()


def test_a_state_is_written_though_a_reader_has_the_last_one_open(held_open):
    (path := Path("state.json").absolute()).write_text("old")
    (reading := contextlib.ExitStack()).enter_context(held_open(path))
    threading.Timer(0.1, reading.close).start()
    files.replace(path, b"new")
    assert path.read_text() == "new"


def test_two_trainers_never_write_into_one_folder():
    def intrude(first):
        second.load(first.output_path)
        second.fit(steps=1)

    second = make()
    first = make(callbacks=at_step(5, intrude, "on_epoch_end"))
    first.fit(steps=3)
    first.save()
    first.fit(2)
    assert first.output_path != second.output_path


def test_names_that_the_output_cannot_encode_are_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    options = {"output_path": "Łódź", "metrics": {"κ": "accuracy"}, "display": "bar"}
    make(**options).fit(1)
    make(**options).load()
    assert attach("Łódź").history["eval/κ"]
    assert re.search(r"\\u03ba.*Saved \\u0141ód.*Loaded.*Attached", output.buffer.getvalue().decode("cp1252"), re.S)


def test_a_folder_that_may_not_be_written_is_refused_at_the_first_try(monkeypatch):
    tries = []

    def refusing(path, *arguments, own=io.open, **options):
        if ".nbtrain-" in str(path):
            tries.append(path)
            raise PermissionError(errno.EACCES, "Access is denied")
        return own(path, *arguments, **options)

    trainer = make()
    monkeypatch.setattr(Path, "open", refusing)
    with pytest.raises(CheckpointError, match="Access is denied"):
        trainer.step()
    assert len(tries) == 1


def test_a_steps_time_does_not_come_from_a_coarse_clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    assert make().step(2).seconds > 0


def test_nbval_takes_either_separator():
    def sanitized(text):
        for pattern, other in re.findall(r"^regex: (.*)\nreplace: (.*)", SANITIZE_FILE.read_text(), re.M):
            text = re.sub(pattern, other, text)
        return text

    path = "Saved runs/digits-2026-01-02_03-04-05-0a1b/checkpoint_5.pth.tar"
    assert sanitized(path.replace("/", "\\")) == sanitized(path)


IN_CELLS = """
import collections, functools, torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from support import *
Batch, SCALE = collections.namedtuple("Batch", "x y"), 2
class Rows(Dataset):
    def __init__(self):
        self.x, self.y = data(16)
    def __len__(self):
        return 16
    def __getitem__(self, row):
        return Batch(self.x[row] * SCALE + torch.rand(4), self.y[row])
class Stream(IterableDataset):
    def __iter__(self):
        return (Batch(*row) for row in zip(*data(16)))
def losses(**options):
    train = DataLoader(Rows(), 8, collate_fn=lambda rows: torch.utils.data.default_collate(rows), **options)
    trainer = make(train=train, valid=DataLoader(Stream(), 8, **options))
    return trainer.fit(1).metrics, list(trainer.history["train/loss"])
print(losses(num_workers=1, multiprocessing_context="spawn") == losses())
"""


def test_spawned_workers_take_data_that_was_defined_in_cells():
    assert run_python("-c", IN_CELLS) == "True\n"


def test_one_launched_process_trains_attached_and_detached():
    def make_trainer():
        print("κ")
        return make()

    trainer = make()
    trainer.load(launch(make_trainer, nprocs=1, steps=7).checkpoint)
    assert_same_run(trainer, straight(7))
    run = launch(make_trainer, nprocs=1, steps=10**7, detach=True)
    run.stop()
    assert run.wait().status == "stopped" and "κ" in (run.output_path / "output.log").read_text("utf-8")


def test_on_windows_more_processes_are_refused_at_once(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ConfigError, match="On Windows, launch starts one process"):
        launch(make)


@pytest.fixture
def trash(monkeypatch, tmp_path):
    """The working folder lies on a drive that keeps what is deleted or replaced. This lists the sizes of that."""
    sizes, drive = [], SimpleNamespace(mountpoint=str(tmp_path), fstype="fuse.drive")

    def keeping(function):
        def call(*paths, **options):
            with contextlib.suppress(OSError):
                sizes.append(os.path.getsize(paths[-1]))
            return function(*paths, **options)

        return call

    monkeypatch.setattr(psutil, "disk_partitions", lambda all, own=psutil.disk_partitions: [*own(all), drive])
    monkeypatch.setattr(os, "replace", keeping(os.replace))
    monkeypatch.setattr(Path, "unlink", keeping(Path.unlink))
    return sizes


@unix("has no drive of Colab's kind")
def test_a_long_run_leaves_next_to_nothing_in_a_drives_trash(trash, monkeypatch):
    monkeypatch.setattr("nbtrain._folder.best.keeping._BEST_SECONDS", 0)
    monkeypatch.setattr("nbtrain._remote.feed._FIRST_SECONDS", 0)
    model = nn.Sequential(nn.Linear(4, 4096), nn.Linear(4096, 3))
    trainer = make(model, lr=1e-5, save_step=2, callbacks={"on_epoch_end": lambda t: t.save("mine.pth")})
    for _ in range(6):
        trainer.fit(1)
    trainer.rewind(3)
    trainer.discard(0)
    assert len(trash) > 20 and sum(trash) < 20_000
    assert_best_agrees(trainer)


@unix("has no drive of Colab's kind")
def test_a_file_that_is_mapped_or_has_another_name_is_not_emptied(trash):
    for name in ("mapped", "linked"):
        Path(name).write_bytes(b"x" * 2**17)
    os.link("linked", "other")
    with open("mapped", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        assert all(_removing.remove(Path(name).absolute()) for name in ("mapped", "linked"))
        assert os.fstat(file.fileno()).st_size == len(mapped) == os.path.getsize("other")
