"""Parameter groups by submodule. Such a group has the submodule's name under `SUBMODULE`; the rest has ""."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from nbtrain._errors import ConfigError, some, suggestion
from nbtrain._nested import uncompiled, unwrap

SUBMODULE = "submodule"
Names = Mapping[Any, list[str]]  # of each parameter; a tied one has several


def names_in(model: nn.Module) -> Names:
    names: dict[Any, list[str]] = {}
    for name, parameter in unwrap(model).named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(uncompiled(name))
    return names


def owner_of(names: Iterable[str], submodules: Collection[str]) -> str:
    """The innermost of these submodules that holds a parameter with these names; "" if none does."""
    holders = (one for name in names for one in submodules if name == one or name.startswith(f"{one}."))
    return max(holders, key=lambda one: one.count("."), default="")


def check_submodules(asked: Collection[str], optimizers: Iterable[Any], names: Names) -> None:
    parts = [part for optimizer in optimizers for part in optimizer.param_groups]
    trained = [names.get(parameter, []) for part in parts for parameter in part["params"]]
    for one in asked:
        if one and not any(owner_of(own, [one]) for own in trained):
            known = {".".join(name.split(".")[:depth]) for own in trained for name in own for depth in range(1, 5)}
            inner = sorted(name for name in known if name.endswith(f".{one}"))
            hint = f" Did you mean {inner[0]!r}?" if len(inner) == 1 else suggestion(one, known)
            children = some(sorted(name for name in known if "." not in name))
            raise ConfigError(
                f"lr names {one!r}, but the optimizer has no parameters of such a submodule.{hint} "
                f"The model has: {children}."
            )
    for own in trained:
        if len(owners := {owner_of([name], asked) for name in own} - {""}) > 1:
            raise ConfigError(
                f"{' and '.join(sorted(owners))} share the parameter {own[0]}, which cannot have two rates. "
                "Name only one of them."
            )


def submodules_of(optimizer: Any) -> list[str]:
    """For each parameter group; an empty list for an optimizer that has not been split."""
    parts = optimizer.param_groups
    return [part.get(SUBMODULE, "") for part in parts] if any(SUBMODULE in part for part in parts) else []


def split(optimizer: Any, asked: Collection[str], names: Names) -> list[int]:
    """Give each submodule parameter groups of its own. Returns the group that each new one is a copy of.

    A submodule inside one of these that has its own already keeps them.
    """
    parts, sources = optimizer.param_groups, []
    for number, part in enumerate(list(parts)):
        present, shares = part.get(SUBMODULE, ""), dict[str, list[int]]()
        for place, parameter in enumerate(part["params"]):
            shares.setdefault(owner_of(names.get(parameter, []), [present, *asked]), []).append(place)
        columns = {key: list(part[key]) for key in ("params", "param_names") if key in part}
        # The first parameter group's rate is the run's "lr", so it goes to the first that is named.
        for count, name in enumerate(
            sorted(shares, key=[present, *asked, ""].index if present else [*asked, ""].index)
        ):
            own = (
                {key: value.clone() if hasattr(value, "clone") else value for key, value in part.items()}
                if count
                else part
            )
            own.update({key: [values[place] for place in shares[name]] for key, values in columns.items()})
            own[SUBMODULE] = name
            if count:
                parts.append(own)
                sources.append(number)
    return sources
