"""Build the optimizer and schedule that the config describes for one group of parameters."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from nbtrain._config import TrainerConfig
from nbtrain._errors import ConfigError
from nbtrain._nested import comes_from
from nbtrain.optim._registry import OPTIMIZERS, SCHEDULERS, create_optimizer, create_scheduler
from nbtrain.optim._schedules import LinearDecay, NoamLR, StepwiseGradualLR

_DIVIDING = tuple(getattr(torch.optim, name) for name in ("Adam", "AdamW", "NAdam", "RAdam", "RMSprop", "Adagrad"))


def pick(value: Any, index: int, count: int, name: str) -> Any:
    """The share of optimizer `index` in a setting that is one value or a list."""
    if name == "lr" and isinstance(value, dict):  # the rate of whatever is in none of these submodules
        return value.get("", min(value.values()))
    if not isinstance(value, list | tuple):
        return value
    if len(value) not in (1, count):
        raise ConfigError(f"{name} has {len(value)} values, but there are {count} optimizers. Give one, or one each.")
    return value[index % len(value)]


def configured_optimizer(
    config: TrainerConfig, model: nn.Module, parameters: Sequence[Any], index: int, count: int, name: str | None = None
) -> Optimizer:
    """Optimizer `index` of `count`, fused where that is safe."""
    name = name or pick(config.optimizer, index, count, "optimizer")
    options = dict(pick(config.optimizer_params, index, count, "optimizer_params"))
    decay = pick(config.weight_decay, index, count, "weight_decay")
    if decay is not None:
        options["weight_decay"] = decay
    if "lr" in options:
        raise ConfigError("optimizer_params has 'lr'; give the rate as the setting lr.")
    kind = OPTIMIZERS.find(name)[0]
    if kind in _DIVIDING and any(p.dtype is torch.float16 and p.requires_grad for p in parameters):
        options.setdefault("eps", 1e-4)  # the usual 1e-8 is 0 in fp16, and the first update would divide by it
    is_adam = kind in (torch.optim.Adam, torch.optim.AdamW)
    if is_adam and not options.keys() & {"fused", "foreach", "differentiable"} and can_fuse(model, parameters):
        options["fused"] = True
    return create_optimizer(name, parameters, pick(config.lr, index, count, "lr"), **options)


def can_fuse(model: nn.Module, parameters: Sequence[Any]) -> bool:
    return not any(getattr(module, "sparse", False) is True for module in model.modules()) and all(
        type(p) is nn.Parameter
        and p.dtype in (torch.float32, torch.float64)
        and p.device.type in ("cpu", "cuda")
        and p.layout is torch.strided
        and p.is_contiguous()
        for p in parameters
    )


def counts_updates(config: TrainerConfig, scheduler: Any) -> bool:
    """Whether a scheduler, or its class, steps after each update rather than after each epoch."""
    kind = scheduler if isinstance(scheduler, type) else type(scheduler)
    if issubclass(kind, lr_scheduler.ReduceLROnPlateau):
        return False
    if config.scheduler_after_epoch is not None:
        return not config.scheduler_after_epoch
    if any(counts_updates(config, inner) for inner in getattr(scheduler, "_schedulers", ())):
        return True
    if any(map(_has_warmup_steps, getattr(scheduler, "lr_lambdas", ()))):
        return True
    name = getattr(scheduler, "__name__", kind.__name__).lower()
    return issubclass(kind, _BY_UPDATE) or any(word in name for word in ("noam", "warmup", "stepwise"))


def warmup_steps(config: TrainerConfig) -> int:
    return 0 if "warmup_steps" in config._unread else config.warmup_steps


def rising_notice(config: TrainerConfig, index: int, count: int) -> str:
    """Other libraries mean a decay by "linear"."""
    name, options = (pick(config[key], index, count, key) for key in ("lr_scheduler", "lr_scheduler_params"))
    if name != "linear" or options:
        return ""
    return (
        'The schedule "linear" is torch\'s LinearLR, which rises to the rate over five epochs and then holds it. '
        'For a rate that falls to 0, use "linear_decay".'
    )


def cadence_notice(config: TrainerConfig, scheduler: Any) -> str:
    """What to say of a scheduler that might count either epochs or updates; "" when there is no doubt."""
    if scheduler is None or config.scheduler_after_epoch is not None or not _could_count_either(config, scheduler):
        return ""
    taken, other, value = ("update", "epoch", True) if counts_updates(config, scheduler) else ("epoch", "update", False)
    return (
        f"{type(scheduler).__name__} is stepped after each {taken}, which is a guess. Pass "
        f"scheduler_after_epoch={value} to step it after each {other}, or {not value} to confirm."
    )


def _could_count_either(config: TrainerConfig, scheduler: Any) -> bool:
    if isinstance(scheduler, (*_BY_UPDATE, lr_scheduler.ReduceLROnPlateau)):
        return False
    if inner := getattr(scheduler, "_schedulers", None):
        return not counts_updates(config, scheduler) or any(_could_count_either(config, one) for one in inner)
    if rules := getattr(scheduler, "lr_lambdas", None):
        return not all(map(_tells_its_unit, rules))
    if type(scheduler) in _BY_EPOCH:
        first = getattr(scheduler, _BY_EPOCH[type(scheduler)], None) or 0
        return (min(first) if isinstance(first, Collection) else first) > max(_MANY_EPOCHS, config.epochs)
    return not any(word in type(scheduler).__name__.lower() for word in ("noam", "stepwise"))


def _tells_its_unit(rule: Any) -> bool:
    """Whether a LambdaLR's function is one of Hugging Face's, or calls its argument an epoch."""
    function = getattr(rule, "func", rule)
    names = getattr(getattr(function, "__code__", None), "co_varnames", ())
    return comes_from(function, "transformers") or _has_warmup_steps(rule) or "epoch" in "".join(names[:1])


def _has_warmup_steps(rule: Any) -> bool:
    """Hugging Face's warm-up schedules are LambdaLRs over partial functions with a `num_warmup_steps`."""
    return "num_warmup_steps" in getattr(rule, "keywords", ())


_BY_UPDATE = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, LinearDecay, NoamLR, StepwiseGradualLR)
# Schedules that torch describes in epochs, each with the attribute that says when it first changes or ends.
_BY_EPOCH: dict[type, str] = {
    lr_scheduler.StepLR: "step_size",
    lr_scheduler.MultiStepLR: "milestones",
    lr_scheduler.ExponentialLR: "",
    lr_scheduler.CosineAnnealingLR: "T_max",
    lr_scheduler.CosineAnnealingWarmRestarts: "T_0",
    lr_scheduler.PolynomialLR: "total_iters",
}
_MANY_EPOCHS = 300


def configured_scheduler(
    config: TrainerConfig,
    optimizer: Optimizer,
    index: int,
    count: int,
    steps_per_epoch: int | None,
    name: Any = None,
) -> Any:
    """The schedule of optimizer `index`, or None. One that needs the run's length takes it from `config.epochs`."""
    name = name or pick(config.lr_scheduler, index, count, "lr_scheduler")
    if name is None:
        return None
    options = dict(pick(config.lr_scheduler_params, index, count, "lr_scheduler_params"))
    kind = SCHEDULERS.find(name)[0]
    key = _LENGTH_OPTIONS.get(kind)
    warmup = warmup_steps(config) * counts_updates(config, kind) if key else 0
    if key and "total_steps" in options:
        options[key] = options.pop("total_steps")
        options[key] = max(1, options[key] - warmup) if warmup else options[key]
    if key and not options.keys() & {key, "steps_per_epoch"}:
        per_epoch = steps_per_epoch if counts_updates(config, kind) else 1
        if per_epoch is None:
            raise ConfigError(
                f"The scheduler {name!r} needs the run's length, but the training data has no length. "
                "Give it as lr_scheduler_params={'total_steps': ...}."
            )
        options[key] = max(1, config.epochs * per_epoch - warmup)
    if kind is lr_scheduler.OneCycleLR:
        options.setdefault("max_lr", [group["lr"] for group in optimizer.param_groups])
    if kind in (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR):
        options.setdefault("cycle_momentum", bool(optimizer.defaults.keys() & {"momentum", "betas"}))
    return create_scheduler(name, optimizer, **options)


_LENGTH_OPTIONS: dict[Any, str] = {
    lr_scheduler.OneCycleLR: "total_steps",
    lr_scheduler.CosineAnnealingLR: "T_max",
    lr_scheduler.PolynomialLR: "total_iters",
    LinearDecay: "total_steps",
}


def schedule_length(scheduler: Any) -> int | None:
    """How many rates a schedule with an end has."""
    key = _LENGTH_OPTIONS.get(type(scheduler))
    return None if key is None else int(getattr(scheduler, key))
