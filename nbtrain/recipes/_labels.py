"""Targets that torch's classification losses would refuse in their own words, or take and give nonsense for."""

from typing import Any

import torch
from torch import nn

from nbtrain._errors import DatasetError
from nbtrain.recipes._weighing import as_module

_BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss)
_BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss)
_ROUNDING = 1e-3


class LabelCheck:
    """Checks targets before the loss sees them: on a GPU, a label out of range ends the whole process.

    Reading targets on an accelerator means waiting for it, so only the first batch is checked there, together with
    `columns`: all targets, where the data is arrays.
    """

    def __init__(self) -> None:
        self.columns: list[torch.Tensor] = []
        self._is_done = False

    def check(self, criterion: Any, outputs: Any, targets: Any) -> None:
        if self._is_done:
            return
        criterion = as_module(criterion)
        is_torchs = any(getattr(type(criterion), "forward", None) is kind.forward for kind in (*_BY_CLASS, *_BINARY))
        is_known = is_torchs and torch.is_tensor(outputs) and torch.is_tensor(targets)
        if is_known:
            _check_form(criterion, outputs, targets)
            for values in (targets, *self.columns):
                _check_values(criterion, outputs, values)
        # A label out of range raises by itself on the CPU, but a binary loss takes any target.
        self._is_done = not (is_known and isinstance(criterion, _BINARY) and targets.is_cpu and not self.columns)


def _check_form(criterion: Any, outputs: torch.Tensor, targets: torch.Tensor) -> None:
    name, shape = type(criterion).__name__, tuple(targets.shape)
    if isinstance(criterion, _BINARY):
        if not targets.is_floating_point():
            raise DatasetError(f"The targets are {targets.dtype}, but {name} needs floats. Convert them: y.float().")
        if outputs.shape != targets.shape:
            raise DatasetError(
                f"The model's outputs have shape {tuple(outputs.shape)} and the targets {shape}, but {name} needs "
                "one target for each output. Reshape the targets, or use CrossEntropyLoss for one class out of several."
            )
    elif outputs.dim() < 2:
        return
    elif outputs.dim() > 2 and targets.shape == outputs.shape[:-1] != (len(outputs), *outputs.shape[2:]):
        raise DatasetError(
            f"The model's outputs have shape {tuple(outputs.shape)} and the labels {shape}, but {name} needs the "
            "classes on the second axis. Return outputs.movedim(-1, 1)."
        )
    elif outputs.shape[1] == 1:
        raise DatasetError(
            f"The model gives one output for each sample, so {name} has nothing to choose between. Give it one for "
            "each class, or use BCEWithLogitsLoss."
        )
    elif targets.shape == (*outputs.shape[:1], 1, *outputs.shape[2:]):
        raise DatasetError(
            f"The class labels of a batch have shape {shape}, but {name} needs them without the axis of length 1. "
            "Remove it: y.squeeze(1), and .long() if they are floats."
        )
    elif targets.shape != outputs.shape and (targets.is_floating_point() or targets.dtype is torch.bool):
        raise DatasetError(f"The class labels are {targets.dtype}, but {name} needs integers. Convert them: y.long().")


def _check_values(criterion: Any, outputs: torch.Tensor, targets: torch.Tensor) -> None:
    name = type(criterion).__name__
    if isinstance(criterion, _BINARY) and targets.numel():
        low, high = torch.stack(targets.detach().aminmax()).tolist()
        if low < -_ROUNDING or high > 1 + _ROUNDING:
            raise DatasetError(
                f"The targets run from {low:g} to {high:g}, but {name} needs them between 0 and 1. Map your two "
                "classes to 0 and 1."
            )
    elif not targets.is_floating_point() and outputs.dim() > 1:
        low, high = torch.stack(targets.aminmax()).tolist() if targets.numel() else (0, 0)
        if low <= criterion.ignore_index <= high:
            counted = targets[targets != criterion.ignore_index]
            low, high = torch.stack(counted.aminmax()).tolist() if counted.numel() else (0, 0)
        if low < 0 or high >= outputs.shape[1]:
            raise DatasetError(
                f"The class labels run from {low} to {high}, but the model's {outputs.shape[1]} outputs stand for 0 to "
                f"{outputs.shape[1] - 1}. {_remedy(low, high, outputs.shape[1])}"
            )


def _remedy(low: int, high: int, classes: int) -> str:
    if low < 0:
        return f"Number the classes from 0; or, if {low} means no label, give the loss ignore_index={low}."
    if low >= 1 and high == classes:
        return "They seem to be 1-based: subtract 1."
    return "Number the classes from 0, and give the model one output for each."


def negative_loss_notice(criterion: Any) -> str:
    """What to say of a loss below 0, in a step whose targets we could not check."""
    if not isinstance(as_module(criterion), _BINARY):
        return ""
    return "The loss is negative, which binary cross-entropy is only for targets outside 0 to 1. Map them to 0 and 1."
