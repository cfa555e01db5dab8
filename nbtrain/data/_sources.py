"""Batches by position: a source gives batch `index` of epoch `epoch`, the same one however often it is asked."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from nbtrain._nested import deep_copy, map_tensors, tensors_in
from nbtrain._seeding import derive, seed_all
from nbtrain.data import _workers
from nbtrain.data._arrays import Arrays
from nbtrain.data._plans import EachIndex, EvenPlan, SampledPlan, announce_epoch, inner_parts


def count_samples(batch: Any) -> int:
    """The number of samples in a batch that we did not put together: the length of its first tensor."""
    first, last = (batch[0], batch[-1]) if type(batch) in (list, tuple) and batch else (batch, batch)
    if isinstance(first, PackedSequence):
        return int(first.batch_sizes[0])
    is_pair = isinstance(first, torch.Tensor) and isinstance(last, torch.Tensor) and last.dim() > 0
    if is_pair and first.shape[:1] != last.shape[:1] == first.shape[1:2]:  # time comes first in the inputs
        return len(last)
    for tensor in tensors_in(batch):
        if tensor.ndim:
            return len(tensor)
    return len(batch) if isinstance(batch, list) else 1


class _Kept:
    """The state of those parts that have a `state_dict`, as it was at one position."""

    def __init__(self, parts: Iterable[Any]) -> None:
        # A loader's or an iterable's `state_dict` may hold its position too; restored at an epoch's start, it is right.
        self.parts = [part for part in parts if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")]
        self._position: object = None
        self._states: list[Any] = []

    def at(self, position: object) -> list[Any]:
        return self._states if position == self._position else [deep_copy(part.state_dict()) for part in self.parts]

    def visit(self, position: object) -> None:
        """Note the state on a first visit to a position, and put it back on the next."""
        if position == self._position:
            self.put(position, self._states)
        else:
            self._position, self._states = position, self.at(position)

    def put(self, position: object, states: list[Any]) -> None:
        for part, state in zip(self.parts, states, strict=False):
            part.load_state_dict(deep_copy(state))
        self._position, self._states = (position, states) if len(states) == len(self.parts) else (None, [])


class Source:
    """`length` is the number of batches in an epoch where that is known; only `has` decides when an epoch ends."""

    length: int | None = None
    samples: int | None = None
    batch_size: int | None = None
    whole: Any = None  # all of the data in a batch's form, when every batch is made of rows of it
    pins_memory = False  # as the user's loader would, where no workers do it
    seed = 0
    holders: Sequence[Any] = ()  # the user's data, and the data sets and samplers inside it
    has_rows = False  # whether samples have numbers, by which they can be excluded
    excluded: frozenset[int] = frozenset()
    stride = 1  # with several ranks, each asks for every stride-th batch

    def __init__(self, by_epoch: Iterable[Any] = (), by_batch: Iterable[Any] = ()) -> None:
        self._by_epoch, self._by_batch = _Kept(by_epoch), _Kept(by_batch)

    def has(self, epoch: int, index: int) -> bool:
        raise NotImplementedError

    def get(self, epoch: int, index: int) -> tuple[Any, int]:
        """A batch and the number of its samples."""
        raise NotImplementedError

    def rows(self, epoch: int, index: int) -> list[Any] | None:
        """The dataset indices of a batch's samples, where the data has indices."""
        return None

    def exclude(self, rows: Iterable[int]) -> None:
        raise NotImplementedError

    def position(self, epoch: int, index: int) -> int:
        """Where a batch begins, in terms that hold for another batch size and other excluded samples too."""
        return index * (self.batch_size or 1)

    def place(self, epoch: int, position: int) -> tuple[int, int]:
        """The batch that begins at a position, and the `shift_batches` that it needs for that."""
        return position // (self.batch_size or 1), 0

    def shift_batches(self, epoch: int, shift: int) -> None:
        """Have that epoch's batches begin so many samples earlier."""

    def batch_of(self, rows: list[Any]) -> Any:
        """A batch of these samples, where the data has indices. It is read in this process."""
        raise NotImplementedError

    @property
    def has_state(self) -> bool:
        """Whether reading a sample may change the data's own state."""
        return bool(self._by_batch.parts)

    def resized_batch(self) -> tuple[Any, int] | None:
        """A batch of another size than the first, and that size, where the data has indices."""
        return None

    def pinned(self, batch: Any, device: torch.device) -> Any:
        """A batch in pinned memory, if the user's loader asks for that and the device can use it."""
        if not self.pins_memory or device.type in ("cpu", "mps"):
            return batch
        if hasattr(batch, "pin_memory") and not isinstance(batch, torch.Tensor):
            return batch.pin_memory()
        return map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batch)

    def visit(self, epoch: int, index: int) -> None:
        """A step begins here, perhaps for a second time. Earlier batches will not be asked for."""
        if self._by_batch.parts:
            self._by_batch.visit((epoch, index))

    def follow_length(self) -> bool:
        """Whether the user has added samples or taken some away. If so, the epoch is planned again."""
        return False

    def close(self) -> None:
        """End workers and forget the open epoch."""

    def state_at(self, epoch: int, index: int) -> list[Any]:
        return [self._by_epoch.at(epoch), self._by_batch.at((epoch, index))]

    def restore(self, epoch: int, index: int, state: list[Any]) -> None:
        self._by_epoch.put(epoch, state[0])
        self._by_batch.put((epoch, index), state[1])
        self._forget()

    def _forget(self) -> None:
        self.close()


class _Planned(Source):
    """Data with indices, so that any batch can be loaded without those before it."""

    def __init__(
        self, dataset: Any, batch_size: int | None, *, shuffle: bool, drop_last: bool = False, sampler: Any = None
    ) -> None:
        datasets = inner_parts(dataset)
        samplers = [part for part in inner_parts(sampler) if not any(part is known for known in datasets)]
        super().__init__(samplers, datasets)
        self.holders = datasets + samplers
        self._sampler, self._shuffle, self._drop_last = sampler, shuffle, drop_last
        self._plan: Any = None
        self._epoch, self._shifts = -1, dict[int, int]()
        self._dataset, self.batch_size = dataset, batch_size
        self._measure()

    def _measure(self) -> None:
        self._items = known_length(self._dataset)
        self.samples = None if isinstance(self._sampler, EachIndex) else self._items
        if self._sampler is not None:
            self.length = known_length(self._sampler)
        elif self.samples is not None and (size := self.batch_size):
            kept = self.samples - len(self.excluded)
            self.length = kept // size if self._drop_last else -(-kept // size)
        self.has_rows = self.samples is not None and self.batch_size != 0

    def exclude(self, rows: Iterable[int]) -> None:
        self.excluded = frozenset(rows)
        self._measure()
        self._forget()

    def position(self, epoch: int, index: int) -> int:
        self.has(epoch, 0)
        return self._plan.position(index)

    def place(self, epoch: int, position: int) -> tuple[int, int]:
        self.has(epoch, 0)
        return self._plan.place(position)

    def shift_batches(self, epoch: int, shift: int) -> None:
        if shift != self._shifts.get(epoch, 0) or (self._shifts and epoch not in self._shifts):
            self._shifts = {epoch: shift} if shift else {}
            self._forget()

    def follow_length(self) -> bool:
        if self.whole is not None or known_length(self._dataset) == self._items:
            return False
        self._measure()
        self._forget()
        self.close()  # workers have a copy of the dataset
        return True

    def has(self, epoch: int, index: int) -> bool:
        if epoch != self._epoch:
            self._make_plan(epoch)
        try:
            return self._plan.has(index)
        except BaseException:
            self._epoch = -1  # the sampler's iterator is dead
            raise

    def rows(self, epoch: int, index: int) -> list[Any] | None:
        self.has(epoch, index)
        rows = _listed(self._plan.rows(index))
        return rows if isinstance(rows, list) and self.batch_size != 0 else None

    def resized_batch(self) -> tuple[Any, int] | None:
        if (rows := self.rows(0, 0)) is None:
            return None
        rows = rows[1:] or rows * 2
        return self.batch_of(rows), len(rows)

    def _forget(self) -> None:
        self._epoch = -1

    def _make_plan(self, epoch: int) -> None:
        seed = derive(self.seed, "order", epoch)
        if self.whole is None:
            seed_all(seed)
            self._by_epoch.visit(epoch)
            announce_epoch(self.holders, epoch)
            self.follow_length()
        if self._sampler is not None:
            self._plan = SampledPlan(self._sampler, seed, self.batch_size, self.excluded)
        else:
            order = seed if self._shuffle else None
            size, shift = self.batch_size or 1, self._shifts.get(epoch, 0)
            self._plan = EvenPlan(self.samples or 0, size, order, self.excluded, shift, drop_last=self._drop_last)
        self._epoch = epoch


def _listed(rows: Any) -> Any:
    return rows.tolist() if isinstance(rows, torch.Tensor) else rows


def known_length(value: Any) -> int | None:
    """`len(value)`, or None where it has none."""
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


class ArraySource(_Planned):
    """Rows gathered straight from arrays, which is many times faster than collating them one by one."""

    def __init__(self, arrays: Arrays, batch_size: int, *, shuffle: bool, drop_last: bool = False) -> None:
        super().__init__(arrays, batch_size, shuffle=shuffle, drop_last=drop_last)
        self._arrays, self.whole = arrays, arrays.whole

    def get(self, epoch: int, index: int) -> tuple[Any, int]:
        if epoch != self._epoch:
            self._make_plan(epoch)
        rows = self._plan.rows(index)
        return self._arrays.gather(rows), rows.shape[0]

    def batch_of(self, rows: list[Any]) -> Any:
        return self._arrays.gather(torch.tensor(rows))


class DatasetSource(_Planned):
    """A map-style dataset, read here or by workers like those of `loader`. `batch_size` 0: items are batches."""

    def __init__(self, fetcher: _workers.Fetcher, *args: Any, loader: Any = None, **options: Any) -> None:
        super().__init__(fetcher.dataset, *args, **options)
        self.fetcher = fetcher
        self.loader = loader if loader is not None and loader.num_workers else None
        self._pool: _workers.Pool | None = None
        self._next: tuple[int, int] | None = None  # the batch that the workers will give next

    def get(self, epoch: int, index: int) -> tuple[Any, int]:
        self.has(epoch, index)
        stream, rows = derive(self.seed, "fetch", epoch), _listed(self._plan.rows(index))
        batch = self._from_workers(epoch, index, stream) if self.loader else self.fetcher[stream, index, rows]
        return batch, (known_length(rows) or 1) if self.fetcher.batched else count_samples(batch)

    def batch_of(self, rows: list[Any]) -> Any:
        return self.fetcher[0, 0, rows]

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = self._next = None

    def _forget(self) -> None:
        super()._forget()
        self._next = None

    def _from_workers(self, epoch: int, index: int, stream: int) -> Any:
        try:
            if self._pool is None:
                self._pool = _workers.Pool(self.fetcher, self.loader)  # type: ignore[arg-type]
            if self._next != (epoch, index):
                seed_all(stream)
                self._pool.begin(_tasks(self._plan, stream, index, self.stride), index // self.stride)
            batch = self._pool.next()
        except BaseException:
            self.close()
            raise
        self._next = (epoch, index + self.stride)
        if not self._plan.has(index + self.stride) and not getattr(self.loader, "persistent_workers", False):
            self.close()
        return batch


def _tasks(plan: Any, stream: int, first: int, stride: int) -> Iterator[_workers.Task]:
    for index in itertools.takewhile(plan.has, itertools.count(first, stride)):
        yield stream, index, _listed(plan.rows(index))
