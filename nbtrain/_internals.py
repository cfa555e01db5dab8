"""The private names of torch's that nbtrain uses. tests/test_internals.py has a test of each."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd import profiler
from torch.optim import optimizer as torch_optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# A module's own live dicts. Unlike the public iterators they are quick, keep empty slots, and can be written to.
layers_of: Callable[[Any], Any] = operator.attrgetter("_modules")
parameters_of: Callable[[Any], Any] = operator.attrgetter("_parameters")
buffers_of: Callable[[Any], Any] = operator.attrgetter("_buffers")
unsaved_buffers_of: Callable[[Any], set[str]] = operator.attrgetter("_non_persistent_buffers_set")
OF_ANY_MODULE = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

version_of: Callable[[Any], int] = operator.attrgetter("_version")  # a write in place raises it, unless through .data
LAST_RATES = "_last_lr"  # of a schedule
OPEN_ITERATOR = "_iterator"  # of a DataLoader with persistent workers
CACHED_SIZE = "_numel_cache"  # of LBFGS
_MEAN = 1  # torch's number for that reduction

norms_of = getattr(torch, "_foreach_norm", None)
FUSED_KERNELS = {name: getattr(torch, f"_fused_{name}_", None) for name in ("adam", "adamw")}


def hooks_of(module: nn.Module) -> list[Any]:
    return [vars(module).get(name) for name in _HOOKS]


def forward_hooks_of(module: nn.Module) -> list[Any]:
    """The functions that run before and after its forward pass."""
    return [hook for hooks in hooks_of(module)[:2] if hooks for hook in hooks.values()]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def stages_of(scheduler: Any) -> list[Any]:
    """The schedules inside a sequential or chained one."""
    return list(getattr(scheduler, "_schedulers", ()))


def stage_starts_of(scheduler: Any) -> list[int]:
    return list(getattr(scheduler, "_milestones", ()))


def shut_down(iterator: Any) -> None:
    """End the workers of a loader's iterator now, though a stored traceback may still refer to it."""
    with contextlib.suppress(AttributeError):
        iterator._shutdown_workers()


def targets_counted(node: Any) -> torch.Tensor | None:
    """What a graph's node divides by, if it is the mean of a cross-entropy. Raises if the graph has been freed."""
    is_mean = type(node).__name__.startswith("NllLoss") and getattr(node, "_saved_reduction", None) == _MEAN
    return getattr(node, "_saved_total_weight", None) if is_mean else None


def gives_sparse_gradient(node: Any) -> bool:
    return bool(getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False))


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def has_step_hooks(optimizer: Any) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or torch_optimizer._global_optimizer_pre_hooks or torch_optimizer._global_optimizer_post_hooks)


def function_of(node: Any) -> Any:
    """The subclass of `torch.autograd.Function` that a graph's node is of, or None."""
    return getattr(type(node), "_forward_cls", None)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in layers_of(module) or getattr(module, "_compiled_call_impl", None) is not None


@contextlib.contextmanager
def binary_cross_entropy_as(wrapper: Callable[..., torch.Tensor]) -> Iterator[None]:
    """In the block, that loss calls `wrapper` with torch's function and its arguments, however it was imported."""
    functions: Any = torch._C._nn
    own = functions.binary_cross_entropy
    functions.binary_cross_entropy = lambda *args, **options: wrapper(own, *args, **options)
    try:
        yield
    finally:
        functions.binary_cross_entropy = own
