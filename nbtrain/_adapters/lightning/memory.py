"""What Lightning's trainer remembers for a module: its logged values and the state of its metrics.

Lightning resumes only at the end of an epoch, when those are reset. We resume anywhere, so they are part of the state.
"""

from typing import Any

import torch
from torch import nn

from nbtrain._adapters.lightning.logs import Totals, is_metric
from nbtrain._marks import PutBack, mark
from nbtrain._nested import map_tensors


class ModuleMemory:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.totals: Totals = {}  # of this training epoch
        self.latest: dict[str, Any] = {}  # the newest value of all that was logged
        self.gradients: dict[str, torch.Tensor] = {}  # those that manual optimization has left for the next step
        self.optimizer_steps = 0
        self.list_metrics()

    def list_metrics(self) -> None:
        self._metrics: dict[str, Any] = {path: one for path, one in self._module.named_modules() if is_metric(one)}

    def mark(self, *others: Any) -> PutBack:
        return mark([self, self._module, *self._metrics.values(), *others], self.gradients.values())

    def state_dict(self) -> dict[str, Any]:
        return {
            "metrics": {
                path: {name: getattr(one, name) for name in (*one._defaults, "_update_count")}
                for path, one in self._metrics.items()
            },
            "own": {name: getattr(self, name) for name in ("totals", "latest", "gradients", "optimizer_steps")},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state["own"])
        for path, metric in self._metrics.items():
            own = map_tensors(lambda tensor, to=metric.device: tensor.to(to), state["metrics"].get(path, {}))  # type: ignore[misc]
            vars(metric).update(own, _computed=None)
