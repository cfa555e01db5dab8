"""Judge one call of a loss function by the values that it is given."""

import torch
from torch import nn

from nbtrain._debug.findings import Finding, layer_named
from nbtrain._debug.tracing.tracer import Op, Past
from nbtrain._errors import DatasetError
from nbtrain.recipes._labels import LabelCheck
from nbtrain.recipes._weighing import crosses

_CLASSIFYING = {
    "cross_entropy": nn.CrossEntropyLoss,
    "nll_loss": nn.NLLLoss,
    "binary_cross_entropy": nn.BCELoss,
    "binary_cross_entropy_with_logits": nn.BCEWithLogitsLoss,
}
_REGRESSING = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
WITH_TARGETS = (*_CLASSIFYING, *_REGRESSING)
_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": (0, torch.inf), "relu6": (0, 6)}
_FEWEST = 16  # values, from which their range means something


def classes_of(op: Op) -> tuple[int, int] | None:
    outputs, targets = op.inputs[:2]
    by_class = op.name in ("cross_entropy", "nll_loss") and outputs.dim() > 1 and not targets.is_floating_point()
    return (outputs.shape[1], op.kwargs.get("ignore_index", -100)) if by_class else None


def check_targets(op: Op) -> None:
    outputs, targets = op.inputs[:2]
    if op.name in _CLASSIFYING:
        options = {name: op.kwargs[name] for name in ("ignore_index",) if name in op.kwargs}
        LabelCheck().check(_CLASSIFYING[op.name](**options), outputs, targets)
    elif crosses(outputs, targets):
        raise DatasetError(
            f"The model's outputs have shape {tuple(outputs.shape)} and the targets {tuple(targets.shape)}, so "
            f"{op.name} compares every output with every target. Give both the same shape."
        )


def wrong_activation(op: Op, past: Past) -> Finding | None:
    values = op.inputs[0]
    if not values.is_floating_point() or not values.dim() or not values.numel():
        return None
    source = f"{past.made_by} in {layer_named(past.made_in)}" if past.made_in else past.made_by
    if op.name in ("cross_entropy", "binary_cross_entropy_with_logits"):
        text = _as_logits(op.name, values, past, source)
    elif op.name in ("log_softmax", "softmax", "sigmoid", "log_sigmoid") and op.module is None:  # a loss by hand
        text = _as_logits(op.name, values, past, source) if past.made_by in ("softmax", "sigmoid") else ""
    elif op.name in ("nll_loss", "kl_div", "ctc_loss"):
        text = _as_log_probabilities(op.name, values, source)
    elif op.name == "binary_cross_entropy":
        text = _as_probabilities(values, past, source)
    elif op.name in _REGRESSING and len(op.inputs) > 1 and past.made_by in _RANGES:
        text = _out_of_reach(op.inputs[1], past, source)
    else:
        return None
    return Finding("wrong_activation", text, [past.made_in] if past.made_in else []) if text else None


def _as_logits(name: str, values: torch.Tensor, past: Past, source: str) -> str:
    is_bounded = values.numel() >= _FEWEST and bool(((values >= 0) & (values <= 1)).all())
    is_by_hand = is_bounded and ("div" in past.made_by or past.made_by in ("reciprocal", "exp"))
    if is_by_hand and past.made_by != "reciprocal" and "rdiv" not in past.made_by:  # a cosine is also a quotient
        is_by_hand = any(_is_one(values.float().sum(axis)) for axis in range(values.dim()))
    is_logged = past.made_by in ("log_softmax", "log_sigmoid") and name != "cross_entropy"
    if past.made_by not in _RANGES and not is_by_hand and not is_logged:
        return ""
    return (
        f"{name} wants logits, and is given values from {float(values.min()):.2g} to {float(values.max()):.2g} that "
        f"come from {source}. Remove that activation, and apply it only where you read the outputs."
    )


def _as_log_probabilities(name: str, values: torch.Tensor, source: str) -> str:
    axes = [min(1, values.dim() - 1)] if name == "nll_loss" else range(values.dim()) if name == "kl_div" else [-1]
    sums = [values.float().logsumexp(axis).exp() for axis in axes]
    if any(map(_is_one, sums)) or not values.isfinite().any() or values.isnan().any():
        return ""
    if name == "kl_div" and bool((values <= 0).all()):  # over any group of axes
        return ""
    return (
        f"{name} wants log-probabilities, but the exponentials of what {source} gives it sum to "
        f"{float(sums[-1].median()):.3g} over the classes, not 1. End with log_softmax over the classes."
    )


def _as_probabilities(values: torch.Tensor, past: Past, source: str) -> str:
    low, high = float(values.min()), float(values.max())
    if past.made_by == "softmax" and low == 1:
        return f"The loss is given only ones, since {source} is over a single output. Use a sigmoid."
    if not (low < 0 or high > 1):
        return ""
    return (
        f"binary_cross_entropy wants probabilities, and {source} gives it values from {low:.2g} to {high:.2g}. Use "
        "BCEWithLogitsLoss."
    )


def _out_of_reach(targets: torch.Tensor, past: Past, source: str) -> str:
    low, high = _RANGES[past.made_by]
    margin = 0.25 * float(targets.float().std(correction=0))
    share = float(((targets < low - margin) | (targets > high + margin)).float().mean())
    if targets.numel() < 8 or share < 0.15:
        return ""
    return (
        f"The outputs come from {source}, so they lie between {low} and {high}, but {share:.0%} of the targets are "
        "well outside that. Remove that activation, or scale the targets."
    )


def _is_one(sums: torch.Tensor) -> bool:
    return bool(((sums - 1).abs() < 0.05).all())
