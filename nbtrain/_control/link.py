"""A view's only way to a run: it reads plain data, and sends commands."""

import contextlib
import copy
import math
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtrain._build.builder import Builder
from nbtrain._control.commands import STOP, Command, Evaluate
from nbtrain._control.controller import Controller
from nbtrain._control.goals import evaluations_in, to_go
from nbtrain._control.view import Readout, Times
from nbtrain._errors import NonFiniteError
from nbtrain._loop.loop import Loop
from nbtrain._seeding import KeptRandomState, derive, seed_all
from nbtrain._signals import signals
from nbtrain._store.files import Files

_STARVED = 0.5  # seconds without a slice show that a cell keeps a background run waiting


class Link:
    """Widgets outlive a trainer until they are closed, so this holds the run only weakly."""

    def __init__(self, trainer: Any, controller: Controller, builder: Builder, loop: Loop, files: Files) -> None:
        self.trainer = weakref.ref(trainer)
        self._controller, self._builder = weakref.ref(controller), weakref.ref(builder)
        self._loop, self._files = weakref.ref(loop), weakref.ref(files)

    def read(self) -> Readout | None:
        """None once the run is gone."""
        controller, builder, loop, files = self._controller(), self._builder(), self._loop(), self._files()
        if controller is None or builder is None or loop is None or files is None:
            return None
        activity, parts, progress = controller.activity, builder.parts, loop.progress
        call, steps, history = activity.open_call, None, loop.journal.history
        if call is not None and call.until != math.inf:
            steps = to_go(parts, progress, call.unit, int(call.until)).get("steps")
        timing, evaluations = activity.timing, 0 if steps is None else evaluations_in(parts, progress, steps)
        epochs = len(history["epoch/loss"]) if "epoch/loss" in history else 0
        is_stopping = call is not None and (signals.count or (call.ending and call.ending.status == "interrupted"))
        return Readout(
            state=_state_of(controller),
            reason=activity.reason,
            task=copy.copy(timing.task),
            clicks=controller.inbox.clicks + [STOP] * bool(is_stopping and activity.thread),
            in_call=call is not None,
            step=progress.step,
            epoch=progress.epoch,
            first_epoch=max(0, progress.epoch + (progress.phase == "closing") - epochs),
            steps_per_epoch=parts.steps_per_epoch,
            last_step=None if steps is None else progress.step + steps,
            times=Times(timing.steps, timing.step_seconds, timing.evaluation_seconds, evaluations),
            target=parts.target.name,
            best=progress.best,
            best_step=progress.best_step,
            saved=files.newest.name if files.newest else "",
            rates={name: rate for group in parts.groups for name, rate in group.named_rates().items()},
            excluded=parts.data.edits.excluded,
            knobs={name: (knob.value, knob.low, knob.high, knob.is_whole) for name, knob in parts.knobs.items()},
            can_evaluate=parts.data.valid is not None,
            can_skip=loop.has_failed and activity.failure is not None,
            non_finite=activity.failure is NonFiniteError,
            has_diverged=activity.failure is NonFiniteError and activity.has_diverged,
            is_deaf=controller.is_replaced,
            history=history,
            branches={kept.record.id: branch.history for branch, kept in list(controller.rewinder.branches.items())},
        )

    def send(self, command: Command) -> bool:
        """From any thread. A running call takes it between steps; otherwise call `serve` on the main thread.

        False if it is dropped, as a second request for an evaluation is.
        """
        if (controller := self._controller()) is None:
            return False
        task = controller.activity.timing.task
        if command == Evaluate() and (command in controller.inbox.clicks or (task and task.name == "evaluating")):
            return False
        controller.inbox.post(command, "view")
        return True

    @property
    def run_folder(self) -> Path | None:
        return None if (files := self._files()) is None else files.path

    @property
    def is_saving(self) -> bool:
        """Whether this process writes checkpoints by itself."""
        parts = builder.parts if (builder := self._builder()) else None
        return parts is not None and parts.settings.save_checkpoints and parts.hardware.ranks.rank == 0

    def claim_folder(self) -> None:
        """Within a call: make the run's folder. If another trainer has it, the run goes on in a new one."""
        if (files := self._files()) is not None:
            files.claim()

    def serve(self) -> None:
        if (controller := self._controller()) is not None:
            controller.serve_clicks()

    @property
    def has_clicks(self) -> bool:
        """Whether some that were sent are still waiting."""
        return (controller := self._controller()) is not None and bool(controller.inbox.clicks)

    @property
    def is_at_boundary(self) -> bool:
        return (controller := self._controller()) is not None and controller.is_at_boundary

    @property
    def callbacks(self) -> tuple[Any, ...]:
        return () if (builder := self._builder()) is None else builder.parts.callbacks

    @contextlib.contextmanager
    def previewing(self) -> Iterator[None]:
        """For the user's drawing code: eval mode, no gradients, always the same seed, and nothing is left changed."""
        builder, loop = self._builder(), self._loop()
        if builder is None or loop is None:
            raise ReferenceError("the trainer is gone")
        parts, controller = builder.parts, self._controller()
        is_idle = controller is not None and controller.activity.thread is None
        with (
            controller.by_hand.unnoticed() if controller and is_idle else contextlib.nullcontext(),
            KeptRandomState(parts.hardware.accelerators),
            parts.evaluator.undisturbed(),
            loop.journal.holding(),
        ):
            seed_all(derive(parts.seed, "preview"), 0, parts.hardware.accelerators)
            yield


def _state_of(controller: Controller) -> str:
    activity = controller.activity
    if controller.is_replaced:
        return "replaced"
    if activity.is_replaying:
        return "rewinding"
    is_between_slices = activity.background_call is not None and activity.thread is None
    return "waiting" if is_between_slices and time.monotonic() - activity.left_at > _STARVED else activity.status
