"""What a module remembers outside its state dict.

Lightning resumes at the end of an epoch, so modules keep an epoch's outputs in lists, and its scores in metrics. We
resume anywhere, so all that is part of the run's state.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbtrain import _attributes
from nbtrain._compat.lightning.logs import Totals, is_metric
from nbtrain._nested import map_tensors
from nbtrain.io._plain import is_savable

_ABSENT = object()


class ModuleMemory:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._first: dict[str, Any] = {}  # each attribute that the module's own code has changed, as it was before
        self.totals: Totals = {}  # of this training epoch
        self.latest: dict[str, Any] = {}  # the newest value of all that was logged
        self.gradients: dict[str, torch.Tensor] = {}  # those that manual optimization has left for the next step
        self.optimizer_steps = 0
        self.list_metrics()

    def list_metrics(self) -> None:
        self._metrics: dict[str, Any] = {path: one for path, one in self._module.named_modules() if is_metric(one)}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the module's own code."""
        attributes = vars(self._module)
        before = {name: (value, _outline(value)) for name, value in attributes.items() if self._is_new(name)}
        copies = {name: _copy(value) for name, (value, outline) in before.items() if outline}
        try:
            yield
        finally:
            for name, value in attributes.items():
                old, outline = before.get(name, (_ABSENT, None))
                if self._is_new(name) and (value is not old or _outline(value) != outline) and not callable(value):
                    self._first[name] = copies.get(name, old)

    def _is_new(self, name: str) -> bool:
        return name not in self._first and name not in _NOT_THE_USERS

    def mark(self) -> _attributes.Undo:
        undo = _attributes.mark([self, self._module, *self._metrics.values()])
        states = [getattr(one, name) for one in self._metrics.values() for name in one._defaults]
        tensors = [one for one in (*states, *self.gradients.values()) if torch.is_tensor(one)]
        copies = [tensor.clone() for tensor in tensors]

        def put_back() -> None:
            undo()
            for tensor, values in zip(tensors, copies, strict=True):
                tensor.data = values

        return put_back

    def state_dict(self) -> dict[str, Any]:
        attributes = vars(self._module)
        return {
            "attributes": {n: attributes[n] for n in self._first if n in attributes and is_savable(attributes[n])},
            "metrics": {
                path: {name: getattr(one, name) for name in (*one._defaults, "_update_count")}
                for path, one in self._metrics.items()
            },
            "own": {name: getattr(self, name) for name in ("totals", "latest", "gradients", "optimizer_steps")},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state["own"])
        attributes = vars(self._module)
        for name in state["attributes"]:
            self._first.setdefault(name, _copy(attributes.get(name, _ABSENT)))
        for name, first in self._first.items():
            value, present = state["attributes"].get(name, _copy(first)), attributes.get(name)
            if name not in state["attributes"] and not is_savable(present):
                continue
            if value is _ABSENT:
                attributes.pop(name, None)
            elif type(present) in (list, dict) and type(value) is type(present):
                _attributes.refill(present, value)
            else:
                attributes[name] = value
        for path, metric in self._metrics.items():
            own = map_tensors(lambda tensor, to=metric.device: tensor.to(to), state["metrics"].get(path, {}))  # type: ignore[misc]
            vars(metric).update(own, _computed=None)


# Those of torch's and Lightning's own.
_NOT_THE_USERS = {
    *vars(nn.Module()),
    "_trainer",
    "_device",
    "_dtype",
    "_param_requires_grad_state",
    "_hparams",
    "_hparams_initial",
}


def _outline(value: Any) -> Any:
    """Differs after most changes inside a list or a dict."""
    if isinstance(value, dict):
        return [len(value), *((id(item), len(item) if isinstance(item, list) else 0) for item in value.values())]
    return [len(value), *map(id, value[-1:])] if isinstance(value, list) else None


def _copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, list | dict) else value
