"""Make what has been written survive a power cut."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_WORTH_SYNCING = 2**24  # bytes
_POLL_SECONDS = 0.02


@contextlib.contextmanager
def synced(file: IO[bytes]) -> Iterator[None]:
    """What the block writes is on the disk when it ends.

    A thread syncs a large file as it grows, so that the disk works while the rest is still being serialized. What is
    on the disk leaves the system's cache, where it would push the dataset out. A few pages then serve the whole file.
    """
    descriptor, is_written, errors = file.fileno(), threading.Event(), list[OSError]()

    def follow() -> None:
        done = 0
        try:
            while not is_written.wait(_POLL_SECONDS):
                if (size := os.fstat(descriptor).st_size) - done >= _WORTH_SYNCING:
                    _sync(descriptor)
                    _uncache(descriptor, size)
                    done = size
        except OSError as error:  # the system reports a failed write only once, so the last sync would not
            errors.append(error)

    thread = threading.Thread(target=follow, name="nbtrain-sync", daemon=True)
    with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
        thread.start()
    try:
        yield
        file.flush()
    finally:
        is_written.set()
        if thread.is_alive():
            thread.join()
    if errors:
        raise errors[0]
    _sync(descriptor)


def sync_folder(folder: Path) -> None:
    """For a rename in it, where the system allows that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # as on some mounted drives
            raise


def _uncache(descriptor: int, size: int) -> None:
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):  # it is only advice
            os.posix_fadvise(descriptor, 0, size, os.POSIX_FADV_DONTNEED)
