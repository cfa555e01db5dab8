"""One dispatcher for the hooks of the recipe, the model, the criteria, the optimizers and the callbacks."""

from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from nbtrain._errors import ConfigError, unknown
from nbtrain._nested import unwrap
from nbtrain._signals import signals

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
)


def checked_callbacks(given: Any) -> list[Any]:
    """The `callbacks` argument as a list of objects whose hook names are all spelt right."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping | str) else [given]
    return [_checked(callback) for callback in listed if callback is not None]


def _checked(callback: Any) -> Any:
    if isinstance(callback, type):
        raise ConfigError(f"callbacks has the class {callback.__name__}; pass an instance: {callback.__name__}(...).")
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


def for_trainer(part: Any, trainer: Callable[[], Any]) -> Any:
    """A part with a state. One that serves several trainers takes `trainer` in `state_dict` and `load_state_dict`."""
    if not (_takes_trainer(type(part), "state_dict") and _takes_trainer(type(part), "load_state_dict")):
        return part
    return SimpleNamespace(
        state_dict=lambda: part.state_dict(trainer=trainer()),
        load_state_dict=lambda state: part.load_state_dict(state, trainer=trainer()),
    )


def _takes_trainer(kind: type, method: str) -> bool:
    code = getattr(getattr(kind, method, None), "__code__", None)
    return code is not None and "trainer" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


class Hooks:
    """The listeners of each hook, looked up once."""

    def __init__(self, owners: Iterable[Any], recipe: Any = None) -> None:
        model = recipe and unwrap(recipe.model)
        distinct = {id(owner): owner for owner in owners if owner is not None}.values()
        self.listeners: dict[str, list[Callable[[Any], object]]] = {
            hook: [
                recipe._model_hook(method) if owner is model else method
                for owner in distinct
                if callable(method := getattr(owner, hook, None)) and not hasattr(method, "_does_nothing")
            ]
            for hook in HOOKS
        }

    def fire(self, hook: str, trainer: Any) -> None:
        """Call every listener, though one raise: the others must not miss a step that has happened."""
        failure: BaseException | None = None
        for listener in self.listeners[hook]:
            try:
                try:
                    signals.abandonable = True
                    listener(trainer)
                finally:
                    signals.abandonable = False
            except BaseException as error:
                failure = failure or error
        if failure is not None:
            try:
                raise failure
            finally:
                failure = None  # a cycle through this frame would keep the traceback's tensors alive
