"""Where a run stands. Position lives here, never in a suspended generator."""

from dataclasses import dataclass, field
from typing import Any, Literal

Unit = Literal["steps", "epochs"]
Goal = tuple[Unit, int]


@dataclass(slots=True)
class Progress:
    """Counters count finished work. The fields are part of the checkpoint format."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # batches of this epoch that are used or skipped
    samples: int = 0  # the same in samples, for a resume at another batch size
    batch_size: int | None = None  # at which `batch` was counted
    shift: int = 0  # by how many samples this epoch's batches are moved up, so that one begins at an edit of the data
    place: int | None = None  # how far into its order the epoch had got at an edit of the data; None after a step
    grouping: list[Any] | None = None  # with `group_by_length`: the `Grouping` that this epoch's order was made for
    passed: int = 0  # batches that have given None since the last step
    phase: Literal["between", "train", "closing"] = "between"
    moves: int = 0  # transitions made; an edit is replayed at the same count
    eval_due: bool = False
    evaluated_at: int = -1
    sums: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    score: float | None = None  # the newest value of the target
    best: float | None = None
    best_step: int = -1
    best_changes: int = 0  # how many changes by hand had been made at that step when it was scored
    best_terms: str = ""  # names the loss and the data that it was scored with; "" if that is not known
    best_settings: dict[str, Any] = field(default_factory=dict)  # those that can change, as they were at that step
    goal: Goal | None = None  # what the last fit was to reach
    goal_open: bool = False

    def done(self, unit: Unit) -> int:
        return self.step if unit == "steps" else self.epoch
