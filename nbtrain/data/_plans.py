"""Which samples make up each batch of an epoch. A plan depends only on its seed, so it can be made again."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sized
from typing import Any

import torch

from nbtrain._seeding import seed_all

_CHUNK = 64  # batches planned at a time; a sampler may be endless


def inner_parts(*roots: Any) -> list[Any]:
    """These loaders, datasets and samplers, with those that they wrap."""
    found: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        part = waiting.pop(0)
        if part is not None and id(part) not in found:
            found[id(part)] = part
            attributes = getattr(part, "__dict__", {})
            waiting += [attributes.get(name) for name in ("dataset", "sampler", "batch_sampler")]
            if isinstance(attributes.get("datasets"), list | tuple):
                waiting += attributes["datasets"]
    return list(found.values())


def announce_epoch(parts: Iterable[Any], epoch: int) -> None:
    """Call `set_epoch` on whatever has it."""
    for part in parts:
        if callable(getattr(type(part), "set_epoch", None)):
            part.set_epoch(epoch)


class BorrowedGenerators:
    """Gives the `generator=` of loaders and samplers a state of ours, and puts the user's back after each use."""

    def __init__(self, parts: Iterable[Any], seed: int) -> None:
        found = (getattr(part, "__dict__", {}).get("generator") for part in parts)
        self._generators = list({id(g): g for g in found if isinstance(g, torch.Generator)}.values())
        self._states = [
            torch.Generator(g.device).manual_seed(seed + n).get_state() for n, g in enumerate(self._generators)
        ]

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for n, generator in enumerate(self._generators):
            ours, self._states[n] = self._states[n], generator.get_state()
            generator.set_state(ours)


class EachIndex:
    """A sampler for a list whose items are batches. It follows the list's length."""

    def __init__(self, items: Sized) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


class EvenPlan:
    """Every sample that is not excluded once, in batches of one size. The first batch is short by `shift`."""

    def __init__(
        self, samples: int, batch_size: int, seed: int | None, excluded: Collection[int], shift: int, *, drop_last: bool
    ) -> None:
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        if generator is None:
            self._order = torch.arange(samples, device="cpu")
        else:
            self._order = torch.randperm(samples, generator=generator, device="cpu")
        self._positions = None  # of the kept samples, in the order of all
        if excluded:
            self._positions = torch.isin(self._order, self._order.new_tensor(list(excluded)), invert=True).nonzero()[
                :, 0
            ]
            self._order = self._order[self._positions]
        self._all, self._size, self._shift, samples = samples, batch_size, shift, len(self._order) + shift
        self._chunk = -1
        self._batches = samples // batch_size if drop_last else -(-samples // batch_size)

    def has(self, index: int) -> bool:
        return index < self._batches

    def rows(self, index: int) -> Any:
        chunk, place = divmod(index, _CHUNK)
        if chunk != self._chunk:  # one split is faster than many slices
            first = chunk * _CHUNK * self._size - self._shift
            self._chunk, rows = chunk, self._order[max(0, first) : first + _CHUNK * self._size]
            head = self._size + min(0, first)
            self._rows = (rows[:head], *rows[head:].split(self._size))
        return self._rows[place]

    def position(self, index: int) -> int:
        """How far into the order of all samples the batches before this one reach."""
        used = max(0, index * self._size - self._shift)
        if used >= len(self._order):
            return self._all
        return used if self._positions is None or not used else int(self._positions[used - 1]) + 1

    def place(self, position: int) -> tuple[int, int]:
        """The batch that would begin at a position, and the shift that makes it do so."""
        used = position if self._positions is None else int((self._positions < position).sum())
        return -(-used // self._size), -used % self._size


class SampledPlan:
    """The batches that a loader's own sampler draws under our seed, without the excluded samples."""

    def __init__(self, sampler: Iterable[Any], seed: int, batch_size: int | None, excluded: Collection[int]) -> None:
        self._sampler, self._seed, self._size, self._excluded = sampler, seed, batch_size or 1, excluded
        self._drawn = 0
        self._numbers: list[int] = []  # of each planned batch, among those drawn
        self._generators = BorrowedGenerators(inner_parts(sampler), seed)
        self._iterator: Iterator[Any] | None = None
        self._planned: list[Any] = []
        self._complete = False

    def has(self, index: int) -> bool:
        while index >= len(self._planned) and not self._complete:
            seed_all(self._seed, self._drawn)
            with self._generators.lent():
                if self._iterator is None:
                    self._iterator = iter(self._sampler)
                # Some samplers refill one list for every batch.
                chunk = [rows[:] if type(rows) is list else rows for rows in itertools.islice(self._iterator, _CHUNK)]
            for number, rows in enumerate(chunk, self._drawn):
                kept = [row for row in rows if int(row) not in self._excluded] if self._excluded else rows
                if kept is rows or kept:
                    self._planned.append(kept)
                    self._numbers.append(number)
            self._drawn += len(chunk)
            self._complete = len(chunk) < _CHUNK
        return index < len(self._planned)

    def rows(self, index: int) -> Any:
        self.has(index)
        return self._planned[index]

    def position(self, index: int) -> int:
        return (self._numbers[index - 1] + 1 if index and self.has(index - 1) else self._drawn) * self._size

    def place(self, position: int) -> tuple[int, int]:
        """A sampler's batches cannot be shifted, so it is the one in which that position lies."""
        indices = itertools.count()
        return next(n for n in indices if not self.has(n) or self._numbers[n] >= position // self._size), 0
