"""Turn state into values that `torch.load(weights_only=True)` accepts, and back."""

import numbers
import os
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

_TAG = "__nbtrain__"
_ATOMS = {type(None), bool, int, float, str, complex, torch.dtype, torch.device, torch.Size}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}


class Unsavable(Exception):
    """A value has no form that loads without running code."""


def plain(value: Any, where: str, *, reversible: bool = False) -> Any:
    """`value` made of tensors and built-in types; `where` names it in errors.

    With `reversible`, NumPy values and some other types are tagged so that `revive` gives them back exactly.
    Without, they become their nearest plain type, which is what other readers need.
    """
    if _is_built_in(value):  # as thousands of edits and events are
        return value

    def inner(item: Any, key: Any = "") -> Any:
        return plain(item, f"{where}[{key!r}]", reversible=reversible)

    def tagged(kind: str, content: Any, *more: Any) -> Any:
        return {_TAG: kind, "content": [content, *more]} if reversible else content

    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    if isinstance(value, np.generic | np.ndarray):
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            content = torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
        else:
            content = inner(value.tolist())
        return tagged("array" if isinstance(value, np.ndarray) else "scalar", content, value.dtype.str)
    if isinstance(value, Mapping):
        items = {plain(key, f"a key of {where}"): inner(item, key) for key, item in value.items()}
        if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
            return tagged("defaultdict", items, getattr(value.default_factory, "__name__", ""))
        if type(value) is OrderedDict:
            ordered = OrderedDict(items)
            vars(ordered).update(inner(vars(value)))  # a state dict's `_metadata`
            return ordered
        return Counter(items) if isinstance(value, Counter) else items
    if isinstance(value, list | tuple | deque | set | frozenset):
        listed = [inner(item, index) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return tagged("deque", listed, value.maxlen)
        if isinstance(value, set | frozenset):
            return tagged("set" if isinstance(value, set) else "frozenset", listed)
        return tuple(listed) if isinstance(value, tuple) else listed
    if isinstance(value, range):
        return tagged("range", value.start, value.stop, value.step) if reversible else list(value)
    if isinstance(value, os.PathLike):
        return tagged("path", os.fspath(value))
    if isinstance(value, bytes):
        return value or tagged("bytes", "")
    if isinstance(value, str):
        return str.__str__(value) + ""
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise Unsavable(
        f"{where} is a {type(value).__name__}, which cannot be loaded without running code; "
        "keep only tensors, arrays, numbers, text, lists and dicts there"
    )


def _is_built_in(value: Any) -> bool:
    if (kind := type(value)) is dict:
        return all(map(_is_built_in, value)) and all(map(_is_built_in, value.values()))
    return kind in _ATOMS or (kind in (list, tuple) and all(map(_is_built_in, value)))


def is_savable(value: Any) -> bool:
    try:
        plain(value, "")
    except Unsavable:
        return False
    return True


def _array(content: Any, dtype: str) -> np.ndarray:
    return np.array(content.numpy() if isinstance(content, torch.Tensor) else content, dtype=dtype)


_REVIVERS: dict[str, Callable[..., Any]] = {
    "array": _array,
    "scalar": lambda content, dtype: _array(content, dtype)[()],
    "defaultdict": lambda items, factory: defaultdict(_FACTORIES[factory], items),
    "deque": deque,
    "set": set,
    "frozenset": frozenset,
    "range": range,
    "path": Path,
    "bytes": str.encode,
}


def revive(value: Any) -> Any:
    """Undo `plain(..., reversible=True)`."""
    if type(value) in (list, tuple):
        return type(value)(map(revive, value))
    if isinstance(value, dict):
        if _TAG in value:
            return _REVIVERS[value[_TAG]](*revive(value["content"]))
        for key, item in value.items():
            value[key] = revive(item)
    return value
