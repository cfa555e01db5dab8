"""Copies of tensors in temporary files, for what is too large to hold twice in memory.

A file has no name, so the system frees it with its last tensor, also after a crash.
"""

import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain._nested import copy_with, deep_copy, memory_of, tensors_in

SMALL = 2**24  # bytes; up to here a copy in memory is of no account
_PIECE = 2**22  # bytes that are looked at together
_ALIGNMENT = 64
_NOT_LOCAL_DISKS = ("tmpfs", "ramfs", "nfs", "cifs", "smb", "fuse.", "lustre", "9p")


def folder() -> Path | None:
    """A writable folder on a local disk, if there is one."""
    for path in map(Path, (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache"), os.path.expanduser("~"))):
        if path.is_dir() and os.access(path, os.W_OK) and not _file_system(path).startswith(_NOT_LOCAL_DISKS):
            return path
    return None


def _file_system(path: Path) -> str:
    """Its kind, on Linux; elsewhere ""."""
    with contextlib.suppress(OSError):
        mounts = {Path(row[1]): row[2] for row in map(str.split, Path("/proc/mounts").read_text().splitlines())}
        return next((mounts[one] for one in (path.resolve(), *path.resolve().parents) if one in mounts), "")
    return ""


def free_bytes() -> int:
    return shutil.disk_usage(place).free if (place := folder()) else 0


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes are all there is to it."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    return is_dense and not torch.nn.parameter.is_lazy(tensor) and tensor.numel() > 0 and tensor.data_ptr() != 0


def pieces(tensor: torch.Tensor) -> Iterator[np.ndarray]:
    """A plain tensor's bytes in order, brought to the CPU a piece at a time."""
    for piece in tensor.detach().reshape(-1).split(_PIECE // tensor.itemsize):
        piece = piece.cpu().resolve_conj().resolve_neg()
        dense = piece if piece.stride() == (1,) else piece.clone(memory_format=torch.contiguous_format)
        yield dense.view(torch.uint8).numpy()


def spilled(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of plain tensors that are read from a new temporary file. Raises OSError if there is no room."""
    if (place := folder()) is None:
        raise OSError("there is no temporary folder on a local disk")
    offsets = []
    with tempfile.TemporaryFile(dir=place, prefix="nbtrain-") as file:
        for tensor in tensors:
            offsets.append(file.tell())
            file.writelines(piece.data for piece in pieces(tensor))
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0) if tensors else b""
    return [
        torch.frombuffer(mapped, dtype=tensor.dtype, count=tensor.numel(), offset=offset).view(tensor.shape)
        for tensor, offset in zip(tensors, offsets, strict=True)
    ]


def copy_aside(state: Any) -> Any:
    """As `deep_copy`, but into a temporary file if the state is large and there is room."""
    plain = {memory_of(t): t for t in tensors_in(state) if isinstance(t, torch.Tensor) and is_plain(t)}
    if sum(tensor.nbytes for tensor in plain.values()) > SMALL:
        with contextlib.suppress(OSError):
            copies = dict(zip(plain, spilled(list(plain.values())), strict=True))
            return copy_with(lambda t: copies[key] if (key := memory_of(t)) in copies else deep_copy(t), state)
    return deep_copy(state)
