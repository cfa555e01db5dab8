"""The lines that a run has left."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nbtrain._build.structure import Structure
from nbtrain._errors import CheckpointError
from nbtrain._history import History
from nbtrain._store.lines import Line
from nbtrain._store.snapshots import Snapshot
from nbtrain._store.summaries import Summary, summarised
from nbtrain.io._format import read_checkpoint
from nbtrain.io._ledger import BranchRecord, located


@dataclass(frozen=True)
class Entry:
    """A run or a branch, as `compare` takes it."""

    name: str
    summary: Summary
    history: Callable[[], History]  # that of a file is read only if it is drawn
    path: Path | None  # what `load` takes to go on with it


class Branch:
    """A future that the run has left. `trainer.switch(branch)` returns to its end.

    Attributes:
        history: All that it recorded, from the run's first step.
        step: Where it ends.
        left_for: The step that the run went to from here.
    """

    def __init__(self, summary: Summary, history: History, left_for: int, end: Path | None) -> None:
        self.history, self.step, self.left_for = history, summary.step, left_for
        self._entry = Entry(f"branch to step {summary.step}", summary, lambda: history, end)

    def __repr__(self) -> str:
        return f"Branch(step={self.step}, left_for={self.left_for})"


@dataclass
class KeptLine:
    """All that is needed to return to a branch. Its end is a snapshot, a file, or both."""

    line: Line
    end: Snapshot | None
    record: BranchRecord
    home: Path  # the run's folder when the line was left
    pinned: list[Snapshot] = field(default_factory=list)
    structure: Structure | None = None  # at its end

    @property
    def end_file(self) -> Path:
        return located(self.home / self.record.folder / self.record.end)


def read_branches(home: Path, records: list[BranchRecord], present: History) -> dict[Branch, KeptLine]:
    """Those whose last checkpoint is still there."""
    found: dict[Branch, KeptLine] = {}
    for record in records:
        with contextlib.suppress(CheckpointError):
            saved = read_checkpoint(located(home / record.folder / record.end), peek=True)
            if own := saved.own:
                line = Line.in_file(own)
                line.history._share_with(present)
                branch = Branch(summarised(own, line.history), line.history, record.left_for, saved.path)
                found[branch] = KeptLine(line, None, record, home)
    return found
