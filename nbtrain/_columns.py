"""A list of numbers that only grows, and whose beginning other lists can share without a copy."""

from array import array
from typing import Any

import numpy as np

_WORTH_SHARING = 1024  # numbers


class Column:
    """New numbers go to `tail`. Before them come the first so many of each shared array."""

    __slots__ = ("_shared", "_shared_length", "tail")

    def __init__(self, tail: "array[Any]", shared: "list[tuple[array[Any], int]] | None" = None) -> None:
        self.tail, self._shared = tail, shared or []
        self._shared_length = sum(count for _, count in self._shared)

    def __len__(self) -> int:
        return self._shared_length + len(self.tail)

    def __getitem__(self, index: int) -> Any:
        if index >= self._shared_length:
            return self.tail[index - self._shared_length]
        for values, count in self._shared:
            if index < count:
                return values[index]
            index -= count
        raise IndexError(index)

    def between(self, start: int, stop: int) -> np.ndarray:
        """A copy of these numbers."""
        found = array(self.tail.typecode)
        for values, count in (*self._shared, (self.tail, len(self.tail))):
            found += values[max(0, start) : max(0, min(count, stop))]
            start, stop = start - count, stop - count
        return np.asarray(found)

    def first(self, length: int, then: "array[Any] | None" = None) -> "Column":
        """A column that shares the first so many numbers, and goes on with its own."""
        shared = []
        for values, count in (*self._shared, (self.tail, len(self.tail))):
            if min(count, length) > 0:
                shared.append((values, min(count, length)))
            length -= count
        tail = then or array(self.tail.typecode)
        if shared and shared[-1][1] < _WORTH_SHARING:  # or each rewind would add a piece to walk through
            values, count = shared.pop()
            tail = values[:count] + tail
        return Column(tail, shared)

    def replace_last(self, value: Any) -> None:
        if self.tail:
            self.tail[-1] = value
        else:
            shorter = self.first(len(self) - 1)
            self._shared, self._shared_length, self.tail = shorter._shared, shorter._shared_length, shorter.tail
            self.tail.append(value)

    def sharing(self, other: "Column") -> "Column":
        """The same numbers, with those that `other` begins with too taken from it."""
        own, length = self.between(0, len(self)), min(len(self), len(other))
        theirs = other.between(0, length)
        differing = np.flatnonzero((own[:length] != theirs) & ((own[:length] == own[:length]) | (theirs == theirs)))
        common = int(differing[0]) if len(differing) else length
        return other.first(common, array(self.tail.typecode, own[common:].tobytes()))
