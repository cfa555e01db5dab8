"""What a run is made of. `Parts` never change: a change by the user leads to new ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nbtrain._build.data_edits import DataEdits
from nbtrain._build.hooks import Listeners
from nbtrain._build.knobs import Knob
from nbtrain._build.options import Options
from nbtrain._config import TrainerConfig
from nbtrain._hardware.devices import Hardware
from nbtrain._step.evaluation import Evaluator
from nbtrain._step.groups import Group
from nbtrain._step.modes import Modes
from nbtrain._step.objective import Objective
from nbtrain._step.switching import Average
from nbtrain._step.updater import Updater
from nbtrain.data._frames import Columns
from nbtrain.data._sources import Source


class Target(NamedTuple):
    """The score that picks the best model, and which way is better."""

    name: str
    mode: Literal["min", "max"]

    @property
    def sign(self) -> float:
        """What to multiply a score by, so that lower is better."""
        return 1.0 if self.mode == "min" else -1.0


@dataclass(frozen=True, slots=True)
class Sources:
    train: Source | None = None
    valid: Source | None = None
    columns: Columns = field(default_factory=dict)  # of the frames that the run trains on
    extra: Mapping[str, Source] = field(default_factory=dict)  # further evaluation sets
    edits: DataEdits = field(default_factory=DataEdits)
    is_missing: bool = False  # a loaded run was training on data that this trainer lacks; `train` only stands in


@dataclass(frozen=True, slots=True)
class Parts:
    settings: TrainerConfig  # the checked values that these parts were built from
    seed: int
    hardware: Hardware
    objective: Objective
    modes: Modes
    options: Options
    data: Sources
    groups: tuple[Group, ...]
    target: Target
    knobs: Mapping[str, Knob]
    callbacks: tuple[Any, ...]
    listeners: Listeners
    stateful: Mapping[str, Any]  # the recipe, criteria and callbacks that have a state, by the name it is saved under
    averages: tuple[Average, ...]
    updater: Updater
    evaluator: Evaluator

    @property
    def batches_per_step(self) -> int:
        """On all ranks together."""
        return self.settings.grad_accum_steps * self.hardware.ranks.size

    @property
    def steps_per_epoch(self) -> int | None:
        return steps_in_epoch(self.data.train, self.batches_per_step)

    @property
    def evaluates(self) -> bool:
        return self.data.valid is not None and self.settings.run_eval


def steps_in_epoch(train: Source | None, batches_per_step: int) -> int | None:
    return None if train is None or train.length is None else -(-train.length // batches_per_step)
