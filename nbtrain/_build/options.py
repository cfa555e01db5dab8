"""Plain attributes that the user assigns between calls, such as a dropout's `p`, so that a rewind can put them back."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from nbtrain._compat.huggingface import is_pretrained
from nbtrain._nested import unwrap
from nbtrain._step.objective import Objective

Values = dict[str, list[Any]]  # by an attribute's full name: its value before the user first assigned it, and now
_Key = tuple[int, str]  # the id of an object, and the name of its attribute


class _Seen(NamedTuple):
    holder: Any
    plain: dict[str, Any]
    tensors: list[int]  # the ids of those that no state dict has


class _Watch:
    """Tells at little cost whether these objects have gained an attribute, or had a public one or a tensor assigned."""

    def __init__(self, holders: list[Any]) -> None:
        self._dicts: list[Any] = list(map(vars, holders))
        self._owners: list[Any] = []  # the dict that has each of `_names`
        self._names: list[str] = []
        for own in self._dicts:
            names = [name for name, value in list(own.items()) if _is_public(name) or torch.is_tensor(value)]
            buffers = own.get("_buffers")  # TorchScript's are in no dict
            unsaved = list(own.get("_non_persistent_buffers_set", ())) if isinstance(buffers, dict) else []
            self._owners += [own] * len(names) + [buffers] * len(unsaved)
            self._names += names + unsaved
        self._signature = self._sign()

    def has_changed(self) -> bool:
        return self._sign() != self._signature

    def _sign(self) -> list[int]:
        return [*map(len, self._dicts), *map(id, map(dict.get, self._owners, self._names))]


class Options:
    """Of the model's layers, the losses, the recipe and a pretrained model's config.

    An attribute that the model writes itself is left alone. It may describe a cache, which cannot be put back with it.
    """

    def __init__(self) -> None:
        self._prefixes: dict[int, str] = {}  # of the full names, by a holder's id
        self._seen: dict[int, _Seen] = {}
        self._watch: _Watch | None = None
        self._first: dict[_Key, tuple[Any, Any]] = {}  # the holder and first value of each that the user has assigned
        self._written_in_calls: set[_Key] = set()

    def follow(self, objective: Objective) -> None:
        """To be called when the layers have changed."""
        self._prefixes, seen = {}, {}
        for prefix, holder in _holders(objective):
            if id(holder) not in seen:
                self._prefixes[id(holder)] = prefix
                seen[id(holder)] = self._seen.get(id(holder)) or _look_at(holder)
        self._seen, self._watch = seen, None

    def mark(self) -> None:
        """At the end of a call."""
        self._written_in_calls.update(key for key, _, _ in self._differences())

    def take_assignments(self) -> Values:
        """Those that have been made since `mark`."""
        values = {}
        for key, before, now in self._differences():
            if key in self._first or (key not in self._written_in_calls and before.tensors == now.tensors):
                _, first = self._first.setdefault(key, (now.holder, before.plain[key[1]]))
                values[self._name(key)] = [first, now.plain[key[1]]]
        return values

    def state(self) -> Values:
        """Those that are not as they were at first."""
        values = {}
        for key, (holder, first) in self._first.items():
            if key[0] in self._seen and _is_plain(now := vars(holder).get(key[1])) and now != first:
                values[self._name(key)] = [first, now]
        return values

    def put(self, state: Values) -> None:
        for (_, name), (holder, first) in self._first.items():
            if _is_plain(vars(holder).get(name)):  # and has not become a parameter, say
                vars(holder)[name] = first
        self.assign(state)

    def assign(self, values: Values) -> None:
        for full_name, (first, now) in values.items():
            if (key := self._find(full_name)) is not None:
                holder = self._seen[key[0]].holder
                self._first[key], vars(holder)[key[1]] = (holder, first), now

    def resumed(self, saved: Values) -> Values:
        """The state after a load. A value that this model was built with stays, if the saved run never had it."""
        values = self.state()
        for full_name, (first, then) in saved.items():
            if (key := self._find(full_name)) is not None:
                now = vars(self._seen[key[0]].holder)[key[1]]
                built = self._first[key][1] if key in self._first else now
                values[full_name] = [first, then if built in (first, then) else now]
        return values

    def value_of(self, full_name: str) -> Any:
        """None if there is no such attribute now."""
        return None if (key := self._find(full_name)) is None else vars(self._seen[key[0]].holder)[key[1]]

    def _name(self, key: _Key) -> str:
        return self._prefixes[key[0]] + key[1]

    def _find(self, full_name: str) -> _Key | None:
        keys = ((holder, full_name[len(p) :]) for holder, p in self._prefixes.items() if full_name.startswith(p))
        return next((key for key in keys if _is_plain(vars(self._seen[key[0]].holder).get(key[1]))), None)

    def _differences(self) -> list[tuple[_Key, _Seen, _Seen]]:
        """Each attribute that has changed since the last look, with its holder as it was and as it is."""
        if self._watch is not None and not self._watch.has_changed():
            return []
        before, self._watch = self._seen, _Watch([one.holder for one in self._seen.values()])
        self._seen = {holder: _look_at(one.holder) for holder, one in before.items()}
        return [
            ((holder, name), before[holder], now)
            for holder, now in self._seen.items()
            for name, value in now.plain.items()
            if (old := before[holder].plain.get(name, value)) is not value and old != value
        ]


def _holders(objective: Objective) -> Iterator[tuple[str, Any]]:
    roots = {"": unwrap(objective.model)} | {f"loss {n}:": one for n, one in enumerate(objective.criteria())}
    for start, root in roots.items():
        for name, module in root.named_modules():
            prefix = start + (f"{name}." if name else "").replace("_orig_mod.", "")
            yield prefix, module
            if is_pretrained(module) and hasattr(config := vars(module).get("config"), "__dict__"):
                yield f"{prefix}config.", config
    yield "recipe:", objective.recipe


def _look_at(holder: Any) -> _Seen:
    own = dict(vars(holder))
    plain = {name: value for name, value in own.items() if _is_public(name) and _is_plain(value)}
    unsaved = [*own.values(), *(getattr(holder, name, None) for name in own.get("_non_persistent_buffers_set", ()))]
    return _Seen(holder, plain, [id(value) for value in unsaved if isinstance(value, torch.Tensor)])


def _is_public(name: str) -> bool:
    return name[:1] != "_" and name != "training"


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str) or isinstance(value, np.number)
