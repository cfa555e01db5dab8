"""Who listens to each hook: the recipe, the model, the criteria, the optimizers and the callbacks, in that order."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from nbtrain._adapters.lightning.modules import is_lightnings
from nbtrain._compat.conventions import BEFORE_EPOCH_END
from nbtrain._errors import ConfigError, unknown
from nbtrain._nested import deep_copy, has_state, is_torchs_loss, unwrap
from nbtrain._step.groups import Group
from nbtrain._step.objective import Objective
from nbtrain._step.switching import Average

HOOKS = (
    "on_init_start",
    "on_init_end",
    "on_epoch_start",
    "on_train_epoch_start",
    "on_train_step_start",
    "on_train_step_end",
    "on_train_epoch_end",
    "on_eval_end",
    "on_epoch_end",
    "on_checkpoint",
    "on_keyboard_interrupt",
    "on_eval_start",
    "on_before_update",
    "on_rewind",
    "on_fit_end",
)
Listener = Callable[[Any], object]
Listeners = Mapping[str, Sequence[Listener]]


def checked_callbacks(given: Any) -> list[Any]:
    """The `callbacks` argument as a list of objects whose hook names are all spelt right."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping | str) else [given]
    return [_checked(callback) for callback in listed if callback is not None]


def _checked(callback: Any) -> Any:
    if isinstance(callback, type):
        raise ConfigError(f"callbacks has the class {callback.__name__}; pass an instance: {callback.__name__}(...).")
    if is_lightnings(callback):
        raise ConfigError(f"{type(callback).__name__} is a callback of Lightning's. Use those in nbtrain.callbacks.")
    is_dict = type(callback) is dict
    names = list(callback) if is_dict else [name for name in dir(callback) if name.startswith("on_")]
    for name in names:
        method = callback[name] if is_dict else getattr(callback, name)
        if name not in HOOKS and (is_dict or callable(method)):
            raise unknown("hook", name, HOOKS)
        if name in HOOKS and not callable(method):
            raise ConfigError(f"The hook {name} is {method!r}; expected a function of the trainer.")
    if not names and not is_dict and not hasattr(callback, "state_dict"):
        raise ConfigError(
            f"The callback {callback!r} has no hook. Give it methods such as on_train_step_end(trainer), "
            "or pass {'on_train_step_end': function}."
        )
    return SimpleNamespace(**callback) if is_dict else callback


def listeners_of(objective: Objective, groups: Sequence[Group], callbacks: Iterable[Any]) -> Listeners:
    model, criterion = unwrap(objective.model), objective.criterion
    criteria = criterion if isinstance(criterion, list) else [criterion]
    adapted = objective.conventions.listeners()
    parts = [objective.recipe, *([model] if adapted is None else []), *criteria, *(group.optimizer for group in groups)]
    listeners: dict[str, list[Listener]] = {hook: [] for hook in (*HOOKS, BEFORE_EPOCH_END)}
    listeners |= {hook: [listener] for hook, listener in (adapted or {}).items()}
    for owner in {id(owner): owner for owner in (*parts, *callbacks) if owner is not None}.values():
        is_callback = not any(owner is part for part in parts)
        for hook in HOOKS:
            method = getattr(owner, hook, None)
            if (
                callable(method)
                and not hasattr(method, "_does_nothing")
                and (is_callback or _takes_one_argument(method))
            ):
                listeners[hook].append(objective.conventions.as_listener(method) if owner is model else method)
    return listeners


def has_users_code(listeners: Listeners, callbacks: Iterable[Any]) -> bool:
    """Whether any runs between the steps, as a hook or as a function that an included callback was given."""
    given = (value for one in callbacks for value in getattr(one, "__dict__", {}).values() if callable(value))
    functions = (*given, *(listener for own in listeners.values() for listener in own))
    return any(not str(getattr(one, "__module__", "")).startswith("nbtrain.") for one in functions)


def _takes_one_argument(method: Callable[..., Any]) -> bool:
    """A model's method may have a hook's name and be meant for another trainer."""
    try:
        inspect.signature(method).bind(None)
    except TypeError:
        return False
    except ValueError:  # it has no signature to read
        pass
    return True


def stateful_by_name(objective: Objective, callbacks: Iterable[Any], trainer: Callable[[], Any]) -> dict[str, Any]:
    """The recipe, criteria and callbacks that have a state. Their names survive a class being redefined."""
    # The class weights of torch's own losses are settings of the code, and not state.
    criteria = [one for one in objective.criteria() if not is_torchs_loss(one)]
    found, counts = {}, Counter[str]()
    for part in filter(
        has_state,
        (objective.recipe, objective.conventions.memory, *(one for one in criteria if one.state_dict()), *callbacks),
    ):
        name = type(part).__name__
        counts[name] += 1
        found[name if counts[name] == 1 else f"{name} {counts[name]}"] = Stateful(part, trainer)
    return found


def averages_of(callbacks: Iterable[Any], trainer: Callable[[], Any]) -> tuple[Average, ...]:
    found = filter(_is_an_average, callbacks)
    return tuple(functools.partial(lambda one: one.applied(trainer=trainer()), callback) for callback in found)


def _is_an_average(callback: Any) -> bool:
    """Whether it has weights of its own for evaluation."""
    return _has_argument(getattr(callback, "applied", None), "trainer")


class Stateful:
    """A part with a state. One that serves several trainers takes `trainer` in `state_dict` and `load_state_dict`."""

    def __init__(self, part: Any, trainer: Callable[[], Any]) -> None:
        self._part, self.is_an_average = part, _is_an_average(part)
        takes_trainer = all(_has_argument(getattr(part, name), "trainer") for name in ("state_dict", "load_state_dict"))
        self._options = (lambda: {"trainer": trainer()}) if takes_trainer else dict
        start = getattr(part, "on_train_step_start", None)
        self.acts_before_steps = start is not None and not hasattr(start, "_does_nothing")

    @property
    def can_be_emptied(self) -> bool:
        """Only of our own callbacks is it known that an empty state starts them afresh."""
        return bool(self._part.load_state_dict.__module__.startswith("nbtrain."))

    def empty(self) -> None:
        if self.can_be_emptied:
            self.load_state_dict({})

    def state_dict(self) -> Any:
        return self._part.state_dict(**self._options())

    def copy_state(self) -> Any:
        return deep_copy(self.state_dict(), to_cpu=False)

    def load_state_dict(self, state: Any) -> None:
        self._part.load_state_dict(state, **self._options())


def _has_argument(method: Any, name: str) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
