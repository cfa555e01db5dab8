"""The lock on a run folder. It is the kernel's, so a killed process leaves nothing to clean up."""

import contextlib
import os
import sys
from pathlib import Path

from nbtrain._errors import CheckpointError
from nbtrain.io._ledger import finish_moves, read_ledger
from nbtrain.io._writing import write_error

if sys.platform != "win32":
    import fcntl


class Lock:
    def __init__(self) -> None:
        self.is_held = False
        self._descriptor: int | None = None

    def take(self, folder: Path) -> bool:
        """False if another has it. Where the system has no such locks, it is always given."""
        if sys.platform != "win32":
            try:
                self._descriptor = os.open(folder, os.O_RDONLY)
            except OSError as error:
                raise write_error(folder, error) from error
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                self.release()
                if isinstance(error, BlockingIOError):
                    return False
        self.is_held = True
        return True

    def release(self) -> None:
        descriptor, self._descriptor, self.is_held = self._descriptor, None, False
        if descriptor is not None and sys.platform != "win32":
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: forked workers share the descriptor
            os.close(descriptor)


def settle(folder: Path) -> None:
    """Before reading a folder: finish a change of lines that was cut short, if nobody is at it and we may write."""
    if (ledger := read_ledger(folder)) is not None and ledger.moves:
        lock = Lock()
        try:
            with contextlib.suppress(CheckpointError):
                if lock.take(folder):
                    finish_moves(folder, read_ledger(folder))
        finally:
            lock.release()
