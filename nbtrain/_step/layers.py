"""The sizes of each layer's weights, gradient and update, for the result of `step()`."""

import math
from collections.abc import Callable

import torch

from nbtrain._results import Layers
from nbtrain._scratch import SMALL, copy_aside
from nbtrain._step.losses import to_floats
from nbtrain._step.modes import Named

_COPIED = 2**16  # up to this many values, copies are kept and measured only if someone looks
_MOST = 2**26  # above this many, copying the weights would take too long


class LayerWatch:
    """Made before an update, and finished after it."""

    def __init__(self, modules: Named) -> None:
        named = [(name, p) for name, module in modules for p in module._parameters.values() if p is not None]
        self._names = [name or "model" for name, p in named if p.requires_grad]
        self._parameters = [p for _, p in named if p.requires_grad]
        self._size = sum([p.numel() for p in self._parameters])
        self._before = self._copies() if self._size <= _MOST else []

    def finish(self) -> Callable[[], Layers]:
        """Keep what the next step would change."""
        gradients = [p.grad for p in self._parameters]  # the next step makes new tensors, and leaves these alone
        names, before = self._names, self._before
        if self._size <= _COPIED:
            after = self._copies()
            return lambda: _as_table(_norms(names, after, gradients, before))
        norms = _norms(names, [p.detach() for p in self._parameters], gradients, before)
        return lambda: _as_table(norms)  # reading them would wait for the device

    def _copies(self) -> list[torch.Tensor]:
        if self._size * 4 > SMALL:
            return copy_aside([p.detach() for p in self._parameters])
        with torch.no_grad():
            return [p.clone() for p in self._parameters]


def _norms(
    names: list[str], weights: list[torch.Tensor], gradients: list[torch.Tensor | None], before: list[torch.Tensor]
) -> list[tuple[str, str, torch.Tensor]]:
    norms = [(name, "weight_norm", weight.norm()) for name, weight in zip(names, weights, strict=True)]
    for name, gradient in zip(names, gradients, strict=True):
        if gradient is not None:
            norms.append((name, "grad_norm", (gradient.coalesce().values() if gradient.is_sparse else gradient).norm()))
    norms += [
        (name, "update_norm", new.dist(old.to(new.device)))
        for name, new, old in zip(names, weights, before, strict=False)
    ]
    return norms


def _as_table(norms: list[tuple[str, str, torch.Tensor]]) -> Layers:
    layers: Layers = {}
    for (name, column, _), norm in zip(norms, to_floats([norm for _, _, norm in norms]), strict=True):
        layer = layers.setdefault(name, {})
        layer[column] = math.hypot(layer.get(column, 0.0), norm)
    return layers
