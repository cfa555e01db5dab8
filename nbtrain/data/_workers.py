"""Worker processes that give the same batches as the main process would, and that outlive the stop button.

Jupyter's stop button signals the kernel's whole process group, even when it interrupts an unrelated cell.
"""

import contextlib
import copy
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from nbtrain._seeding import seed_all
from nbtrain._signals import signals

Task = tuple[int, int, Any]  # the seed stream, the batch's number in it, and its samples' indices


@dataclass
class Fetcher(Dataset[Any]):
    """Loads one batch under that batch's own seed, in whichever process."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool

    def __getitem__(self, task: Task | None) -> Any:
        if task is None:
            return None
        stream, index, rows = task
        seed_all(stream, index)
        if not self.batched:
            return self.collate(self.dataset[rows])
        many = getattr(self.dataset, "__getitems__", None)
        samples = many(rows) if many else [self.dataset[row] for row in rows]
        if (
            self.collate is default_collate
            and type(samples) is list
            and type(samples[0]) is tuple
            and get_worker_info() is None
        ):
            columns = list(zip(*samples, strict=True))
            if all([type(column[0]) is torch.Tensor and column[0].layout is torch.strided for column in columns]):
                return [torch.stack(column) for column in columns]  # what default_collate would find out slowly
        return self.collate(samples)


@dataclass
class _WorkerStart:
    users: Callable[[int], None] | None
    trainer_pid: int = field(default_factory=os.getpid)  # under forkserver, a worker's parent is another process

    def __call__(self, worker_id: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        if sys.platform == "linux":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_end_when_told_by, args=(self.trainer_pid,), daemon=True).start()
        elif sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        info = get_worker_info()
        if info is not None and isinstance(info.dataset, Fetcher):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.users is not None:
            self.users(worker_id)


def _end_when_told_by(pid: int) -> None:
    """A job scheduler sends SIGTERM to every process, but the trainer needs its workers to finish the step."""
    if sys.platform == "linux":
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != pid:
            pass
        os._exit(0)


def start(loader: Iterable[Any]) -> Iterator[Any]:
    """`iter(loader)`, with signals blocked in any new workers until they have set their own handling."""
    if sys.platform == "win32" or not getattr(loader, "num_workers", 0) or not isinstance(loader, DataLoader):
        return iter(loader)
    resource_tracker.ensure_running()  # starting it unblocks both signals
    if (loader.multiprocessing_context or multiprocessing).get_start_method() == "forkserver":
        from multiprocessing import forkserver

        forkserver.ensure_running()  # it would pass our mask on to every process that the user starts later
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def fetch(batches: Iterator[Any]) -> Any:
    """`next(batches)`. A forkserver's worker is not shielded while it starts, so a signal may have ended it."""
    try:
        return next(batches)
    except RuntimeError as error:
        if signals.count and "DataLoader worker" in str(error):
            raise KeyboardInterrupt from None
        raise


def shut_down(iterator: Any) -> None:
    """End an iterator's workers now, though a stored traceback may still refer to it."""
    with contextlib.suppress(AttributeError):
        iterator._shutdown_workers()


def private_copy(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy of the user's loader whose workers start afresh for each epoch, so that an epoch can be replayed."""
    duplicate = copy.copy(loader)
    vars(duplicate).update(worker_init_fn=_WorkerStart(loader.worker_init_fn), persistent_workers=False, _iterator=None)
    if hasattr(loader, "in_order"):
        duplicate.in_order = True
    return duplicate


class _Tasks:
    def __init__(self) -> None:
        self.upcoming: Iterable[Task | None] = ()

    def __iter__(self) -> Iterator[Task | None]:
        return iter(self.upcoming)


def _as_it_is(batch: Any) -> Any:
    return batch


class Pool:
    """Runs a `Fetcher` in workers set up as those of the user's loader are."""

    def __init__(self, fetcher: Fetcher, like: DataLoader[Any]) -> None:
        self._tasks = _Tasks()
        self._loader = DataLoader(
            fetcher,
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_as_it_is,
            num_workers=like.num_workers,
            pin_memory=like.pin_memory,
            timeout=like.timeout,
            worker_init_fn=_WorkerStart(like.worker_init_fn),
            multiprocessing_context=like.multiprocessing_context,
            prefetch_factor=like.prefetch_factor,
            persistent_workers=like.persistent_workers,
        )
        self._batches: Iterator[Any] = iter(())

    def begin(self, tasks: Iterable[Task], done: int) -> None:
        """`done`: the batches of this epoch before these. Each batch goes to the worker that it would have gone to
        without the break, since a dataset may seed itself from its worker's number.
        """
        if not self._loader.persistent_workers:
            shut_down(self._batches)
        passed = done % self._loader.num_workers
        self._tasks.upcoming = itertools.chain([None] * passed, tasks)
        self._batches = start(self._loader)
        for _ in range(passed):
            self.next()

    def next(self) -> Any:
        return fetch(self._batches)

    def close(self) -> None:
        shut_down(self._batches)
