"""Data parallelism on torch.distributed. With one process, nothing here is called during a step."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbtrain._config import TrainingArgs
from nbtrain._errors import ConfigError
from nbtrain._hardware.contact import explaining_loss, keeping_alive


class Ranks:
    """This process's place among those that train together."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with explaining_loss():
            dist.all_gather_object(values, value, group=_cpu_group(dist.group.WORLD))
        return values

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """As `gather`, in one exchange and without pickling. All ranks must give equally many."""
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        rows = [torch.empty_like(own) for _ in range(self.size)]
        with explaining_loss():
            dist.all_gather(rows, own, group=_cpu_group(dist.group.WORLD))
        return [row.tolist() for row in rows]

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank."""
        if self.size == 1:
            return flag
        flags = torch.tensor([flag], dtype=torch.int32, device="cpu")
        with explaining_loss():
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=_cpu_group(dist.group.WORLD))
        return bool(flags)

    def sum(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each tensor by its sum over the ranks, in one exchange for each dtype."""
        self._flat(tensors, dist.all_reduce)

    def follow_first(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give each tensor the value that it has on rank 0."""
        if self.size > 1:
            self._flat(list(tensors), functools.partial(dist.broadcast, src=0))

    @staticmethod
    def _flat(tensors: Sequence[torch.Tensor], exchange: Any) -> None:
        with torch.no_grad(), explaining_loss():
            for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
                alike = [tensor for tensor in tensors if tensor.dtype == dtype]
                flat = torch.cat([tensor.reshape(-1) for tensor in alike])
                exchange(flat)
                for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
                    tensor.copy_(part.view(tensor.shape))


@functools.lru_cache(maxsize=1)
def _cpu_group(world: Any) -> Any:
    """Decisions travel over gloo, so that they never wait for a GPU."""
    return world if "gloo" in str(dist.get_backend()) else dist.new_group(backend="gloo")


def rank_on_this_machine(args: TrainingArgs) -> int | None:
    """This process's number on its machine, or None when it trains alone."""
    started = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not (started or args.group_id or int(os.environ.get("WORLD_SIZE") or 1) > 1):
        return None
    return int(os.environ.get("LOCAL_RANK") or (dist.get_rank() if started else args.rank))


def join(args: TrainingArgs, device: torch.device) -> Ranks:
    """Meet the other ranks: those of torchrun, of a launcher that gives a `group_id`, or of the user's own group."""
    if rank_on_this_machine(args) is None:
        if args.rank:
            raise ConfigError(f"rank is {args.rank}, but there is no group_id by which to find the other ranks.")
        return Ranks()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        if args.group_id and "MASTER_ADDR" not in os.environ:
            _join_by_group_id(args, backend)
        else:
            rank = int(os.environ.get("RANK") or args.rank)
            with keeping_alive():
                dist.init_process_group(backend, rank=rank, world_size=_world_size())
                _cpu_group(dist.group.WORLD)
    return Ranks(dist.get_rank(), dist.get_world_size())


def _world_size() -> int:
    size = int(os.environ.get("WORLD_SIZE") or torch.cuda.device_count())
    if size < 1:
        raise ConfigError("group_id is set, but there are no GPUs to count. Set WORLD_SIZE to the number of ranks.")
    return size


def _join_by_group_id(args: TrainingArgs, backend: str) -> None:
    """Launchers of Coqui's kind run on one machine and give no address, so the ranks meet in a file."""
    name = re.sub(r"\W", "_", args.group_id or "")
    meeting = Path(tempfile.gettempdir(), f"nbtrain-{name}-{os.getppid()}")
    dist.init_process_group(backend, init_method=meeting.as_uri(), rank=args.rank, world_size=_world_size())
    dist.barrier()
    if args.rank == 0:  # left behind by a killed job, it would mislead the next one with this id
        with contextlib.suppress(OSError):
            meeting.unlink()
