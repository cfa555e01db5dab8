"""Plain attributes that the user assigns between calls or in hooks, such as a dropout's `p`, so that they are state."""

from typing import Any

from nbtrain._build.holders import Seen, Watch, differing, holders_in, is_plain, is_public, look_at
from nbtrain._step.objective import Objective

Values = dict[str, list[Any]]  # by an attribute's full name: its value before the user first assigned it, and now
_Key = tuple[int, str]  # the id of an object, and the name of its attribute


class Options:
    """One that the model writes itself is left alone. It may describe a cache, which cannot be put back with it."""

    def __init__(self, *, is_alone: bool) -> None:
        self._is_alone = is_alone  # ranks may each give an attribute a value of their own, so theirs are not followed
        self._prefixes: dict[int, str] = {}  # of the full names, by a holder's id
        self._seen: dict[int, Seen] = {}
        self._watch: Watch | None = None
        self._first: dict[_Key, tuple[Any, Any]] = {}  # the holder and first value of each that the user has assigned
        self._written_by_model: set[_Key] = set()

    def follow(self, objective: Objective) -> None:
        """To be called when the layers have changed."""
        self._prefixes, seen = {}, {}
        for prefix, holder in holders_in(objective):
            if id(holder) not in seen:
                self._prefixes[id(holder)] = prefix
                seen[id(holder)] = self._seen.get(id(holder)) or look_at(holder)
        self._seen, self._watch = seen, None

    def mark(self) -> None:
        """The user's code is about to run. What has changed until now is the model's doing."""
        for before, now in self._changed_holders():
            tensors = [name for name, tensor in now.tensors.items() if tensor != before.tensors.get(name)]
            self._written_by_model.update((id(now.holder), n) for n in (*differing(before.plain, now.plain), *tensors))

    def take_assignments(self) -> Values:
        """Those that have been made since `mark`."""
        values = {}
        for before, now in self._changed_holders() if self._is_alone else ():
            for name in differing(before.plain, now.plain):
                key = id(now.holder), name
                if key in self._first or (key not in self._written_by_model and before.tensors == now.tensors):
                    _, first = self._first.setdefault(key, (now.holder, before.plain[name]))
                    values[self._name(key)] = [first, now.plain[name]]
        return values

    def unsaved(self) -> list[str]:
        """The names of the public attributes that the model writes itself."""
        keys = self._written_by_model - self._first.keys()
        return sorted(self._name(key) for key in keys if key[0] in self._seen and is_public(key[1]))

    def state(self) -> Values:
        """Those that are not as they were at first."""
        values = {}
        for key, (holder, first) in self._first.items():
            if key[0] in self._seen and is_plain(now := vars(holder).get(key[1])) and now != first:
                values[self._name(key)] = [first, now]
        return values

    def put(self, state: Values) -> None:
        for (_, name), (holder, first) in self._first.items():
            if is_plain(vars(holder).get(name)):  # and has not become a parameter, say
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
        return next((key for key in keys if is_plain(vars(self._seen[key[0]].holder).get(key[1]))), None)

    def _changed_holders(self) -> list[tuple[Seen, Seen]]:
        """Each as it was at the last look and as it is; or none, if nothing has changed."""
        if self._watch is not None and not self._watch.has_changed():
            return []
        before, self._watch = self._seen, Watch([one.holder for one in self._seen.values()])
        self._seen = {holder: look_at(one.holder) for holder, one in before.items()}
        return list(zip(before.values(), self._seen.values(), strict=True))


def is_of_a_loss(full_name: str) -> bool:
    return full_name.startswith("loss ")
