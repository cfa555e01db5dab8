"""Everything that one run is made of. The other modules of the engine are functions of it."""

import contextlib
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from nbtrain._config import TrainerConfig, TrainingArgs
from nbtrain._config.values import jsonable
from nbtrain._engine.groups import Group
from nbtrain._engine.hooks import Hooks
from nbtrain._engine.metrics import Metrics
from nbtrain._engine.modules import Modes, Named
from nbtrain._engine.placing import MixedDtypes, Placer, widened
from nbtrain._engine.precision import Precision
from nbtrain._engine.progress import Call, Progress
from nbtrain._engine.ranks import Ranks
from nbtrain._engine.undo import Undo
from nbtrain._engine.view import View
from nbtrain._history import Event, History
from nbtrain._results import Status, StepResult
from nbtrain.data._sources import Source
from nbtrain.recipes import Recipe

if TYPE_CHECKING:
    from nbtrain._engine.background import Background
    from nbtrain._engine.edits import Knob
    from nbtrain._engine.saving import Saver
    from nbtrain._engine.snapshots import Timeline

_STRENGTH = {"finished": 0, "paused": 1, "stopped": 2, "interrupted": 3}


@dataclass
class Given:
    """The constructor's arguments, kept so that parts can be built again when the settings change."""

    train_data: Any
    eval_data: Any
    loss: Any
    optimizer: Any
    scheduler: Any
    recipe: Any
    collate_fn: Callable[[Any], Any] | None


class Run:
    """Nothing here refers strongly to the trainer or back to the run, so dropping a trainer frees its model at once."""

    # Set while the trainer is built.
    device: torch.device
    model: nn.Module
    recipe: Recipe
    modes: Modes
    undo: Undo
    placer: Placer
    precision: Precision
    metrics: Metrics
    saver: "Saver"
    timeline: "Timeline"

    def __init__(self, trainer: Any, config: TrainerConfig, args: TrainingArgs, given: Given, view: View) -> None:
        self.trainer = weakref.ref(trainer)
        self.config, self.args, self.given, self.view = config, args, given, view
        self.in_code: set[str] = set()  # the settings that the user gave, which win over saved ones
        self.applied: dict[str, Any] = {}  # the settings that the parts were built from; also faster to read
        self.built_with: dict[str, Any] = {}  # lr and the like, before any assignment to the config
        self.seed = 0
        self.accelerators: tuple[torch.device, ...] = ()
        self.columns: dict[Any, list[Any]] = {}  # the column labels of the training frames
        self.ranks = Ranks()
        self.criterion: Any = None
        self.train: Source | None = None
        self.valid: Source | None = None
        self.groups: list[Group] = []
        self.modules: Named = []
        self.parameters: list[torch.Tensor] = []  # all that get a gradient
        self.alternates = False
        self.changes_part_way = False
        self.target, self.sign = "loss", 1.0  # sign * score is lower when better
        self.callbacks: list[Any] = []
        self.early_parts: list[Any] = []  # those with a state that on_train_step_start may change
        self.hooks = Hooks(())
        self.knobs: dict[str, Knob] = {}

        self.progress = Progress()
        self.history = History()
        self.inputs: list[tuple[int, int, str, dict[str, Any]]] = []  # edits and skips: step, moves, kind, values
        self.last: StepResult | None = None
        self.carried: dict[str, Any] = {}  # edits to make again when the unfinished end of an epoch is done

        self.call: Call | None = None
        self.background: Background | None = None
        self.thread: int | None = None  # the one that is running the loop
        self.inside = False  # in a transition or a hook, so not at a step boundary
        self.in_hook = False
        self.upcoming = 0  # 1 while a step is under way and not yet counted
        self.replaying = False
        self.status = "ready"
        self.error: BaseException | None = None  # of a background run
        self.failure: type[BaseException] | None = None  # the kind of error that ended the last failed call
        self.ending: tuple[Status, str] | None = None
        self.queued: list[tuple[str, Any]] = []  # edits and saves that wait for the step boundary
        self.commands: deque[tuple[str, Any]] = deque()  # from the panel, on any thread
        self.agreed: deque[tuple[str, Any]] = deque()  # the commands that all ranks know of
        self._told: set[str] = set()

    @property
    def at_boundary(self) -> bool:
        """Whether the caller may change the run right now."""
        return not self.inside and self.thread in (None, threading.get_ident())

    @property
    def batches_per_step(self) -> int:
        """On all ranks together."""
        return self.config.grad_accum_steps * self.ranks.size

    @property
    def steps_per_epoch(self) -> int | None:
        length = self.train.length if self.train else None
        return None if length is None else math.ceil(length / self.batches_per_step)

    def settings(self) -> dict[str, Any]:
        """The config as it is stored. Assignments to `lr` and the like are stored as edits instead."""
        try:
            values = jsonable(self.config.serialize())
        except Exception:  # a subclass's own method has failed
            values = TrainerConfig.serialize(self.config)
        return {**values, **jsonable(self.applied), **jsonable(self.built_with)}  # an assignment may be unchecked still

    def request_end(self, status: Status, reason: str = "") -> None:
        """Have the running call end at the next step boundary. The strongest request wins."""
        if self.ending is None or _STRENGTH[status] > _STRENGTH[self.ending[0]]:
            self.ending = (status, reason)

    def fire(self, hook: str) -> None:
        if self.hooks.listeners[hook] and (trainer := self.trainer()) is not None:
            before, self.inside, self.in_hook = (self.inside, self.in_hook), True, True
            try:
                self.hooks.fire(hook, trainer)
            finally:
                self.inside, self.in_hook = before

    def poll(self) -> None:
        """Let the display draw and take clicks, if it is due to."""
        if self.call is not None and time.monotonic() >= self.view.due:
            self.view.poll(self, self.call)

    def criteria(self) -> list[nn.Module]:
        """Those that are modules."""
        listed = self.criterion if isinstance(self.criterion, list) else [self.criterion]
        return [one for one in listed if isinstance(one, nn.Module)]

    def optimizers(self) -> list[Any]:
        return [group.optimizer for group in self.groups]

    def place(self, formatted: Any) -> Any:
        return self.recipe._on_device(self.placer(formatted))

    def prepare(self, batch: Any) -> Any:
        return self.place(self.recipe.format_batch(batch))

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """The context of a forward pass."""
        is_mixed = self.precision.dtype is None and self.placer.mixes_dtypes
        return MixedDtypes() if is_mixed else self.precision.autocast()

    def metric_inputs(self, batch: Any, outputs: Any) -> tuple[Any, Any]:
        return widened(self.recipe.metric_inputs(batch, outputs))

    def notice_once(self, text: str) -> None:
        self.notice(text, once=True)

    def event(self, kind: str, /, **detail: Any) -> None:
        if not self.replaying:
            self.history.events.append(Event(self.progress.step, kind, detail))

    def notice(self, text: str, *, once: bool = False) -> None:
        if self.ranks.rank == 0 and text not in self._told:
            if once:
                self._told.add(text)
            self.view.notice(text)
