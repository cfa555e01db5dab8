"""How a trainer differs from the one that made an earlier state: a load may bring other averages or optimizers."""

from collections.abc import Mapping
from typing import Any

from nbtrain._build.parts import Parts
from nbtrain._step import switching
from nbtrain._step.groups import Group


def averaging(parts: Parts) -> list[str]:
    """The callbacks and optimizers that have weights of their own for evaluation."""
    optimizers = [type(group.optimizer).__name__ for group in switching.with_modes(parts.groups)]
    return [name for name, part in parts.stateful.items() if part.is_an_average] + optimizers


def later_averages(parts: Parts, state: Mapping[str, Any]) -> list[str]:
    """The callbacks that average weights, and that the run did not have in this state: a later load has added them."""
    return [name for name, part in parts.stateful.items() if part.is_an_average and name not in state["run"]["parts"]]


def other_optimizer(parts: Parts, state: Mapping[str, Any]) -> str:
    """In words, if the state was trained by another kind of optimizer than the trainer has now; else ""."""
    for group, saved in zip(parts.groups, state["run"]["groups"], strict=False):
        if is_other_kind(group, saved):
            return f"it was trained with {saved['optimizer']}, and this trainer has {type(group.optimizer).__name__}"
    return ""


def is_other_kind(group: Group, saved: Mapping[str, Any]) -> bool:
    return bool(saved["optimizer"] != type(group.optimizer).__name__)
