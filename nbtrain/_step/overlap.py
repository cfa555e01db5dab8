"""Exchange gradients during the backward pass, with torch's DistributedDataParallel.

A recipe may call any part of the model, so DDP does not wrap the model. It wraps a module that has the same parameters
and passes a finished loss through. A backward pass whose loss has not gone through it exchanges nothing, as under
`no_sync`.
"""

import enum
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from nbtrain._hardware.contact import explaining_loss


class Fit(enum.IntEnum):
    """Whether DDP can serve a backward pass. The lowest of all ranks counts."""

    OUTDATED = 0  # the parameters have been converted since DDP was set up
    NO = 1
    YES = 2


class _Carrier(nn.Module):
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.carried = nn.ParameterList(parameters)

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss


class _Touch(torch.autograd.Function):
    """Gives these parameters a gradient of 0, since DDP waits for every one."""

    @staticmethod
    def forward(context: Any, loss: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        context.parameters = parameters
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradient, *map(torch.zeros_like, context.parameters)


class _Scale:
    factor: float | None = None  # of this rank's gradients; None while nothing is to be exchanged


def _scaled_sum(scale: _Scale, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """In place of DDP's mean, which would weight a rank with few samples as much as one with many."""
    if scale.factor is None:
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done
    gradients = bucket.buffer() if scale.factor == 1 else bucket.buffer().mul_(scale.factor)
    return dist.all_reduce(gradients, async_op=True).get_future().then(_first)


def _first(future: Any) -> torch.Tensor:
    return future.value()[0]


def signature_of(parameters: Sequence[torch.Tensor]) -> list[Any] | None:
    """What DDP is set up for; None if it cannot take these."""
    are_plain = all(type(p) is nn.Parameter and p.is_floating_point() and p.layout is torch.strided for p in parameters)
    if not are_plain or len({p.device for p in parameters}) != 1:
        return None
    return [(id(p), p.dtype, p.device, p.shape, p.stride()) for p in parameters]


class Overlap:
    """For trainable parameters that have no gradients yet. All ranks must make it at the same step."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.signature, self._scale = signature_of(parameters), _Scale()
        self._ddp = DistributedDataParallel(_Carrier(parameters), init_sync=False, gradient_as_bucket_view=True)
        self._ddp.register_comm_hook(self._scale, _scaled_sum)
        self._leaves = {get_gradient_edge(parameter).node: parameter for parameter in parameters}
        self._unreached: list[torch.Tensor] = []
        # DDP orders its buckets by its first backward pass, and that order decides the rounding of the sums. So the
        # first pass is always this one, or a resumed run would differ.
        loss = torch.zeros((), device=parameters[0].device)
        for parameter in parameters:
            loss = _Touch.apply(loss, parameter)
        self._ddp(loss).backward()
        for parameter in parameters:
            parameter.grad = None

    def fit_for(self, loss: torch.Tensor) -> Fit:
        """Look at the graph. DDP takes no sparse gradients, and none from a backward pass within the backward pass."""
        seen: set[Any] = {loss.grad_fn or get_gradient_edge(loss).node}
        waiting, has_functions = list(seen), False
        while waiting:
            node = waiting.pop()
            if isinstance(node, BackwardCFunction):
                has_functions = True
                if "Checkpoint" in type(node).__name__:
                    return Fit.NO
            elif getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False):
                return Fit.NO
            new = {following for following, _ in node.next_functions if following is not None} - seen
            seen |= new
            waiting += new
        self._unreached = [parameter for leaf, parameter in self._leaves.items() if leaf not in seen]
        if any(get_gradient_edge(parameter).node not in self._leaves for parameter in self._unreached):
            return Fit.OUTDATED
        is_sparse = any(p.grad is not None and p.grad.is_sparse for p in self._leaves.values())
        return Fit.NO if is_sparse or (has_functions and self._unreached) else Fit.YES

    def backward(self, loss: torch.Tensor, factor: float) -> list[torch.Tensor]:
        """After `fit_for`. Each gradient becomes the sum of all ranks', each times its factor.

        Returns the parameters for which this rank had none.
        """
        lacking = [parameter for parameter in self._unreached if parameter.grad is None]
        self._scale.factor = factor
        try:
            with explaining_loss():
                self._ddp(_Touch.apply(loss, *self._unreached) if self._unreached else loss).backward()
        except BaseException:
            self.signature = None  # DDP cannot go on after half a pass
            raise
        return lacking
