"""Read the attributes of the model's layers, the losses, the recipe and a pretrained model's config."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from nbtrain._compat.huggingface import is_pretrained
from nbtrain._nested import uncompiled, unwrap
from nbtrain._step.objective import Objective


class Seen(NamedTuple):
    holder: Any
    plain: dict[str, Any]
    tensors: dict[str, int]  # the ids of those that no state dict has


class Watch:
    """Tells at little cost whether these objects have gained an attribute, or had a public one or a tensor assigned."""

    def __init__(self, holders: list[Any]) -> None:
        self._dicts: list[Any] = list(map(vars, holders))
        self._owners: list[Any] = []  # the dict that has each of `_names`
        self._names: list[str] = []
        for own in self._dicts:
            names = [name for name, value in list(own.items()) if is_public(name) or torch.is_tensor(value)]
            buffers = own.get("_buffers")  # TorchScript's are in no dict
            unsaved = list(own.get("_non_persistent_buffers_set", ())) if isinstance(buffers, dict) else []
            self._owners += [own] * len(names) + [buffers] * len(unsaved)
            self._names += names + unsaved
        self._signature = self._sign()

    def has_changed(self) -> bool:
        return self._sign() != self._signature

    def _sign(self) -> list[int]:
        return [*map(len, self._dicts), *map(id, map(dict.get, self._owners, self._names))]


def differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name, value in now.items() if (old := before.get(name, value)) is not value and old != value]


def holders_in(objective: Objective) -> Iterator[tuple[str, Any]]:
    """Each with what comes before an attribute's name in its full name."""
    roots = {"": unwrap(objective.model)} | {f"loss {n}:": one for n, one in enumerate(objective.criteria())}
    for start, root in roots.items():
        for name, module in root.named_modules():
            prefix = start + (f"{own}." if (own := uncompiled(name)) else "")
            yield prefix, module
            if is_pretrained(module) and hasattr(config := vars(module).get("config"), "__dict__"):
                yield f"{prefix}config.", config
    yield "recipe:", objective.recipe


def look_at(holder: Any) -> Seen:
    own = dict(vars(holder))
    plain = {name: value for name, value in own.items() if is_public(name) and is_plain(value)}
    own |= {name: getattr(holder, name, None) for name in own.get("_non_persistent_buffers_set", ())}
    return Seen(holder, plain, {name: id(value) for name, value in own.items() if isinstance(value, torch.Tensor)})


def is_public(name: str) -> bool:
    return name[:1] != "_" and name != "training"


def is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_plain, value))
    return type(value) in (bool, int, float, str) or isinstance(value, np.number)
