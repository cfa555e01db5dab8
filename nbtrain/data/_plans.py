"""Which samples make up each batch of an epoch. A plan depends only on its seed, so it can be made again."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sized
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
    """Every sample once, in batches of one size."""

    def __init__(self, samples: int, batch_size: int, seed: int | None, *, drop_last: bool) -> None:
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        if generator is None:
            self._order = torch.arange(samples, device="cpu")
        else:
            self._order = torch.randperm(samples, generator=generator, device="cpu")
        self._size = batch_size
        self._chunk = -1
        self._batches = samples // batch_size if drop_last else -(-samples // batch_size)

    def has(self, index: int) -> bool:
        return index < self._batches

    def rows(self, index: int) -> Any:
        chunk, place = divmod(index, _CHUNK)
        if chunk != self._chunk:  # one split is faster than many slices
            first = chunk * _CHUNK * self._size
            self._chunk, self._rows = chunk, self._order[first : first + _CHUNK * self._size].split(self._size)
        return self._rows[place]


class SampledPlan:
    """The batches that a loader's own sampler draws under our seed."""

    def __init__(self, sampler: Iterable[Any], seed: int) -> None:
        self._sampler, self._seed = sampler, seed
        self._generators = BorrowedGenerators(inner_parts(sampler), seed)
        self._iterator: Iterator[Any] | None = None
        self._planned: list[Any] = []
        self._complete = False

    def has(self, index: int) -> bool:
        while index >= len(self._planned) and not self._complete:
            seed_all(self._seed, len(self._planned))
            with self._generators.lent():
                if self._iterator is None:
                    self._iterator = iter(self._sampler)
                # Some samplers refill one list for every batch.
                chunk = [rows[:] if type(rows) is list else rows for rows in itertools.islice(self._iterator, _CHUNK)]
            self._planned += chunk
            self._complete = len(chunk) < _CHUNK
        return index < len(self._planned)

    def rows(self, index: int) -> Any:
        self.has(index)
        return self._planned[index]
