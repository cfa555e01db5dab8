"""Where the NaN or infinity that reached the loss, or a gradient, was born.

Each tensor that is not finite inherits the birth of the input that spoilt it. So one that is masked out later, or
an attention mask of minus infinity, is never blamed.
"""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from nbtrain._debug.batches import Batch, dense_tensors, inputs_and_target
from nbtrain._debug.tracing.tracer import Op, Tracer, Watcher

Place = Literal["input", "target", "weight", "forward", "backward", "mask"]


class Birth(NamedTuple):
    place: Place
    module: str | None = None  # None outside the model
    operation: str = ""
    value: str = ""  # "NaN" or "infinity"
    rows: tuple[Any, ...] = ()
    low: float = math.nan  # of the operation's first input that depends on the batch, in those rows
    high: float = math.nan


class Births(Watcher):
    def __init__(self) -> None:
        self.birth: Birth | None = None
        self.largest = 0.0  # of all finite values that have passed through weights
        self._births = WeakIdKeyDictionary()
        self._range, self._inherited = (math.nan, math.nan), list[Birth]()  # of the running operation's inputs
        self._nodes: dict[Any, Birth] = {}  # each node of the graph, as the birth that it would be
        self._spoilt_nodes: dict[Any, Birth] = {}

    def begin(self, tracer: Tracer, batch: Batch) -> None:
        super().begin(tracer, batch)
        inputs, target = inputs_and_target(batch.value)
        parts: dict[Place, Any] = {"target": target, "input": inputs}
        for place, part in parts.items():
            for tensor in filter(_is_spoilt, dense_tensors(part)):
                self._births[tensor] = Birth(place, None, "", _name_of(tensor), self._rows(tensor))

    def before(self, op: Op) -> None:
        # An operation in place overwrites its input, so this is noted first.
        data = [tensor for tensor in op.inputs if tensor.is_floating_point() and self.tracer.past(tensor).has_data]
        self._range = _range_of(data[-1] if "div" in op.name else data[0]) if data else (math.nan, math.nan)
        self._inherited = [birth for tensor in op.inputs if (birth := self._births.get(tensor))]

    def after(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.name == "get":
            self.before(op)
        here = Birth("backward", op.module, op.name, "", (), *self._range)
        unwanted = [birth for birth in self._inherited if birth.place != "mask"]
        for output in outputs:
            self._label(output.grad_fn, unwanted[0] if unwanted else here)
            if not output.is_floating_point() or not output.numel() or "empty" in op.name:
                continue
            if math.isfinite(size := max(map(abs, _range_of(output)))):
                self._births.pop(output, None)
                if any(self.tracer.past(tensor).has_weights for tensor in op.inputs) and "mask" not in op.name:
                    self.largest = max(self.largest, size if size < 1e38 else 0.0)  # some masks use the largest float
            elif not isinstance(output, nn.Parameter):
                self._births[output] = self._birth_of(op, output, here)

    def _birth_of(self, op: Op, output: torch.Tensor, here: Birth) -> Birth:
        value = _name_of(output)
        own = here._replace(place="forward", value=value, rows=self._rows(output))
        causes = sorted((b for b in self._inherited if b.place != "mask"), key=lambda birth: birth.value != value)
        if causes:
            return causes[0]
        unknown = [t for t in op.inputs if t is not output and t not in self._births and _is_spoilt(t)]
        if any(isinstance(tensor, nn.Parameter) or tensor.isnan().any() for tensor in unknown):
            is_weight = any(tensor.grad_fn is None and not self.tracer.past(tensor).made_by for tensor in unknown)
            return own._replace(place="weight", rows=()) if is_weight else own
        is_given = any(isinstance(arg, float) and math.isinf(arg) for arg in (*op.args, *op.kwargs.values()))
        is_masking = is_given or unknown or self._inherited or not op.inputs
        return own._replace(place="mask") if value == "infinity" and is_masking and op.module is not None else own

    def leaving(self, name: str, module: nn.Module, outputs: Any) -> None:
        for output in dense_tensors(outputs):  # of an autograd.Function, which no torch function has returned
            self._label(output.grad_fn, Birth("backward", name, type(output.grad_fn).__name__))

    def _label(self, node: Any, birth: Birth) -> None:
        waiting = [node]
        while waiting:
            if (node := waiting.pop()) is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes[node] = birth
                waiting += [following for following, _ in node.next_functions]

    def end(self, losses: list[torch.Tensor]) -> None:
        for loss in losses:
            self._label(loss.grad_fn, Birth("backward"))
            if self.birth is None and _is_spoilt(loss):
                birth = self._births.get(loss) or Birth("forward", value=_name_of(loss))
                self.birth = birth._replace(place="forward") if birth.place == "mask" else birth
        if self.birth is None:
            for node, birth in self._nodes.items():
                self._watch(node, birth)
        self._nodes = {}

    def _watch(self, node: Any, here: Birth) -> None:
        # The hook must not hold its own node, or the graph would never be freed.
        name, following = id(node), [(id(one), hasattr(one, "variable")) for one, _ in node.next_functions]

        def hook(results: Any, given: Any) -> None:
            for (other, is_parameter), gradient in zip(following, results, strict=False):
                if any(map(_is_spoilt, dense_tensors(gradient))):
                    own = here._replace(value=_name_of(gradient), rows=() if is_parameter else self._rows(gradient))
                    birth = self._spoilt_nodes.get(name) or (own if here.place == "backward" else here)
                    self._spoilt_nodes.setdefault(other, birth)
                    if is_parameter and self.birth is None:
                        self.birth = birth

        node.register_hook(hook)

    def _rows(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if (rows := self.batch.by_sample(~tensor.isfinite())) is None:
            return ()
        return tuple(row for row, is_spoilt in zip(self.batch.rows, rows.any(1).tolist(), strict=True) if is_spoilt)


def _range_of(tensor: torch.Tensor) -> tuple[float, float]:
    if not tensor.numel():
        return math.nan, math.nan
    low, high = tensor.detach().aminmax()
    return float(low), float(high)


def _is_spoilt(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 0 and not all(map(math.isfinite, _range_of(tensor)))


def _name_of(tensor: torch.Tensor) -> str:
    return "NaN" if tensor.isnan().any() else "infinity"
