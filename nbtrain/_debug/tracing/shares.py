"""Each sample's part in a pass's loss and gradient, read from the pass itself, with its dropout and batch norm."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from nbtrain._debug.batches import dense_tensors
from nbtrain._debug.tracing.tracer import Op, Watcher


class _Term(NamedTuple):
    """A number that a pass has reduced some values of each sample to."""

    edge: Any
    value: float
    own: torch.Tensor  # what it would be for each sample alone
    is_sum: bool
    is_flattened: bool


class SampleLosses(Watcher):
    """A loss is made of sums and means over samples. Autograd tells how much each of them counts."""

    def __init__(self) -> None:
        self.losses: list[float] | None = None
        self.is_certain = False  # that the samples lie where they are taken to
        self._terms: list[_Term] = []

    def after(self, op: Op, outputs: list[torch.Tensor]) -> None:
        result = outputs[0]
        if result.numel() != 1 or not result.requires_grad or not any(self.tracer.past(t).has_data for t in op.inputs):
            return
        if op.name in ("mean", "sum", "nanmean", "nansum") and op.inputs[0].dim():
            values, counted, is_sum = op.inputs[0], None, "sum" in op.name
        elif op.kwargs.get("reduction") in ("mean", "sum", "batchmean"):  # one of torch's loss functions
            values, is_sum = (
                op.function(*op.args, **{**op.kwargs, "reduction": "none"}),
                op.kwargs["reduction"] == "sum",
            )
            target, counted = op.argument(1, "target"), None
            if op.name == "ctc_loss" and not is_sum:  # its mean is over each target's length too
                values = values / torch.as_tensor(op.argument(3, "target_lengths")).to(values).clamp(min=1)
            if "ignore_index" in op.kwargs and not target.is_floating_point():
                counted = self.batch.by_sample(target != op.kwargs["ignore_index"])
        else:
            return
        if (rows := self.batch.by_sample(values.detach())) is None:
            return
        own = rows.cpu().double().sum(1)
        if not is_sum and op.kwargs.get("reduction") != "batchmean":
            own /= rows.shape[1] if counted is None else counted.sum(1).clamp(min=1).cpu()
        with torch.enable_grad():
            edge = get_gradient_edge(result)
        self._terms.append(_Term(edge, float(result), own, is_sum, values.shape.count(self.batch.size) != 1))

    def end(self, losses: list[torch.Tensor]) -> None:
        terms, self._terms, losses = self._terms, [], [loss for loss in losses if loss.requires_grad]
        if not terms or not losses:
            return
        with contextlib.suppress(RuntimeError):  # reentrant checkpointing refuses this
            factors = torch.autograd.grad(losses, [t.edge for t in terms], retain_graph=True, allow_unused=True)
            counting = [(term, float(f)) for term, f in zip(terms, factors, strict=True) if f is not None and f != 0]
            self._add_up(counting, sum(float(loss.detach()) for loss in losses))

    def _add_up(self, counting: list[tuple[_Term, float]], total: float) -> None:
        if not counting or not all(math.isfinite(factor) for _, factor in counting):
            return
        size = self.batch.size
        is_summed = any(term.is_sum and abs(factor) == 1 for term, factor in counting)  # and not a mean over samples
        rest = total - sum(term.value * factor for term, factor in counting)  # such as a penalty on the weights
        own = torch.stack([term.own * factor * (size if term.is_sum else 1) for term, factor in counting]).sum(0)
        self.losses = ((own + (rest if math.isfinite(rest) else 0)) / (size if is_summed else 1)).tolist()
        self.is_certain = not any(term.is_flattened for term, _ in counting)


class Layers(Watcher):
    """The spread of each layer's outputs, and how much gradient each sample sends into the weights.

    That is estimated from the sizes of a layer's input and of the gradient at its output. It is exact for a linear one.
    """

    def __init__(self) -> None:
        self.activations: dict[str, dict[str, float]] = {}
        self._squares: list[torch.Tensor] = []
        self._inputs: dict[str, Any] = {}

    @property
    def gradients(self) -> list[float]:
        return torch.stack(self._squares).sum(0).sqrt().tolist() if self._squares else [0.0] * self.batch.size

    def entering(self, name: str, inputs: Any) -> None:
        first = next(iter(dense_tensors(inputs)), None)
        self._inputs[name] = self._norms(first) if first is not None and first.is_floating_point() else None

    def leaving(self, name: str, module: nn.Module, outputs: Any) -> None:
        output, size = next(iter(dense_tensors(outputs)), None), self._inputs.pop(name, None)
        has_weights = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        if output is None or not output.is_floating_point() or not output.numel():
            return
        if has_weights or next(module.children(), None) is None:
            std, mean = torch.std_mean(output.float(), correction=0)
            self.activations[name] = {"activation_mean": float(mean), "activation_std": float(std)}

        def note(gradient: torch.Tensor | None) -> None:
            if gradient is not None and (norms := self._norms(gradient)) is not None:
                self._squares.append((norms if size is None else norms * size) ** 2)

        if has_weights and output.grad_fn is not None:
            output.register_hook(note)

    def _norms(self, tensor: torch.Tensor) -> torch.Tensor | None:
        rows = self.batch.by_sample(tensor.detach())
        return None if rows is None else rows.float().norm(dim=1).cpu().double()
