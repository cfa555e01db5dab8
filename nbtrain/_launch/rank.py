"""What each launched process runs."""

import contextlib
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from nbtrain._errors import ConfigError, TrainingInterrupted
from nbtrain._trainer import Trainer
from nbtrain._ui.display import Writer
from nbtrain._ui.remote import Feed


def main(folder: Path) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with socket.socket(socket.AF_UNIX) as plain:
        plain.connect(str(folder / "socket"))
        link = Connection(plain.detach())
    pid, lock = os.getpid(), threading.RLock()

    def send(kind: str, value: Any) -> None:
        if os.getpid() == pid:  # not from a forked worker
            with lock, contextlib.suppress(OSError):
                link.send((rank, kind, value))

    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
    printed: Any = Writer(lambda text: send("print", text) if rank == 0 else None)
    try:
        with contextlib.redirect_stdout(printed):
            trainer, goal = _build(folder, rank, size)
            if rank == 0:
                trainer._controller.driver.view = Feed(trainer._display.link, link, send)
                send("ready", None)
            send("end", trainer.fit(**goal))
    except TrainingInterrupted as interrupt:
        send("end", interrupt)
    except BaseException as error:
        moment, pickled = time.monotonic(), b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error) if isinstance(error, Exception) else b""
        send("end", (moment, pickled, traceback.format_exc()))
        os._exit(1)  # the other ranks may be waiting for this one, so an orderly exit could hang
    dist.destroy_process_group()


def _build(folder: Path, rank: int, size: int) -> tuple[Trainer, dict[str, Any]]:
    job = pickle.loads((folder / "job").read_bytes())
    sys.path[:] = job["path"]
    has_own_gpu = torch.cuda.is_available() and torch.cuda.device_count() >= size
    if has_own_gpu:
        torch.cuda.set_device(rank)  # so that `.cuda()` in the user's function means this rank's GPU
    backend = "cpu:gloo,cuda:nccl" if has_own_gpu and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, init_method=(folder / "meeting").as_uri(), rank=rank, world_size=size)
    for seed in (torch.manual_seed, np.random.seed, random.seed):  # a random split must come out alike on all ranks
        seed(job["seed"])
    trainer = pickle.loads(job["function"])()
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"make_trainer returned {trainer!r}; it must return the Trainer, without calling fit.")
    return trainer, job["goal"]


def _follow_parent(parent: int) -> None:
    """If the kernel dies, save as for an eviction, and go."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
