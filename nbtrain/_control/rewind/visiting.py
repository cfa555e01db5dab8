"""Go to the moment before a step, and come back with nothing changed."""

import contextlib
import dataclasses
from collections.abc import Iterator

from nbtrain._control.activity import Call
from nbtrain._control.rewind.travel import Travel
from nbtrain._control.timing import TaskName
from nbtrain._errors import ConfigError, NbtrainError
from nbtrain._signals import signals
from nbtrain._step.explaining import release_last_failure
from nbtrain._store.lines import Line


@dataclasses.dataclass(frozen=True)
class Visits:
    travel: Travel

    @contextlib.contextmanager
    def staying(self, task: TaskName) -> Iterator[Line]:
        """Whatever the block does to the run is undone. Hooks that it fires see `replaying`."""
        travel, loop, builder = self.travel, self.travel.loop, self.travel.builder
        release_last_failure()
        line, end, last, has_failed = Line.of(loop.journal), travel.snapshots.hold(), loop.last, loop.has_failed
        gradients = {parameter: parameter.grad for parameter in builder.parts.updater.parameters}
        modes = {module: module.training for module in builder.parts.objective.model.modules()}
        events = loop.journal.history.events
        with (
            travel.activity.working(Call("replay", "steps"), builder.parts.hardware.accelerators),
            travel.activity.timing.doing(task),
        ):
            try:
                loop.enter_training_mode()
                yield line
            finally:
                signals.abandonable = False
                travel.put(line, end, last)
                loop.has_failed, loop.journal.history.events = has_failed, events  # a view knows a line by that list
                loop.restart_clock()
                for module, training in modes.items():
                    module.training = training
                for parameter, gradient in gradients.items():
                    parameter.grad = gradient

    @contextlib.contextmanager
    def before(self, step: int) -> Iterator[None]:
        """Within the block, that step is the loop's next transition."""
        travel, loop = self.travel, self.travel.loop
        with self.staying("inspecting") as line:
            if step <= loop.progress.step:
                self._replay(line, step)
            while not loop.is_before_step():
                loop.advance(travel.driver.between_batches)
                travel.follower.after_hooks()
            yield

    def _replay(self, line: Line, step: int) -> None:
        travel = self.travel
        if (start := travel.start_for(line, step - 1, travel.snapshots.kept)) is None:
            first = travel.first_step(line)
            reach = "No earlier state is kept" if first is None else f"The first within reach is {first + 1}"
            raise ConfigError(f"Cannot inspect step {step}. {reach}; save_n_checkpoints keeps more for a loaded run.")
        travel.check_fit(start, f"inspect step {step}")
        if (replay := travel.replay(line, start, step - 1, keeps_best=False)).difference:
            raise NbtrainError(
                f"Cannot inspect step {step}: the replay did not reproduce the loss of step {replay.checked + 1}: "
                f"{replay.difference}. The run is unchanged."
            )
