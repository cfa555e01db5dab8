"""The forms of `configure_optimizers`, and its optimizers as the module sees them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from nbtrain._adapters.lightning.schedules import Schedule, schedule_from
from nbtrain._errors import ConfigError
from nbtrain._nested import sketch


def optimizers_and_schedules(result: Any, *, is_automatic: bool) -> tuple[list[Any], list[Schedule]]:
    entries: list[tuple[Any, Any]] = []  # each scheduler, and the monitor that stands beside it
    listed = list(result) if isinstance(result, list | tuple) else [result]
    if len(listed) == 2 and isinstance(listed[0], list | tuple):
        optimizers = list(listed[0])
        entries = [(one, None) for one in (listed[1] if isinstance(listed[1], list | tuple) else listed[1:])]
    elif all(isinstance(one, Mapping) and "optimizer" in one for one in listed):
        optimizers = [one["optimizer"] for one in listed]
        entries = [(one["lr_scheduler"], one.get("monitor")) for one in listed if one.get("lr_scheduler") is not None]
    else:
        optimizers = listed
    if not optimizers or not all(hasattr(one, "param_groups") for one in optimizers):
        raise ConfigError(
            f"configure_optimizers returned {sketch(result)}; expected an optimizer, a list of them, two lists, or "
            "dicts with 'optimizer'."
        )
    if len(optimizers) > 1 and is_automatic:
        raise ConfigError("configure_optimizers gives several optimizers, which needs automatic_optimization = False.")
    return optimizers, [schedule_from(*entry, optimizers, is_automatic) for entry in entries]


class Counted:
    """An optimizer as `self.optimizers()` gives it: `global_step` counts its steps."""

    def __init__(self, optimizer: Any, before: Callable[[Any], object], after: Callable[[], object]) -> None:
        vars(self).update(optimizer=optimizer, _before=before, _after=after)

    def step(self, closure: Any = None, **options: Any) -> Any:
        if closure is None:
            self._before(self.optimizer)
        result = self.optimizer.step(**options) if closure is None else self.optimizer.step(closure, **options)
        self._after()
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)


def clip_gradients(
    optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
) -> None:
    parameters = [parameter for part in optimizer.param_groups for parameter in part["params"]]
    if gradient_clip_val:
        by_value = gradient_clip_algorithm == "value"
        (torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_)(parameters, gradient_clip_val)
