"""Batches by position: a source gives batch `index` of epoch `epoch`, the same one however often it is asked."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from nbtrain._marks import run_all
from nbtrain._nested import deep_copy, map_tensors, tensors_in


def count_samples(batch: Any) -> int:
    """The number of samples in a batch that we did not put together: the length of its first tensor."""
    if batch is None:
        return 0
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

    def mark(self) -> Callable[[], None]:
        kept, now = (self._position, self._states), [deep_copy(part.state_dict()) for part in self.parts]

        def undo() -> None:
            self.put(None, now)
            self._position, self._states = kept

        return undo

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
    note = ""  # for the user, about how the data is read
    holders: Sequence[Any] = ()  # the user's data, and the data sets and samplers inside it
    is_shuffled = False  # by us; a sampler or a stream may shuffle by itself
    is_grouped = False  # our shuffled batches have samples of similar length
    may_be_sorted = False  # a sample's results do not depend on the others in its batch, or on its padding
    has_rows = False  # whether samples have numbers, by which they can be excluded
    excluded: frozenset[int] = frozenset()
    items: int | None = None  # that `item` can give, where the data has indices
    seeds_generators = True  # the data's own; a stored run that left them alone goes on so
    stride = 1  # with several ranks, each asks for every stride-th batch
    is_own = False  # with several ranks: this one's batches are not the others', so it takes them all
    longest: int | None = None  # of such data, the most batches that any rank has
    all_samples: int | None = None  # of such data, on all ranks together
    on_batch: Callable[["Source", int, Any], None] | None = None  # is shown each batch of the first epoch

    def __init__(self, by_epoch: Iterable[Any] = (), by_batch: Iterable[Any] = ()) -> None:
        self._by_epoch, self._by_batch = _Kept(by_epoch), _Kept(by_batch)

    def has(self, epoch: int, index: int) -> bool:
        raise NotImplementedError

    def get(self, epoch: int, index: int) -> tuple[Any, int]:
        """A batch and the number of its samples."""
        raise NotImplementedError

    def read(self, epoch: int, index: int) -> tuple[Any, int]:
        """As `get`, for a step or an evaluation."""
        result = self.get(epoch, index)
        if self.on_batch is not None and not epoch:
            self.on_batch(self, index, result[0])
        return result

    @property
    def shared_length(self) -> int | None:
        """As `length`, but the same on all ranks."""
        return self.longest if self.is_own else self.length

    @property
    def arrangement(self) -> list[Any]:
        """What decides a batch's samples, besides the data and the seed."""
        return [self.batch_size]

    def item(self, index: int) -> Any:
        """One sample as a batch; or one batch, of data whose items are batches."""
        return self.batch_of([index])

    def planned(self, epoch: int, index: int) -> Any:
        """What the dataset is asked for to make a batch, where the data has indices."""
        raise NotImplementedError

    def rows(self, epoch: int, index: int) -> list[Any] | None:
        """The dataset indices of a batch's samples, where the data has indices."""
        return None

    def excluding(self, rows: Iterable[int]) -> "Source":
        """The same data without just these rows."""
        raise NotImplementedError

    def lengths(self) -> torch.Tensor:
        """Of each sample, for a source that `is_grouped`. All samples are read for it."""
        raise NotImplementedError

    def group(self, grouping: Sequence[Any] | None, lengths: torch.Tensor | None) -> None:
        """Take the `Grouping` of the present epoch, and the lengths that it goes by."""

    def by_length(self) -> "tuple[Source, torch.Tensor] | None":
        """A source of the same samples, the longest first, and their rows. None unless that is safe, and of use."""
        return None

    def position(self, epoch: int, index: int) -> int:
        """Where a batch begins, in terms that hold for another batch size and other excluded samples too."""
        return index * (self.batch_size or 1)

    def place(self, epoch: int, position: int) -> tuple[int, int]:
        """The batch that begins at a position, and the `shift_batches` that it needs for that."""
        return position // (self.batch_size or 1), 0

    def shift_batches(self, epoch: int, shift: int) -> None:
        """Have that epoch's batches begin so many samples earlier."""

    def batch_of(self, rows: Any) -> Any:
        """A batch of these samples, where the data has indices. It is read in this process."""
        raise NotImplementedError

    @property
    def has_state(self) -> bool:
        """Whether reading a sample may change the data's own state."""
        return bool(self._by_batch.parts)

    @property
    def keeps_state(self) -> bool:
        return bool(self._by_epoch.parts or self._by_batch.parts)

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

    def leave_generators(self) -> None:
        self.seeds_generators = False

    def follow_length(self) -> bool:
        """Whether the user has added samples or taken some away. If so, the epoch is planned again."""
        return False

    def close(self) -> None:
        """End workers and forget the open epoch."""

    def set_aside(self) -> Callable[[], None]:
        """Keep the open epoch out of a trial's way, if opening it again is slow. Returns what brings it back."""
        return lambda: None

    def state_at(self, epoch: int, index: int) -> list[Any]:
        return [self._by_epoch.at(epoch), self._by_batch.at((epoch, index))]

    def restore(self, epoch: int, index: int, state: list[Any]) -> None:
        self._by_epoch.put(epoch, state[0])
        self._by_batch.put((epoch, index), state[1])
        self._forget()

    def mark(self) -> Callable[[], None]:
        """A function that puts the data's state back as it is now, wherever the data has been read since."""
        steps = [self._forget, self._by_epoch.mark(), self._by_batch.mark()]
        return functools.partial(run_all, steps)

    def _forget(self) -> None:
        self.close()


class NoData(Source):
    """For a recipe that makes its own samples. Each batch is None, and counts as one sample."""

    def has(self, epoch: int, index: int) -> bool:
        return True

    def get(self, epoch: int, index: int) -> tuple[Any, int]:
        return None, 1


def known_length(value: Any) -> int | None:
    """`len(value)`, or None where it has none."""
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
