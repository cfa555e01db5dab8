"""Look up an optimizer or schedule by name, and build it with checked options."""

import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbtrain._errors import ConfigError, unknown
from nbtrain.optim._schedules import LinearDecay, NoamLR, StepwiseGradualLR

Maker = Callable[..., Any]


class Registry:
    """Lower-case names, each with a class or function and the defaults that the name implies."""

    def __init__(self, kind: str, base: type, module: Any) -> None:
        self._kind, self._base = kind, base
        self.entries: dict[str, tuple[Maker, dict[str, Any]]] = {
            name.lower(): (value, {})
            for name, value in vars(module).items()
            if isinstance(value, type) and issubclass(value, base) and value is not base and name[0] != "_"
        }

    def find(self, name: str | type) -> tuple[Maker, dict[str, Any]]:
        if isinstance(name, type):
            return name, {}
        if not isinstance(name, str):
            raise ConfigError(f"The {self._kind}'s name must be text; got {name!r}.")
        if ":" in name:
            return self._imported(name), {}
        if name.strip().lower() not in self.entries:
            raise unknown(self._kind, name.lower(), self.entries)
        return self.entries[name.strip().lower()]

    def create(self, name: str, first: Any, options: dict[str, Any]) -> Any:
        maker, defaults = self.find(name)
        accepted = option_names(maker)
        for option in options:
            if accepted is not None and option not in accepted:
                raise unknown(f"option of the {self._kind} {name!r}:", option, accepted)
        try:
            made = maker(first, **{**defaults, **options})
        except (TypeError, ValueError, RuntimeError, KeyError) as error:
            raise ConfigError(f"Cannot build the {self._kind} {name!r} with {options}: {error}") from error
        if not isinstance(made, self._base):
            raise ConfigError(f"{name!r} made a {type(made).__name__}; expected a torch {self._base.__name__}.")
        return made

    def register(self, maker: Any, name: str | None) -> Any:
        if maker is None or isinstance(maker, str):
            return lambda decorated: self.register(decorated, name or maker)
        if not callable(maker) or (isinstance(maker, type) and not issubclass(maker, self._base)):
            raise ConfigError(f"{maker!r} is neither a torch {self._base.__name__} class nor a function.")
        self.entries[(name or maker.__name__).lower()] = (maker, {})
        return maker

    def _imported(self, name: str) -> Maker:
        module, _, attribute = name.partition(":")
        try:
            found = getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise ConfigError(f"Cannot import the {self._kind} {name!r}: {error}") from error
        if not (isinstance(found, type) and issubclass(found, self._base)):
            raise ConfigError(f"{name!r} is not a subclass of torch's {self._base.__name__}.")
        return found


def option_names(maker: Maker) -> list[str] | None:
    """The keywords that `maker` takes after its first argument; None if it takes any."""
    parameters = list(inspect.signature(maker).parameters.values())[1:]
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters) else [p.name for p in parameters]


OPTIMIZERS = Registry("optimizer", Optimizer, torch.optim)
OPTIMIZERS.entries |= {
    "momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "adadelta": (torch.optim.Adadelta, {"rho": 0.95, "eps": 1e-6}),
    "noam": (torch.optim.Adam, {"betas": (0.9, 0.98), "eps": 1e-9}),
}
SCHEDULERS = Registry("scheduler", LRScheduler, torch.optim.lr_scheduler)
SCHEDULERS.entries |= {name.removesuffix("lr"): entry for name, entry in SCHEDULERS.entries.items()}
SCHEDULERS.entries |= {
    "noam": (NoamLR, {}),
    "warmuplr": (NoamLR, {}),
    "noamlr": (NoamLR, {"warmup_steps": 0.1}),  # Coqui's name keeps Coqui's default
    "stepwise_gradual": (StepwiseGradualLR, {}),
    "stepwisegraduallr": (StepwiseGradualLR, {}),
    "linear_decay": (LinearDecay, {}),
    "cosine": SCHEDULERS.entries["cosineannealinglr"],
    "plateau": SCHEDULERS.entries["reducelronplateau"],
}


def create_optimizer(name: str, parameters: Iterable[Any], lr: float, **options: Any) -> Optimizer:
    """Build an optimizer. An option that it does not take is a `ConfigError`.

    `name`, in any case: a class of `torch.optim`, "momentum", "noam" or a registered name. Or "module:Class".

    Examples:
        >>> create_optimizer("adamw", model.parameters(), 1e-3, weight_decay=0.05)
    """
    if isinstance(options.get("betas"), list):  # JSON has no tuples
        options["betas"] = tuple(options["betas"])
    return OPTIMIZERS.create(name, parameters, {"lr": lr, **options})


def create_scheduler(name: str, optimizer: Optimizer, **options: Any) -> LRScheduler:
    """Build a schedule. An option that it does not take is a `ConfigError`.

    `name`, in any case: a class of `torch.optim.lr_scheduler` with or without its "LR", "cosine", "plateau", "noam",
    "linear_decay", "warmuplr", "stepwise_gradual" or a registered name. Or "module:Class".

    Examples:
        >>> create_scheduler("noam", optimizer, warmup_steps=4000)
    """
    return SCHEDULERS.create(name, optimizer, options)


def register_optimizer(maker: Any = None, *, name: str | None = None) -> Any:
    """Decorate an optimizer class, or a function `(parameters, lr, ...)`, to make it available by name.

    The name is the decorated object's unless one is given. Registering a name again replaces it.

    Examples:
        >>> @register_optimizer
        ... class Lion(torch.optim.Optimizer): ...
    """
    return OPTIMIZERS.register(maker, name)


def register_scheduler(maker: Any = None, *, name: str | None = None) -> Any:
    """Decorate a scheduler class, or a function `(optimizer, ...)`, as `register_optimizer` does an optimizer."""
    return SCHEDULERS.register(maker, name)
