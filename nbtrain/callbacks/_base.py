"""The base class of callbacks."""

import numbers
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from nbtrain._errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])


def _optional(hook: F) -> F:
    vars(hook)["_does_nothing"] = True  # the dispatcher leaves it out
    return hook


def positive(name: str, value: Any, kind: type = numbers.Integral) -> Any:
    """An argument that is None or above 0."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not value > 0):  # type: ignore[operator]
        raise ConfigError(f"{name} must be a {'whole ' * (kind is numbers.Integral)}number above 0; got {value!r}.")
    return value


class PerTrainer:
    """A callback's state, kept apart for each trainer that the callback is given to."""

    def __init__(self, **initial: Any) -> None:
        self._initial, self._latest = initial, dict(initial)
        self._states: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._is_taken = False

    def of(self, trainer: Any) -> dict[str, Any]:
        """That trainer's state; for None, the one last used."""
        if trainer is not None:
            if trainer not in self._states:
                self._states[trainer] = dict(self._initial) if self._is_taken else self._latest
            self._latest, self._is_taken = self._states[trainer], True
        return self._latest

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_states": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _states=weakref.WeakKeyDictionary())


class Callback:
    """Override the hooks that you need. Any object with such methods will do; this class only lists them.

    From a hook, `trainer.pause()`, `stop()`, `save()` and `set()` take effect at the next step boundary. Give a
    callback `state_dict()` and `load_state_dict(state)` to have it saved and rewound with the run.

    Examples:
        >>> class HalveEachEpoch(Callback):
        ...     def on_epoch_end(self, trainer):
        ...         trainer.set(lr=trainer.last.lr / 2)
    """

    @_optional
    def on_init_start(self, trainer: Any) -> None:
        """While the trainer is built, before any run is loaded."""

    @_optional
    def on_init_end(self, trainer: Any) -> None:
        """When the trainer is built, and any run in `TrainingArgs` is loaded."""

    @_optional
    def on_epoch_start(self, trainer: Any) -> None:
        """Before an epoch."""

    @_optional
    def on_train_epoch_start(self, trainer: Any) -> None:
        """Before an epoch's first step, after `on_epoch_start`."""

    @_optional
    def on_train_step_start(self, trainer: Any) -> None:
        """Before a step. If the step fails, this runs again when it is retried."""

    @_optional
    def on_before_update(self, trainer: Any) -> None:
        """Within a step, when the gradients are final: averaged, checked and clipped. The optimizer steps next."""

    @_optional
    def on_train_step_end(self, trainer: Any) -> None:
        """After a step, which `trainer.last` describes."""

    @_optional
    def on_train_epoch_end(self, trainer: Any) -> None:
        """After an epoch's last step, before its evaluation."""

    @_optional
    def on_eval_start(self, trainer: Any) -> None:
        """Before a scheduled evaluation. If that is interrupted, this runs again when it is retried."""

    @_optional
    def on_eval_end(self, trainer: Any) -> None:
        """After a scheduled evaluation, whose scores end the "eval/..." series of `trainer.history`."""

    @_optional
    def on_epoch_end(self, trainer: Any) -> None:
        """After an epoch and its evaluation; `trainer.epochs_done` counts it."""

    @_optional
    def on_fit_end(self, trainer: Any) -> None:
        """When a `fit` or `start` has finished or been stopped, after its save. Not after a pause or an interrupt."""

    @_optional
    def on_rewind(self, trainer: Any) -> None:
        """After `rewind` or `switch`, with the run at its new step."""

    @_optional
    def on_checkpoint(self, trainer: Any) -> None:
        """After a checkpoint is written; its path is `trainer.history.events[-1].detail["path"]`."""

    @_optional
    def on_keyboard_interrupt(self, trainer: Any) -> None:
        """After an interrupt, at a step boundary, before the save."""
