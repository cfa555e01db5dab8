"""A line is one way that a run has gone. A branch is a line that the run has left."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbtrain._errors import CheckpointError
from nbtrain._history import History
from nbtrain._loop.journal import Journal, RecordedEdit
from nbtrain._store.snapshots import Snapshot
from nbtrain._store.state import state_in
from nbtrain.io._finding import model_files
from nbtrain.io._format import read_checkpoint


@dataclass
class Line:
    """What a line has recorded, and the edits that it was given."""

    history: History
    edits: list[RecordedEdit]

    @classmethod
    def of(cls, journal: Journal) -> "Line":
        return cls(journal.history._cut(journal.history._lengths()), list(journal.edits))

    @classmethod
    def in_file(cls, own: Mapping[str, Any]) -> "Line":
        return cls(History._from_state(own["history"]), [RecordedEdit(*entry) for entry in own["inputs"]])

    def up_to(self, snapshot: Snapshot) -> "Line":
        history = self.history._cut(snapshot.lengths)
        history.events = [event for event in history.events if event.step <= snapshot.step]
        return Line(history, self.edits[: snapshot.edits])

    def starts_with(self, other: "Line") -> bool:
        losses = other._losses()
        is_same = np.array_equal(losses, self._losses()[: len(losses)], equal_nan=True)
        return is_same and self.edits[: len(other.edits)] == other.edits

    def shares(self, snapshot: Snapshot, other: "Line") -> bool:
        """Whether a snapshot of this line lies on the other too: both made the same step from it."""
        count = snapshot.lengths.get("train/loss", 0) + 1
        ours, theirs = self._losses()[:count], other._losses()[:count]
        has_same_edits = self.edits[: snapshot.edits] == other.edits[: snapshot.edits]
        return len(ours) == count and np.array_equal(ours, theirs) and has_same_edits

    def common_steps(self, other: "Line", most: int) -> int:
        """The last step up to which two lines are the same run."""
        ours, theirs = self._losses(), other._losses()
        shared = min(len(ours), len(theirs))
        ours, theirs = ours[:shared], theirs[:shared]
        differing = np.flatnonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))
        steps = [most] + [self.history.steps("train/loss")[int(index)] - 1 for index in differing[:1]]
        # An edit shows in the weights one step before it shows in the loss.
        same = next(
            (n for n, pair in enumerate(zip(self.edits, other.edits, strict=False)) if pair[0] != pair[1]), None
        )
        same = min(len(self.edits), len(other.edits)) if same is None else same
        return min(steps + [edit.step for edit in (*self.edits[same : same + 1], *other.edits[same : same + 1])])

    def loss_at(self, step: int) -> float:
        return self.history["train/loss"][step - self.history.steps("train/loss")[0]]

    def _losses(self) -> np.ndarray:
        return np.asarray(self.history["train/loss"])


@dataclass(frozen=True)
class Summary:
    """How a line has done, as `compare` shows it."""

    name: str
    history: History
    step: int
    target: str
    best: float | None
    settings: dict[str, Any]


class Branch:
    """A future that the run has left. `trainer.switch(branch)` returns to its end.

    history: all that it recorded, from the run's first step.
    step: where it ends.
    left_for: the step that the run went to from here.
    """

    def __init__(self, summary: Summary, left_for: int) -> None:
        self.history, self.step, self.left_for = summary.history, summary.step, left_for
        self._summary = summary

    def __repr__(self) -> str:
        return f"Branch(step={self.step}, left_for={self.left_for})"


@dataclass
class KeptLine:
    """All that is needed to return to a branch."""

    line: Line
    end: Snapshot | Path  # in a file when memory cannot hold it
    best: float | None
    folder: Path | None = None  # where its later files were moved

    @property
    def size(self) -> int:
        return self.end.size if isinstance(self.end, Snapshot) else 0


@dataclass
class Start:
    """A state on a line that can be restored: a snapshot, or a checkpoint that is read when needed."""

    step: int
    moves: int
    read: Callable[[], Snapshot]


def starts(line: Line, snapshots: Iterable[Snapshot], folders: Iterable[Path]) -> dict[int, Start]:
    """Every state from which this line can be replayed, by its count of moves."""
    named = {Path(event.detail["path"]) for event in line.history.events if event.kind in ("save", "load")}
    files = {path for folder in folders for path in model_files(folder)} | {path for path in named if path.is_file()}
    found = [start for path in files if (start := _on_disk(path, line))]
    found += [Start(s.step, s.moves, lambda s=s: s) for s in snapshots]  # type: ignore[misc]
    return {start.moves: start for start in found}


def _on_disk(path: Path, line: Line) -> Start | None:
    with contextlib.suppress(CheckpointError):
        own = read_checkpoint(path, peek=True).own
        if own and line.starts_with(Line.in_file(own)):
            return Start(own["progress"]["step"], own["progress"]["moves"], lambda: read_snapshot(path))
    return None


def read_snapshot(path: Path) -> Snapshot:
    saved = read_checkpoint(path)
    line = Line.in_file(saved.own or {})
    return Snapshot(state_in(saved), line.history._lengths(), len(line.edits))
