"""Go to earlier moments of the run, and come back with nothing changed."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from nbtrain._compat.conventions import BEFORE_EPOCH_END
from nbtrain._driving.activity import Call
from nbtrain._driving.engine import Engine
from nbtrain._driving.timing import TaskName
from nbtrain._errors import ConfigError, NbtrainError
from nbtrain._folder.lines import Line
from nbtrain._hardware import devices
from nbtrain._internals import version_of
from nbtrain._scratch import is_plain
from nbtrain._state.capturing import preserved
from nbtrain._state.differences import averaging
from nbtrain._state.snapshots import Snapshot
from nbtrain._step.explaining import release_last_failure
from nbtrain._timeline.replay import Drift, Replay
from nbtrain._timeline.travel import Travel

_AFTER_EVALUATION = (BEFORE_EPOCH_END, "on_epoch_end", "on_epoch_start", "on_train_epoch_start")
_OTHER_LAYERS = "layers were changed by hand later on, and no file holds the old ones"


class NotReproduced(NbtrainError):
    def __init__(self, action: str, replay: Replay) -> None:
        super().__init__(
            f"Cannot {action}: the replay did not reproduce the loss of step {replay.checked + 1}: "
            f"{replay.difference}. The run is unchanged."
        )


class Outcome(NamedTuple):
    drift: Drift
    missed: dict[int, ConfigError]  # the steps that were out of reach, each with the reason


class Tour:
    """Goes forward along a line, from a kept state wherever one lies on the way."""

    def __init__(self, engine: Engine, travel: Travel, line: Line, end: Snapshot) -> None:
        self._engine, self._travel, self.line = engine, travel, line
        self._snapshots = [*engine.snapshots.kept, *([end] if engine.loop.whole_until is None else [])]
        self._first = min(line.history.steps("train/loss")[:1] or [end.step + 1]) - 1
        self._end, self._is_doubtful = end, False  # the replay began from a state whose layers may have been others
        self._replay: Replay | None = None
        self._lacking: set[str] = set()  # averages that the replay's first state has, and the trainer lacks
        self.drift = travel.no_drift()  # of the replay that has drifted most

    def go(self, step: int, action: str, *, start: Snapshot | None = None) -> None:
        """To the moment at which this step was evaluated, or would have been: before its epoch's end.

        It raises `ConfigError` if nothing that is kept leads there, and the tour may then go on to a later step.
        """
        travel, reach = self._travel, self._travel.reach
        if start is not None and self._has_unknown_layers(start):
            start = None
        if start is None and 0 <= step <= self._end.step:
            start = self._start_for(step)
        if start is not None:
            self._replay = None
            reach.check_fit(start, action, with_any_optimizer=True)
            self._replay, self._is_doubtful = travel.begin(self.line, start), self._has_unknown_layers(start)
            self._lacking = set(start.state["run"].get("averages", ())) - set(averaging(self._engine.parts))
        if self._replay is None:
            raise reach.out_of_reach(action, step, self.line)
        is_averaged = start is not None and start.step == step and "training_weights" in start.state["run"]
        if self._lacking and not is_averaged:  # a checkpoint holds the averages in place of the weights
            raise ConfigError(f"Cannot {action}: it was scored with {min(self._lacking)}, which this trainer lacks.")
        stateful = self._engine.parts.stateful
        if later := [name for name in self._replay.later_averages if not stateful[name].can_be_emptied]:
            raise ConfigError(f"Cannot {action} with {later[0]}, since the run did not have that callback then.")
        if not self._replay.difference:
            travel.go_on(self._replay, step, keeps_best=False, settles=False)
        if self._replay.difference and not self._replay.is_true and not self._is_doubtful:
            raise NotReproduced(action, self._replay)
        if difference := self._replay.difference:
            cause = difference if self._replay.is_true else _OTHER_LAYERS
            raise ConfigError(f"Cannot {action}: step {self._replay.checked + 1} cannot be made again, since {cause}.")
        self.drift = max(self.drift, self._replay.drift, key=lambda drift: drift.largest)

    def go_to(self, target: int | Literal["best"], action: str) -> int:
        """For a target as `rewind` takes it. Returns its step."""
        reach = self._travel.reach
        step = reach.step_of(target)
        self.go(step, f"{action} step {step}", start=reach.best_in_file(self.line, step) if target == "best" else None)
        return step

    def forget_place(self) -> None:
        """The model has been written to, so the next replay must not go on from here."""
        self._travel.put(self.line, self._end)  # a stored state takes its frozen weights from the model
        self._replay = None

    def _start_for(self, step: int) -> Snapshot | None:
        """None if there is none, or it is quickest to go on from here."""
        line = self.line if step == self._first else self.line.before_changes_at(step)
        passed = -1 if self._replay is None else self._engine.loop.progress.step
        start = self._travel.reach.start_for(line, step, self._snapshots, passed=passed)
        if start is None or start.step < step:
            return start
        has_unknown_layers = self._has_unknown_layers(start)
        if not has_unknown_layers and (step == self._first or not self._may_have_moved_on(start)):
            return start
        # A replay arrives at the right moment, and its losses show whether the layers are those of the time.
        earlier = self._travel.reach.start_for(line, step - 1, self._snapshots, passed=passed)
        if earlier is None and passed < 0 and has_unknown_layers:
            raise ConfigError(f"Step {step} is out of reach, since {_OTHER_LAYERS}.")
        return start if earlier is None and passed < 0 else earlier

    def _has_unknown_layers(self, state: Snapshot) -> bool:
        """A file does not say which layers it had."""
        later = (edit.values["others"] for edit in self.line.edits[state.edits :] if edit.kind == "change")
        return state.structure is None and any("layers" in others for others in later)

    def _may_have_moved_on(self, state: Snapshot) -> bool:
        """Whether a hook or a knob may have changed the model between the step's evaluation and this state."""
        parts, progress = self._engine.parts, state.state["run"]["progress"]
        is_within_epoch = progress["phase"] == "closing" or progress["batch"]
        edits = (edit for edit in self.line.edits[: state.edits] if edit.step == state.step)
        has_turned = any(name in parts.knobs for edit in edits for name in edit.values)
        if is_within_epoch:
            return has_turned and progress["evaluated_at"] == state.step
        return has_turned or any(parts.listeners[hook] for hook in _AFTER_EVALUATION)


@dataclasses.dataclass(frozen=True)
class Visits:
    engine: Engine
    travel: Travel

    @contextlib.contextmanager
    def away(self) -> Iterator[Tour]:
        """Whatever the block does to the run is undone. Hooks that it fires see `replaying`."""
        engine, loop, builder = self.engine, self.engine.loop, self.engine.builder
        release_last_failure()
        line, end, last = Line.of(loop.journal), engine.snapshots.hold(), loop.last
        history, device, was_away = loop.journal.history, builder.parts.hardware.device, engine.activity.is_away
        events, line_id = history.events, history.line

        def put_back() -> None:
            if builder.has_changed_model and end.structure is not None and end.structure.can_be_put:
                model = builder.parts.objective.model
                if devices.following_model(builder.parts.hardware, model).device != device:
                    model.to(device)
                builder.put_structure(end.structure)
            self.travel.put(line, end, last)
            history.events, history.line = events, line_id

        engine.activity.is_away = True
        try:
            with preserved(builder, loop, put_back):
                loop.enter_training_mode()
                yield Tour(engine, self.travel, line, end)
        finally:
            engine.activity.is_away = was_away

    @contextlib.contextmanager
    def staying(self, task: TaskName) -> Iterator[Tour]:
        """As `away`, for a block that is work of ours from its start to its end."""
        engine = self.engine
        with (
            engine.activity.working(Call("replay", "steps"), engine.parts.hardware.accelerators),
            engine.timing.doing(task),
            self.away() as tour,
        ):
            yield tour

    @contextlib.contextmanager
    def lending(self, name: str) -> Iterator[None]:
        """While away, the user's code has the model, through the call of this name. It may look, but change nothing."""
        engine, draft = self.engine, self.engine.builder.draft
        for parameter in engine.parts.updater.parameters:
            parameter.grad = None  # or a backward pass would add to the gradients of the present
        engine.activity.lent_by = name
        try:
            yield
        finally:
            engine.activity.lent_by = ""
            draft.undo(assigned := draft.changes())
        if assigned:
            raise ConfigError(f"trainer.config.{min(assigned)} cannot be assigned inside {name}(). It is as before.")

    def along(self, name: str, steps: Sequence[int], look: Callable[[int], None]) -> Outcome:
        """Call `look` at each of these rising steps that is in reach, on the model as an evaluation sees it."""
        engine, missed = self.engine, dict[int, ConfigError]()
        with (
            self.travel.showing(steps[-1]),
            engine.timing.doing("tracing", steps[-1] - steps[0] + 1, steps[0]),
            self.away() as tour,
        ):
            for step in steps:
                try:
                    tour.go(step, f"go to step {step}")
                except ConfigError as error:
                    missed[step] = error.with_traceback(None)
                    continue
                with self.lending(name), engine.parts.evaluator.undisturbed():
                    before = _marks_of(engine.parts.objective.model)
                    look(step)
                    is_written = _marks_of(engine.parts.objective.model) != before
                if is_written:
                    tour.forget_place()
                engine.driver.between_batches()
        return Outcome(tour.drift, missed)

    @contextlib.contextmanager
    def before(self, step: int) -> Iterator[Drift]:
        """Within the block, that step is the loop's next transition. It yields how far the replay has drifted."""
        travel, loop, drift = self.travel, self.engine.loop, self.travel.no_drift()
        with self.staying("inspecting") as tour:
            if step <= loop.progress.step or loop.whole_until is not None:
                drift = self._replay(tour.line, step)
            while not loop.is_before_step():
                loop.advance(self.engine.driver.between_batches)
                travel.follower.after_hooks()
            yield drift

    def _replay(self, line: Line, step: int) -> Drift:
        reach, action = self.travel.reach, f"inspect step {step}"
        if (start := reach.start_for(line, step - 1, self.engine.snapshots.kept, to_inspect=True)) is None:
            first = reach.first_step(line)
            within = "No earlier state is kept" if first is None else f"The first within reach is {first + 1}"
            raise ConfigError(f"Cannot {action}. {within}; keep_past_mb is the room for a loaded run's past.")
        reach.check_fit(start, action)
        if (replay := self.travel.replay(line, start, step - 1, keeps_best=False)).difference:
            raise NotReproduced(action, replay)
        return replay.drift


@torch.no_grad()
def _marks_of(model: torch.nn.Module) -> list[object]:
    """They differ after the weights were written to. A write through `.data` shows only in the values."""
    parameters = list(model.parameters())
    sums = [repr(p.sum(dtype=torch.float32).item()) for p in parameters if is_plain(p) and p.is_floating_point()]
    return [sums, [(p.dtype, p.requires_grad, p.is_inference() or version_of(p)) for p in parameters]]
