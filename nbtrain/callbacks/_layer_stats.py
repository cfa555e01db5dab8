"""Statistics of each layer's activations and gradients over time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nbtrain._history import History
from nbtrain._nested import tensors_in, unwrap
from nbtrain.callbacks._base import positive
from nbtrain.callbacks._preview import Preview

_DEAD_SHARE = 0.9
_EXPLODING = 1e3
_SHOWN, _COLOURS = 12, 8
_STUCK: dict[type, Callable[[torch.Tensor], torch.Tensor]] = {  # outputs at which almost no gradient passes
    nn.ReLU: lambda out: out == 0,
    nn.ReLU6: lambda out: (out == 0) | (out == 6),
    nn.Tanh: lambda out: out.abs() > 0.99,
    nn.Sigmoid: lambda out: (out - 0.5).abs() > 0.495,
}


class LayerStats(Preview):
    """Record each layer's activations and gradient every `every_steps` steps, and show them in a tab of the panel.

    The history gains "layer/<name>/mean", "/std", "/grad_norm" and "/dead", the share of a ReLU's, tanh's or
    sigmoid's units that were stuck for the whole batch. `flags(trainer)` names the layers in trouble.
    """

    def __init__(self, every_steps: int = 10) -> None:
        super().__init__(self._plot, name="Layers", tab=True)
        self._steps = positive("every_steps", every_steps) or 1
        self._handles: list[Any] = []
        self._seen: dict[str, torch.Tensor] = {}

    def flags(self, trainer: Any) -> dict[str, str]:
        """The layers that are now "dead" (90% of units stuck) or "exploding" (a spread or gradient above 1,000)."""
        flags = {}
        for layer, kinds in _layers(trainer.history).items():
            now = {kind: trainer.history[f"layer/{layer}/{kind}"][-1] for kind in kinds}
            if not all(now.get(kind, 0) <= _EXPLODING for kind in ("std", "grad_norm")):
                flags[layer] = "exploding"
            elif now.get("dead", 0) >= _DEAD_SHARE:
                flags[layer] = "dead"
        return flags

    def on_train_step_start(self, trainer: Any) -> None:
        self._detach()  # a step that failed has left them on
        if trainer.total_steps_done % self._steps == 0:
            axis = -1  # where the units lie: last after a linear layer, and second after a convolution
            for name, module in _leaves(trainer.model):
                axis = -1 if isinstance(module, nn.Linear) else 1 if hasattr(module, "out_channels") else axis
                measure = functools.partial(_measure, self._seen, name, axis)
                self._handles.append(module.register_forward_hook(measure))

    def on_train_step_end(self, trainer: Any) -> None:
        if not self._handles:
            return
        values = dict(self._seen)
        self._detach()
        for name, module in _leaves(trainer.model):
            if gradients := [p.grad.to_dense() for p in module.parameters() if p.grad is not None]:
                values[f"{name}/grad_norm"] = torch.nn.utils.get_total_norm(gradients)
        together = [value.float().to(trainer.device) for value in values.values()]  # to wait for the device only once
        for key, number in zip(values, torch.stack(together).tolist() if together else [], strict=True):
            trainer.log(f"layer/{key}", number)

    def on_keyboard_interrupt(self, trainer: Any) -> None:
        self._detach()

    def _detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._seen.clear()

    def _plot(self, trainer: Any, whole: Any) -> None:
        figure = whole.figure
        whole.remove()
        history, flags = trainer.history, self.flags(trainer)
        layers = _layers(history)
        regular = [layer for layer in layers if layer not in flags]
        chosen = [*flags, *regular[:: math.ceil(len(regular) / _SHOWN) or 1]][:_SHOWN]
        titles = {"std": "activation spread", "grad_norm": "gradient norm", "dead": "share of dead units"}
        if layers and not any("dead" in kinds for kinds in layers.values()):
            del titles["dead"]
        lines = {}
        for ax, (kind, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
            ax.set(title=title, xlabel="step")
            ax.locator_params("x", integer=True, nbins=4, min_n_ticks=1)
            for number, layer in enumerate(layer for layer in layers if layer in chosen):
                if kind in layers[layer]:
                    key = f"layer/{layer}/{kind}"
                    every = len(history[key]) // 400 + 1
                    label = f"{layer}: {flags[layer].upper()}" if layer in flags else f"layer {layer}"
                    steps, values = history.steps(key)[::-every], history[key][::-every]
                    style = {"color": f"C{number}", "linestyle": "--" if number >= _COLOURS else "-"}
                    style["marker"] = ("x" if number >= _COLOURS else "o") * (len(steps) < 4)
                    (lines[label],) = ax.plot(steps, values, linewidth=2.5 if layer in flags else 1.2, **style)
            if kind == "dead":
                ax.set_ylim(-0.03, 1.03)
            elif any(value > 0 for line in ax.lines for value in line.get_ydata()):
                ax.set_yscale("log")
        if not lines:
            figure.suptitle("No step has been measured yet")
        else:
            columns = min(len(lines), max(1, 130 // (max(map(len, lines)) + 8)))
            figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(len(lines) / columns))
            figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=columns, fontsize=8)


def _leaves(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name or "model", m) for name, m in unwrap(model).named_modules() if next(m.children(), None) is None]


def _measure(seen: dict[str, torch.Tensor], name: str, axis: int, module: nn.Module, inputs: Any, output: Any) -> None:
    out = next(tensors_in(output), None)
    if isinstance(out, torch.Tensor) and out.is_floating_point() and out.numel() and not out.is_sparse:
        out = out.detach().float()
        seen[f"{name}/std"], seen[f"{name}/mean"] = torch.std_mean(out, correction=0)
        if type(module) in _STUCK and out.dim() > 1:
            units = _STUCK[type(module)](out).movedim(axis, 0).flatten(1)
            seen[f"{name}/dead"] = units.all(1).float().mean()


def _layers(history: History) -> dict[str, list[str]]:
    layers: dict[str, list[str]] = {}
    for key in history:
        if key.startswith("layer/"):
            layer, _, kind = key.removeprefix("layer/").rpartition("/")
            layers.setdefault(layer, []).append(kind)
    return layers
