"""A model with all that turns a batch into its losses and metrics."""

import contextlib
from dataclasses import dataclass
from typing import Any

from torch import nn

from nbtrain._compat.conventions import Conventions
from nbtrain._hardware.placing import Placer, widened
from nbtrain._hardware.precision import Precision
from nbtrain._step.metrics import Metrics
from nbtrain.recipes import Recipe


@dataclass(frozen=True, slots=True)
class Objective:
    model: nn.Module
    recipe: Recipe
    conventions: Conventions
    criterion: Any  # one, a list, or None
    metrics: Metrics
    placer: Placer
    precision: Precision

    def criteria(self) -> list[nn.Module]:
        """Those that are modules."""
        listed = self.criterion if isinstance(self.criterion, list) else [self.criterion]
        return [one for one in listed if isinstance(one, nn.Module)]

    def modules(self) -> list[nn.Module]:
        return [self.model, *self.criteria()]

    def place(self, formatted: Any) -> Any:
        return self.conventions.on_device(self.placer(formatted))

    def prepare(self, batch: Any) -> Any:
        """A batch from the data as a step takes it."""
        return self.place(self.recipe.format_batch(batch))

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return (self.placer.context() if self.precision.dtype is None else None) or self.precision.autocast()

    def metric_inputs(self, batch: Any, outputs: Any) -> tuple[Any, Any]:
        return widened(self.recipe.metric_inputs(batch, outputs))
