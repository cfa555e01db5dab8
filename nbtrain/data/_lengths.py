"""Put samples of similar length together, so that their batches need little padding."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nbtrain._nested import comes_from
from nbtrain._seeding import KeptRandomState, derive
from nbtrain.data._plans import are_kept, shuffled
from nbtrain.data._workers import Fetcher

_POOL = 50  # groups that are sorted together; a larger pool would pad less, and vary less from epoch to epoch
_READ_AT_ONCE, _TABLE_ROWS = 64, 10_000


class Grouping(NamedTuple):
    """What an epoch's order was made for. An edit within the epoch leaves the order as it is."""

    size: int  # samples in a step
    excluded: Sequence[int]


def grouped(order: torch.Tensor, lengths: torch.Tensor, grouping: Grouping, seed: int) -> torch.Tensor:
    """A shuffled order, sorted within pools and cut into groups, which are shuffled again. A short group stays last."""
    kept, size = are_kept(order, grouping.excluded), grouping.size
    rows = order[kept]
    whole = len(rows) // size * size
    pools = [pool[lengths[pool].argsort(stable=True)] for pool in rows[:whole].split(_POOL * size)]
    groups = torch.cat(pools).view(-1, size)[shuffled(whole // size, derive(seed, "groups"))]
    return torch.cat([groups.flatten(), rows[whole:], order[~kept]])


def lengths_in(dataset: Any) -> torch.Tensor:
    """How many numbers each sample has in its lists and tensors; where all have equally many, how many characters."""
    if is_table(dataset):
        sizes = np.concatenate([_of_table(table) for table in dataset.with_format("arrow").iter(_TABLE_ROWS)])
    else:
        fetcher, rows = Fetcher(dataset, lambda samples: samples, batched=True), range(len(dataset))
        with KeptRandomState():
            chunks = (list(rows[start : start + _READ_AT_ONCE]) for start in rows[::_READ_AT_ONCE])
            sizes = np.array([pair for chunk in chunks for pair in _read(fetcher, chunk)])
    return torch.from_numpy(sizes[:, 0 if np.ptp(sizes[:, 0]) else 1].astype(np.int32))


def _read(fetcher: Fetcher, rows: list[int]) -> list[tuple[int, int]]:
    """A row that cannot be read counts as empty. It raises in its own step, unless it is excluded by then."""
    try:
        samples = fetcher[0, rows[0], rows]
    except Exception:
        samples = None
    if len(rows) == 1:
        return [_sizes(samples)]
    if isinstance(samples, list) and len(samples) == len(rows):  # `__getitems__` may give a finished batch instead
        return list(map(_sizes, samples))
    return [pair for row in rows for pair in _read(fetcher, [row])]


def is_table(dataset: Any) -> bool:
    """Whether it is one of Hugging Face's, and gives its rows as they are stored."""
    return comes_from(dataset, "datasets") and getattr(dataset, "format", {}).get("type", "custom") != "custom"


def _of_table(table: Any) -> np.ndarray:
    sizes = np.zeros((len(table), 2), np.int64)
    for column in table.flatten().columns:
        if hasattr(column.chunk(0), "value_lengths"):
            sizes[:, 0] += np.concatenate([one.value_lengths().fill_null(0).to_numpy() for one in column.chunks])
        elif str(column.type) in ("string", "large_string"):
            sizes[:, 1] += [len(text or "") for text in column.to_pylist()]
    return sizes


def _sizes(value: Any) -> tuple[int, int]:
    if isinstance(value, str):
        return 0, len(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return (int(np.prod(value.shape)) if value.ndim else 0), 0
    telling = value[:1] if isinstance(value, list) else value if isinstance(value, tuple) else ()
    if telling and all(isinstance(item, int | float) for item in telling):
        return len(value), 0
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    sizes = list(map(_sizes, parts))
    return sum(numbers for numbers, _ in sizes), sum(characters for _, characters in sizes)
