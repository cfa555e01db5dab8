"""The schedules that `configure_optimizers` describes, and when each is stepped."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from nbtrain._errors import ConfigError, some
from nbtrain._internals import stages_of
from nbtrain._nested import sketch
from nbtrain.io._plain import is_savable


@dataclass
class Schedule:
    """As Lightning's `LRSchedulerConfig`."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    strict: bool = True
    reduce_on_plateau: bool = False


def schedule_from(given: Any, monitor: str | None, optimizers: list[Any], is_automatic: bool) -> Schedule:
    options = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    known = {name: value for name, value in options.items() if name in Schedule.__dataclass_fields__}
    schedule = Schedule(**{"scheduler": None, "monitor": monitor, **known})
    schedule.reduce_on_plateau |= isinstance(schedule.scheduler, ReduceLROnPlateau)
    if not any(getattr(schedule.scheduler, "optimizer", None) is one for one in optimizers):
        raise ConfigError(
            f"The scheduler of configure_optimizers, {sketch(schedule.scheduler)}, is for none of its optimizers."
        )
    if schedule.interval not in ("epoch", "step"):
        raise ConfigError(f"A scheduler's interval must be 'epoch' or 'step'; got {schedule.interval!r}.")
    if schedule.reduce_on_plateau and schedule.monitor is None and is_automatic:
        raise ConfigError(
            "configure_optimizers gives a plateau scheduler without a 'monitor'. Name a value that you log."
        )
    return schedule


class Several:
    """The schedulers of one optimizer, for what saves and extends them. Each is stepped in its own time."""

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self._schedulers, self.optimizer = list(schedulers), schedulers[0].optimizer

    def step(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"states": [{k: v for k, v in one.state_dict().items() if is_savable(v)} for one in self._schedulers]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for scheduler, own in zip(self._schedulers, state["states"], strict=True):
            scheduler.load_state_dict(own)


def scheduler_for(optimizer: Any, schedules: Sequence[Schedule]) -> Any:
    """One object for all of this optimizer's schedulers, or None."""
    own = [one.scheduler for one in schedules if one.scheduler.optimizer is optimizer]
    return Several(own) if len(own) > 1 else next(iter(own), None)


def schedules_in(scheduler: Any, schedules: Sequence[Schedule]) -> list[Schedule]:
    """Those that a result of `scheduler_for` stands for."""
    schedulers = stages_of(scheduler) if isinstance(scheduler, Several) else [scheduler]
    return [one for one in schedules if any(one.scheduler is each for each in schedulers)]


def due(
    schedules: Sequence[Schedule], interval: str, done: int, logged: Mapping[str, Any]
) -> Iterator[tuple[Any, float | None]]:
    """The schedulers to step after `done` such intervals. One for plateaus comes last, with its score."""
    for one in sorted(schedules, key=lambda one: one.reduce_on_plateau):
        if one.interval != interval or done % one.frequency:
            continue
        if not one.reduce_on_plateau:
            yield one.scheduler, None
        elif one.monitor is not None and one.monitor in logged:
            yield one.scheduler, float(logged[one.monitor])
        elif one.strict:
            names = some(logged) or "nothing"
            raise ConfigError(f"The plateau scheduler monitors {one.monitor!r}, but the module has logged: {names}.")
