"""Sources for data with indices: arrays, and map-style data sets."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from nbtrain._seeding import derive, seed_all
from nbtrain._signals import abandonable
from nbtrain.data import _workers
from nbtrain.data._arrays import Arrays
from nbtrain.data._lengths import Grouping, grouped, is_table, lengths_in
from nbtrain.data._plans import EachIndex, EvenPlan, SampledPlan, announce_epoch, inner_parts, shuffled
from nbtrain.data._sources import Source, count_samples, known_length


class _Planned(Source):
    """Data with indices, so that any batch can be loaded without those before it."""

    def __init__(
        self, dataset: Any, batch_size: int | None, *, shuffle: bool, drop_last: bool = False, sampler: Any = None
    ) -> None:
        datasets = inner_parts(dataset)
        samplers = [part for part in inner_parts(sampler) if not any(part is known for known in datasets)]
        super().__init__(samplers, datasets)
        self.holders = datasets + samplers
        self._sampler, self.is_shuffled, self._drop_last = sampler, shuffle, drop_last
        self._plan: Any = None
        self._epoch, self._shifts = -1, dict[int, int]()
        self._shuffled: tuple[object, Any] = None, None  # the newest order of all rows, with what it was drawn for
        self._grouping: Sequence[Any] | None = None
        self._lengths: torch.Tensor | None = None
        self._dataset, self.batch_size = dataset, batch_size
        self._measure()

    def _measure(self) -> None:
        self.items = known_length(self._dataset)
        self.samples = None if isinstance(self._sampler, EachIndex) else self.items
        if self._sampler is not None:
            self.length = known_length(self._sampler)
        elif self.samples is not None and (size := self.batch_size):
            kept = self.samples - len(self.excluded)
            self.length = kept // size if self._drop_last else -(-kept // size)
        self.has_rows = self.samples is not None and self.batch_size != 0

    def excluding(self, rows: Iterable[int]) -> Source:
        source = copy.copy(self)
        source.excluded, source.on_batch = frozenset(rows), None
        source._measure()
        source._forget()
        return source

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

    def group(self, grouping: Sequence[Any] | None, lengths: torch.Tensor | None) -> None:
        if grouping is self._grouping and lengths is self._lengths:
            return
        if grouping != self._grouping or lengths is None or self._lengths is None or not lengths.equal(self._lengths):
            self._forget()
        self._grouping, self._lengths = grouping, lengths

    def follow_length(self) -> bool:
        if self.whole is not None or known_length(self._dataset) == self.items:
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
        rows = self.planned(epoch, index)
        return rows if isinstance(rows, list) and self.batch_size != 0 else None

    def planned(self, epoch: int, index: int) -> Any:
        self.has(epoch, index)
        return _listed(self._plan.rows(index))

    @property
    def arrangement(self) -> list[Any]:
        return [self.batch_size, self.is_shuffled, len(self.excluded)]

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
            self._plan = SampledPlan(self._sampler, seed, self.batch_size, self.excluded, self.seeds_generators)
        else:
            size, shift = self.batch_size or 1, self._shifts.get(epoch, 0)
            self._plan = EvenPlan(self._order(seed), size, self.excluded, shift, drop_last=self._drop_last)
        self._epoch = epoch

    def _order(self, seed: int) -> torch.Tensor:
        if self._shuffled[0] != (key := (self.samples or 0, seed if self.is_shuffled else None)):
            self._shuffled = key, shuffled(*key)
        order, lengths = self._shuffled[1], self._lengths
        if self._grouping is None or lengths is None or len(lengths) != len(order):
            return order
        return grouped(order, lengths, Grouping(*self._grouping), seed)


def _listed(rows: Any) -> Any:
    return rows.tolist() if isinstance(rows, torch.Tensor) else rows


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

    def batch_of(self, rows: Any) -> Any:
        return self._arrays.gather(torch.as_tensor(rows, device="cpu"))


class DatasetSource(_Planned):
    """A map-style dataset, read here or by workers like those of `loader`. `batch_size` 0: items are batches."""

    def __init__(self, fetcher: _workers.Fetcher, *args: Any, loader: Any = None, **options: Any) -> None:
        super().__init__(fetcher.dataset, *args, **options)
        self.fetcher = fetcher
        self.loader = loader if loader is not None and loader.num_workers else None
        self._pool: _workers.Pool | None = None
        self._next: tuple[int, int] | None = None  # the batch that the workers will give next
        self._for_sorting = torch.zeros(0, device="cpu")  # the samples' lengths

    def excluding(self, rows: Iterable[int]) -> Source:
        source: Any = super().excluding(rows)
        source._pool = None  # it stays this source's
        return source

    def lengths(self) -> torch.Tensor:
        undo = self._by_batch.mark()
        try:
            return abandonable(lengths_in, self._dataset)
        finally:
            undo()

    def by_length(self) -> tuple[Source, torch.Tensor] | None:
        is_cheap = is_table(self._dataset) or isinstance(self._dataset, list | tuple)  # to read a second time
        if not (self.may_be_sorted and is_cheap and (self.length or 0) > 1) or self.is_own or self._sampler is not None:
            return None
        if len(self._for_sorting) != len(self._dataset):
            self._for_sorting = self.lengths()
        if (lengths := self._for_sorting).min() == lengths.max():
            return None
        rows = lengths.argsort(descending=True, stable=True)  # a batch that is too large then fails at once
        return self.with_batches([batch.tolist() for batch in rows.split(self.batch_size or 1)]), rows

    def get(self, epoch: int, index: int) -> tuple[Any, int]:
        self.has(epoch, index)
        stream, rows = derive(self.seed, "fetch", epoch), _listed(self._plan.rows(index))
        batch = (
            self._from_workers(epoch, index, stream)
            if self.loader
            else abandonable(self.fetcher.__getitem__, (stream, index, rows))
        )
        return batch, (known_length(rows) or 1) if self.fetcher.batched and batch is not None else count_samples(batch)

    def leave_generators(self) -> None:
        self.seeds_generators = self.fetcher.seeds_generators = False

    def batch_of(self, rows: Any) -> Any:
        return self.fetcher[0, 0, rows]

    def item(self, index: int) -> Any:
        return self.batch_of([index] if self.fetcher.batched else index)

    def with_batches(self, batches: list[Any]) -> "DatasetSource":
        """The same dataset, cut into these batches in every epoch."""
        source = DatasetSource(self.fetcher, self.batch_size, shuffle=False, sampler=batches, loader=self.loader)
        source.seed, source.pins_memory = self.seed, self.pins_memory
        return source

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
            batch = abandonable(self._pool.next)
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
