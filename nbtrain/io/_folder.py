"""A run's folder, and the rule that only one trainer writes into it."""

import contextlib
import os
import secrets
import sys
import tempfile
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from nbtrain._errors import CheckpointError
from nbtrain.io._finding import folder_prefix, model_files, modified, step_of
from nbtrain.io._format import read_checkpoint
from nbtrain.io._writing import TEMPORARY, write_error

if sys.platform != "win32":
    import fcntl


def stamp() -> str:
    """The time, and a random tail that keeps two runs of one second apart."""
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}-{secrets.token_hex(2)}"


def _is_a_trainers(path: Path) -> bool:
    with contextlib.suppress(CheckpointError):
        return read_checkpoint(path, peek=True).own is not None
    return False


class RunFolder:
    """A folder that need not exist yet.

    A trainer may write while it holds the folder's lock and nobody else has written since it last looked. The
    lock is the kernel's, on the folder itself, so a killed process leaves nothing to clean up.
    """

    def __init__(self, path: Path, *, is_new: bool) -> None:
        self.path = path
        self.is_new = is_new
        self.exists = not is_new
        self._lock: int | None = None
        self._seen = self._listing()

    @classmethod
    def planned(cls, output_path: Path, run_name: str) -> "RunFolder":
        """A folder for a new run, to be made at the first write."""
        return cls(output_path / f"{folder_prefix(run_name)}-{stamp()}", is_new=True)

    def check_writable(self) -> None:
        """Raise now what the first write would raise later, without making the folder."""
        try:
            nearest = next(folder for folder in (self.path, *self.path.parents) if os.path.lexists(folder))
            with tempfile.TemporaryFile(dir=nearest, prefix=".nbtrain-", suffix=".tmp", buffering=0) as probe:
                probe.write(b"\0")
        except OSError as error:
            raise write_error(self.path, error) from error

    def claim(self) -> bool:
        """Make the folder if need be, and take it until `release`. False if another trainer has it or has used it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_error(self.path, error) from error
        # A model or a callback may have written into the folder before we did, or while we held it.
        is_ours = self._lock is not None or not (self.exists or any(map(_is_a_trainers, model_files(self.path))))
        self.exists = True
        if self._lock is None and not self._take_lock():
            return False
        if is_ours:
            self.note_own_writes()
        elif not self._listing().items() <= self._seen.items():
            self._unlock()
            return False
        for stale in self.path.glob(TEMPORARY.format("*")):
            with contextlib.suppress(OSError):
                stale.unlink()
        return True

    def release(self) -> None:
        """Let another trainer claim the folder."""
        if self._lock is not None:
            with contextlib.suppress(CheckpointError):
                self.note_own_writes()
        self._unlock()

    def _unlock(self) -> None:
        if self._lock is not None and sys.platform != "win32":
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # closing is not enough: forked workers share the descriptor
            os.close(self._lock)
            self._lock = None

    def note_own_writes(self) -> None:
        """Record that the files now in the folder are this trainer's doing."""
        self._seen = self._listing()

    def later_than(self, step: int) -> list[Path]:
        """The model files from after `step`."""
        later = []
        for path in model_files(self.path):
            with contextlib.suppress(CheckpointError):  # an unreadable file cannot pass for the newest
                if step_of(path) > step:
                    later.append(path)
        return later

    def move(self, files: Iterable[Path], to: Path) -> None:
        """Move files into or out of a subfolder."""
        try:
            for path in files:
                to.mkdir(exist_ok=True)
                path.replace(to / path.name)
        except OSError as error:
            raise write_error(to, error) from error
        finally:
            self.note_own_writes()

    def _listing(self) -> dict[str, int]:
        return {path.name: modified(path) for path in model_files(self.path)}

    def _take_lock(self) -> bool:
        if sys.platform == "win32":
            return True
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise write_error(self.path, error) from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            return not isinstance(error, BlockingIOError)  # some network file systems have no such locks
        self._lock = descriptor
        return True
