"""The `metrics` argument: built-in names, functions and objects; and which of them picks the best model."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from nbtrain._errors import ConfigError, unknown
from nbtrain._nested import sketch
from nbtrain._step.scores import MacroF1, accuracy, mean_error, misfit

Record = tuple[dict[str, Any], Any]  # values by name, and the weight that they count for
_LOWER = {"loss", "error", "mse", "mae", "rmse", "mape", "nll", "perplexity", "ppl", "wer", "cer", "fid"}
_HIGHER = {"accuracy", "acc", "f1", "f1score", "auc", "auroc", "precision", "recall", "r2", "r2score", "bleu", "iou"}
_HIGHER |= {"dice", "psnr", "ssim"}


def target_mode(name: str, mode: str) -> Literal["min", "max"]:
    """Which way is better for this score."""
    if mode == "auto":
        words = set(re.split(r"[^a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
        if not words & (_LOWER | _HIGHER):
            raise ConfigError(f"Cannot tell whether {name!r} is better high or low. Set target_mode to 'max' or 'min'.")
        mode = "min" if words & _LOWER else "max"
    return "min" if mode == "min" else "max"


_BUILT_IN = {"accuracy": accuracy, "mae": mean_error("mae", 1), "mse": mean_error("mse", 2)}


def _is_object(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


class Metrics:
    """Built-in metrics and functions are averaged over batches. Objects keep their own totals."""

    def __init__(self, given: Any) -> None:
        self._built_in: dict[str, Callable[..., tuple[Any, Any]]] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        self.objects: dict[str, Any] = {}
        self.names: list[str] = []
        for name, metric in _named(given):
            if name in self.names or name in ("loss", "weight"):
                raise ConfigError(f"The metric name {name!r} is taken. Name your metrics with a dict.")
            self.names.append(name)
            if isinstance(metric, str) and metric.lower() == "f1":
                self.objects[name] = MacroF1()
            elif isinstance(metric, str):
                if metric.lower() not in _BUILT_IN:
                    raise unknown("metric", metric, [*_BUILT_IN, "f1"])
                self._built_in[name] = _BUILT_IN[metric.lower()]
            elif isinstance(metric, type) or not (_is_object(metric) or callable(metric)):
                raise ConfigError(
                    f"The metric {name!r} is {metric!r}; expected a name, a function (outputs, targets) -> value, "
                    "or an instance with update, compute and reset."
                )
            else:
                (self.objects if _is_object(metric) else self._functions)[name] = metric

    def prepare(self, device: torch.device, criterion: Any, *, is_gathered: bool) -> None:
        """`is_gathered`: the evaluation gives each object every rank's data, so torchmetrics must not do so too."""
        for metric in self.objects.values():
            if isinstance(metric, MacroF1):
                metric.criterion = criterion
            elif isinstance(metric, nn.Module):
                metric.to(device)
                for part in metric.modules() if is_gathered else ():
                    vars(part).update(sync_on_compute=False, _to_sync=False)

    def of_one_batch(self, outputs: Any, targets: Any, samples: int, criterion: Any) -> list[Record]:
        records = self.averaged(outputs, targets, samples, criterion)
        if self.objects:
            self.reset()
            self.update(outputs, targets)
            records.append((self.compute(of_one_batch=True), samples))
        return records

    def averaged(self, outputs: Any, targets: Any, samples: int, criterion: Any) -> list[Record]:
        records: list[Record] = []
        for name, metric in self._built_in.items():
            if not (isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)):
                raise misfit(name, outputs, targets)
            value, weight = metric(outputs, targets, criterion)
            records.append(({name: value}, weight))
        for name, function in self._functions.items():
            records.append((_single_values(name, function(outputs, targets)), samples))
        return records

    def reset(self) -> None:
        for metric in self.objects.values():
            metric.reset()

    def update(self, outputs: Any, targets: Any) -> None:
        for metric in self.objects.values():
            metric.update(outputs, targets)

    def compute(self, *, of_one_batch: bool = False) -> dict[str, Any]:
        values = {}
        for name, metric in self.objects.items():
            try:
                result = metric.compute()
            except ValueError:
                if not of_one_batch:
                    raise
                result = math.nan  # an R² needs two samples, and a last batch may have one
            values.update(_single_values(name, result))
        return values


def _named(given: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """A torchmetrics collection is taken apart: it would merge members whose first batch happens to score alike."""
    if hasattr(given, "items"):
        nested = [(f"{prefix}{name}", metric) for name, metric in given.items()]
        return [pair for name, m in nested for pair in (_named(m, f"{name}/") if hasattr(m, "items") else [(name, m)])]
    is_one = isinstance(given, str) or callable(given) or _is_object(given)
    pairs: list[tuple[str, Any]] = []
    for metric in [given] if is_one else list(given or ()):
        if hasattr(metric, "items"):
            pairs += _named(metric)
        else:
            name = getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)
            pairs.append((metric.lower() if isinstance(metric, str) else name.strip("<>"), metric))
    return pairs


def check_names(records: list[Record]) -> None:
    """The records of one batch must not share a name, or their values would be averaged together."""
    names = [name for values, _ in records for name in values]
    if len(set(names)) < len(names):
        doubled = next(name for name in names if names.count(name) > 1)
        raise ConfigError(f"Two losses or metrics are called {doubled!r}. Name your metrics with a dict.")


def _single_values(name: str, result: Any) -> dict[str, Any]:
    values = {f"{name}/{key}": v for key, v in result.items()} if isinstance(result, Mapping) else {name: result}
    for key, value in values.items():
        is_number = isinstance(value, int | float | np.number)
        if not is_number and not (isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1):
            raise ConfigError(f"The metric {key!r} gave {sketch(value)}; expected one number for a batch.")
        values[key] = value.detach().reshape(()) if isinstance(value, torch.Tensor) else float(np.asarray(value).item())
    return values
