"""Copies of the run's state on the CPU, denser near the present and within a memory budget."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from nbtrain._build.parts import Parts
from nbtrain._loop.loop import Loop
from nbtrain._nested import deep_copy, tensors_in
from nbtrain._store.state import State, capture

_SHARE = 0.01  # of the time, at most, goes into taking snapshots
_SHORTEST_GAP = 0.05  # seconds
_MOST = 128
_OVERHEAD = 16_384  # bytes of Python objects around a snapshot's tensors, roughly


@dataclass(eq=False)
class Snapshot:
    """The state at one moment, and how long the history's series and the list of edits then were."""

    state: State
    lengths: dict[str, int]
    edits: int

    @classmethod
    def of(cls, state: State, loop: Loop) -> "Snapshot":
        return cls(deep_copy(state), loop.journal.history._lengths(), len(loop.journal.edits))

    @functools.cached_property
    def size(self) -> int:
        return _size_of(self.state)

    @property
    def step(self) -> int:
        return self.state["run"]["progress"]["step"]

    @property
    def moves(self) -> int:
        return self.state["run"]["progress"]["moves"]


def _size_of(state: State) -> int:
    dense = (tensor for tensor in tensors_in(state) if not getattr(tensor, "is_sparse", False))
    return _OVERHEAD + sum(tensor.nbytes for tensor in dense)


class Snapshots:
    """Those of the present line, oldest first. `clock` decides when one is due, and a test may replace it."""

    def __init__(self) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self.kept: list[Snapshot] = []
        self._reserved = 0  # bytes of the budget that branches hold
        self._due: float | None = None

    def start_over(self, kept: list[Snapshot], reserved: int, budget_mb: float, step: int) -> None:
        """The run has moved to `step` of a line that has these snapshots."""
        self.kept, self._reserved, self._due = kept, reserved, None
        self._thin(budget_mb * 1e6 - reserved, step)

    def take_next(self) -> None:
        """Something has changed that a replay could not make again, so the next step needs a snapshot before it."""
        self._due = None

    def consider(self, parts: Parts, loop: Loop) -> None:
        """Before a step: take a snapshot if enough time has passed to pay for it."""
        began = self.clock()
        if self._due is not None and began < self._due:
            return
        budget = parts.settings.snapshot_budget_mb * 1e6 - self._reserved
        state = capture(parts, loop) if budget > 0 else {}
        if state and (size := _size_of(state)) <= budget:
            here = (loop.progress.moves, len(loop.journal.edits))
            self.kept = [snapshot for snapshot in self.kept if (snapshot.moves, snapshot.edits) != here]
            self._thin(budget - size, loop.progress.step)
            if sum(snapshot.size for snapshot in self.kept) + size <= budget:
                self.kept.append(Snapshot.of(state, loop))
        now = self.clock()
        self._due = now + max(_SHORTEST_GAP, (now - began) / _SHARE)

    def _thin(self, budget: float, now: int) -> None:
        """Drop those whose loss leaves the smallest gap for its age. The oldest stays: it reaches furthest back."""
        kept = self.kept
        while len(kept) > 1 and (len(kept) >= _MOST or sum(snapshot.size for snapshot in kept) > budget):
            steps = [snapshot.step for snapshot in kept] + [now]
            del kept[min(range(1, len(kept)), key=lambda i: (steps[i + 1] - steps[i - 1]) / (now - steps[i] + 1))]
