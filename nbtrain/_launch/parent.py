"""Start the ranks, watch them, and see that none is left behind.

The ranks are started by torch elastic's process launcher. Its agent is left out, because that opens a TCP store on
every interface; the ranks meet in a file instead, and talk to us over a Unix socket in a private folder.
"""

import contextlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from nbtrain._control.commands import Press
from nbtrain._errors import ConfigError, NbtrainError, TrainingInterrupted
from nbtrain._results import RunResult
from nbtrain._signals import signals
from nbtrain._ui.remote import Mirror

_GRACE_SECONDS = 10.0  # after this, a further interrupt kills ranks that have not stopped


def supervise(make_trainer: Callable[[], Any], nprocs: int, goal: dict[str, int]) -> RunResult:
    try:
        function = cloudpickle.dumps(make_trainer)
    except Exception as error:
        raise ConfigError(
            f"make_trainer, or a variable that it uses, cannot be sent to another process: {error}. "
            "Create that object inside the function."
        ) from error
    job = {"path": sys.path, "function": function, "goal": goal, "seed": int(torch.randint(2**31, (), device="cpu"))}
    with tempfile.TemporaryDirectory(prefix="nbtrain-") as name, socket.socket(socket.AF_UNIX) as listener, signals:
        folder, mirror = Path(name), Mirror()
        (folder / "job").write_bytes(pickle.dumps(job))
        listener.bind(str(folder / "socket"))
        listener.listen(nprocs)
        try:
            with _ranks(folder, nprocs) as processes:
                outcome = _Watch(listener, processes, mirror).until_done()
        finally:
            mirror.close()
            if signals.take():
                signals.pass_on_termination(by_default=False)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


@contextlib.contextmanager
def _ranks(folder: Path, nprocs: int) -> Iterator[list[Any]]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    shared |= {"WORLD_SIZE": str(nprocs), "LOCAL_WORLD_SIZE": str(nprocs)}
    shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // nprocs))
    shared["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    shared["MPLBACKEND"] = "agg"  # a kernel names its inline backend here
    ours = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        context: Any = start_processes(
            "nbtrain",
            sys.executable,
            args=dict.fromkeys(range(nprocs), ("-m", "nbtrain._launch.rank", str(folder))),
            envs={rank: {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nprocs)},
            logs_specs=DefaultLogsSpecs(log_dir=str(folder / "logs")),
        )
    finally:  # the launcher installs handlers of its own, and leaves them
        for number, handler in ours.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)
    processes = [context.subprocess_handlers[rank].proc for rank in range(nprocs)]
    try:
        yield processes
    finally:
        for process in processes:  # each leads a process group of its own, which holds its loader's workers
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        context.close()


class _Watch:
    def __init__(self, listener: socket.socket, processes: list[Any], mirror: Mirror) -> None:
        self._listener, self._processes, self._mirror = listener, processes, mirror
        self._links: list[Connection] = []
        self._first: Connection | None = None  # to rank 0
        self._endings: dict[int, Any] = {}  # by rank, in the order of arrival
        self._interrupted_at: float | None = None

    def until_done(self) -> RunResult | BaseException:
        try:
            while True:
                codes = [process.poll() for process in self._processes]
                while self._receive(0.02 if None in codes else 0) and None not in codes:
                    pass
                if failure := self._failure(codes):
                    return failure
                if None not in codes:
                    return self._endings[0]
                if signals.count and (abandoned := self._interrupt()):
                    return abandoned
                self._mirror.poll()
                while self._first is not None and self._mirror.commands:
                    with contextlib.suppress(OSError):
                        self._first.send(self._mirror.commands.popleft())
        finally:
            for link in self._links:
                link.close()

    def _receive(self, seconds: float) -> bool:
        ready: list[Any] = wait([self._listener, *self._links], seconds)
        for link in ready:
            if link is self._listener:
                self._links.append(Connection(self._listener.accept()[0].detach()))
                continue
            try:
                rank, kind, value = link.recv()
            except (EOFError, OSError):
                self._links.remove(link)
                link.close()
                continue
            if kind == "end":
                self._endings[rank] = value
            elif kind == "ready":
                self._first = link
            else:
                self._mirror.take(kind, value)
        return bool(ready)

    def _failure(self, codes: list[int | None]) -> BaseException | None:
        """The first cause. Once one rank is gone, the others fail too, but only for want of it."""
        if not any(codes) and not any(isinstance(ending, tuple) for ending in self._endings.values()):
            return None
        time.sleep(0.1)
        codes = [process.poll() for process in self._processes]
        while self._receive(0):
            pass
        for rank, code in enumerate(codes):
            if code and rank not in self._endings:
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                return NbtrainError(f"Rank {rank} {how}. The checkpoints written so far are good.")
        failed = [(ending[0], rank) for rank, ending in self._endings.items() if isinstance(ending, tuple)]
        return _raised_by(rank := min(failed)[1], *self._endings[rank][1:]) if failed else None

    def _interrupt(self) -> BaseException | None:
        if self._first is None:
            return TrainingInterrupted("The launch was interrupted before training began.")
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._mirror.ask(Press("stop"))
        if time.monotonic() - self._interrupted_at < _GRACE_SECONDS:
            signals.count = 1
        return (
            TrainingInterrupted("The ranks did not stop, and were killed without a save.")
            if signals.count > 1
            else None
        )


def _raised_by(rank: int, pickled: bytes, text: str) -> BaseException:
    """The rank's own exception, with its traceback as the cause."""
    cause = NbtrainError(f"Rank {rank} raised this:\n{text}")
    try:
        error = pickle.loads(pickled)
    except Exception:
        return cause
    error.__cause__ = cause
    return error
