"""The values of `set`: check them, and put them into the optimizers and knobs."""

from collections.abc import Mapping, Sequence
from typing import Any

from nbtrain._build.knobs import Knob, finite_number
from nbtrain._config.fields import LIVE
from nbtrain._errors import ConfigError, unknown
from nbtrain._step.groups import Group


def checked(values: Mapping[str, Any], groups: Sequence[Group], knobs: Mapping[str, Knob]) -> dict[str, Any]:
    """The keywords of `set` as plain numbers; those of optimizers as one number, or a dict by group."""
    result: dict[str, Any] = {}
    for name, value in values.items():
        if name in LIVE:
            result[name] = _for_groups(name, value, {group.name: group for group in groups})
        elif name in knobs:
            knob, number = knobs[name], finite_number(name, value)
            if not knob.low <= number <= knob.high or (knob.is_whole and number != int(number)):
                kind = "a whole number " if knob.is_whole else ""
                raise ConfigError(f"{name} must be {kind}from {knob.low} to {knob.high}; got {value!r}.")
            result[name] = int(number) if knob.is_whole else float(number)
        else:
            raise unknown("live setting", name, [*LIVE, *knobs])
    return result


def _for_groups(name: str, value: Any, groups: Mapping[str, Group]) -> Any:
    if isinstance(value, list | tuple):
        if len(value) != len(groups):
            raise ConfigError(f"{name} has {len(value)} values, but there are {len(groups)} optimizers.")
        value = dict(zip(groups, value, strict=True))
    shares = (
        {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else dict.fromkeys(groups, value)
    )
    if not shares:
        raise ConfigError(f"There is no optimizer to set {name} for.")
    for key, item in shares.items():
        if key not in groups:
            raise unknown("optimizer", key, groups)
        shares[key] = 0.0 if item is None and name != "lr" else float(finite_number(name, item))
        if shares[key] < 0:
            raise ConfigError(f"{name} must be 0 or more; got {item!r}.")
        if name != "grad_clip" and name not in groups[key].optimizer.param_groups[0]:
            raise ConfigError(f"{type(groups[key].optimizer).__name__} has no {name}.")
    return shares if isinstance(value, Mapping) else next(iter(shares.values()))


def by_group(value: Any, groups: Sequence[Group]) -> dict[str, float]:
    """A checked value of `lr` or the like, for each group that it applies to."""
    return value if isinstance(value, dict) else {group.name: value for group in groups}


def apply(values: Mapping[str, Any], groups: Sequence[Group], knobs: Mapping[str, Knob]) -> None:
    _turn({name: value for name, value in values.items() if name in knobs}, knobs)
    shares = {name: by_group(values[name], groups) for name in LIVE if name in values}
    for group in groups:
        if (lr := shares.get("lr", {}).get(group.name)) is not None:
            group.set_lr(lr)
        if (decay := shares.get("weight_decay", {}).get(group.name)) is not None:
            group.set_weight_decay(decay)
        if (limit := shares.get("grad_clip", {}).get(group.name)) is not None:
            group.set_clip(limit)


def _turn(values: Mapping[str, Any], knobs: Mapping[str, Knob]) -> None:
    """All or none: the user's function may refuse a value."""
    before = {name: knobs[name].edited for name in values}
    try:
        for name, value in values.items():
            knobs[name].turn(value)
    except BaseException:
        for name, edited in before.items():
            if knobs[name].edited != edited:
                knobs[name].turn(edited)
        raise
