"""The plain attributes of the model, the losses and the recipe, as a part of the run's state.

A look compares the attributes with the last look, and so learns who changes each: the
user, between calls and in hooks, or the passes. A snapshot or a file gets whatever differs from the build.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from nbtrain._marks import Mark, PutBack
from nbtrain._objects import values
from nbtrain._objects.holders import holders_in, is_helper, registers_hooks
from nbtrain._objects.tracking import ABSENT, Look, Tracked, Watch

Entries = dict[str, list[Any]]  # by an attribute's full name; see `Tracked.entry`
_SMALL = 2**16  # bytes, up to which an assignment is recorded as an edit


class ObjectState:
    def __init__(self) -> None:
        self._roots: dict[str, Any] = {}
        self._device = torch.device("cpu")
        self._ignored: Collection[str] = ()
        self._tracked: dict[str, Tracked] = {}  # by prefix
        self._departed: dict[int, Tracked] = {}  # changed layers that have left the model, and may come back
        self._watch = Watch()
        self._is_started = self._is_users_turn = False
        self._steps = 0  # since the holders last changed, or a state was put
        self._written: dict[tuple[Tracked, str], None] = {}  # the attributes that are copied before each step
        self._unsavable: dict[str, None] = {}
        self.of_ranks: list[Entries] | None = None  # where each rank differs from the first; set by `share`

    def follow(self, roots: dict[str, Any], device: torch.device, ignored: Collection[str]) -> None:
        """To be called when the layers or the settings have changed. `roots` are keyed by their prefixes."""
        self._roots, self._device, self._ignored = roots, device, ignored
        self._list_holders()

    def start(self) -> None:
        """The trainer is built. The present values are the ones that files leave out."""
        self._is_started, self._tracked = True, {}
        self._list_holders()

    def _list_holders(self) -> None:
        if not self._is_started:
            return
        before, self._tracked = self._tracked, {}
        known = self._departed | {id(one.holder): one for one in before.values()}
        for prefix, holder in holders_in(self._roots).items():
            if (one := known.pop(id(holder), None)) is None:
                one = before.get(prefix)
                if one is not None and is_helper(holder) and type(one.holder) is type(holder):
                    known.pop(id(one.holder), None)
                    one.holder = holder  # a helper that is made anew carries on its attributes
                    one.see_again()
                else:
                    one, self._steps = Tracked(holder, prefix), 0
            one.prefix, self._tracked[prefix] = prefix, one
        self._departed = {key: one for key, one in known.items() if one.assigned or one.written}
        self._watch = Watch.joined([one.watch for one in self._tracked.values()])

    def begin_users_turn(self) -> None:
        """The user's code is about to run. What has changed until now is the doing of passes."""
        self._look(by_user=False)
        self._is_users_turn = True

    def end_users_turn(self) -> tuple[Entries, list[bool]]:
        """The assignments that an edit can hold; and for each other change, whether passes are known to make it."""
        self._is_users_turn = False
        return self._look(by_user=True)

    def _look(self, *, by_user: bool) -> tuple[Entries, list[bool]]:
        if not self._watch.has_changed():
            return {}, []
        looks = [(one, one.look()) for one in self._tracked.values()]
        hooked = [one.prefix for one, look in looks if look.has_other_hooks]
        rebuilt = [one.prefix for one, look in looks if look.has_other_layers]
        assignments, others, has_new_helpers = Entries(), list[bool](), False
        for one, changes in ((one, look.changes) for one, look in looks if look.changes):
            has_new_helpers |= any(map(_has_helpers, (value for pair in changes.values() for value in pair)))
            changes = {name: pair for name, pair in changes.items() if not self._is_ignored(one.prefix + name)}
            below = (any(prefix.startswith(one.prefix) for prefix in own) for own in (hooked, rebuilt))
            moving = self._sort_out(one, Look(changes, *below), by_user=by_user)
            # The user may have called the model. A changed tensor is the sign of that.
            is_by_hand = by_user and not any(values.arrays_in(value) for value in moving.values())
            for name, value in moving.items():
                if is_by_hand and name not in one.written and value is not ABSENT and values.size_of(value) < _SMALL:
                    one.assigned[name] = None
                    assignments[one.prefix + name] = one.entry(name, value)
                else:
                    others.append((one, name) in self._written)
                    self._note_written(one, name, undoes_in_steps=not by_user)
        if has_new_helpers:
            self._list_holders()
        self._watch = Watch.joined([one.watch for one in self._tracked.values()])
        return assignments, others

    def _sort_out(self, one: Tracked, look: Look, *, by_user: bool) -> dict[str, Any]:
        """The new values that are state. A flag that has changed along with something else is tied to that thing.

        `look` tells of the hooks and layers of all modules inside this one.
        """
        changes = look.changes
        is_hooked = look.has_other_hooks and (not by_user or registers_hooks(type(one.holder)))
        moving = {name: new for name, (_, new) in changes.items() if one.may_move(name, new)}
        others = [
            name
            for name, (old, new) in changes.items()
            if name not in moving and name not in one.tied and not (type(old) is type(new) and _has_helpers(new))
        ]
        lost = [name for name in others if one.is_users(name)]
        for name in lost:
            old, new = changes[name]
            is_plumbing = callable(new) or any(isinstance(x, RemovableHandle | nn.Module) for x in _with_items(new))
            if not is_plumbing and (old is not ABSENT or not by_user):
                self._unsavable[one.prefix + name] = None
        for name, new in list(moving.items()):
            if one.is_users(name):
                is_tied = type(new) is bool and (is_hooked or (bool(lost) and not by_user))
            else:
                is_tied = (is_hooked or look.has_other_layers or bool(others)) and not by_user
            if is_tied and name not in one.written and name not in one.assigned:
                one.tied.add(name)
                del moving[name]
        return moving

    def _note_written(self, one: Tracked, name: str, *, undoes_in_steps: bool) -> None:
        one.written.add(name)
        if undoes_in_steps and one.may_move(name, ABSENT):
            self._written[one, name] = None

    def _is_ignored(self, full_name: str) -> bool:
        return any(full_name == name or full_name.startswith((f"{name}.", f"{name}[")) for name in self._ignored)

    def unsavable(self) -> list[str]:
        """The user's attributes that have changed, and that are too large or of a kind that no file can hold."""
        return [name for name in self._unsavable if not self._is_ignored(name)]

    def state(self) -> Entries:
        """The attributes that differ from the build. Their tensors share the live ones' memory."""
        if not self._is_users_turn:
            self._look(by_user=False)
        entries = {}
        for one in self._tracked.values():
            for name, value in one.differences():
                if not self._is_ignored(one.prefix + name):
                    if not (name in one.assigned or name in one.written or self._is_users_turn):
                        self._note_written(one, name, undoes_in_steps=True)  # no look sees a write through `.data`
                    entries[one.prefix + name] = one.entry(name, value)
        return entries

    def put(self, state: Entries) -> bool:
        """Put a state in place. Returns whether any attribute that the state lacks had to be reset."""
        has_reset, self.of_ranks, self._steps = False, None, 0
        if not self._is_users_turn:
            self._look(by_user=False)
        for one in self._tracked.values():
            present = one.attributes()
            deleted = [(name, ABSENT) for name in one.first if name not in present]
            for name, value in [*one.differences(), *deleted]:
                if one.prefix + name not in state and not self._is_ignored(one.prefix + name):
                    one.reset(name, value, self._device)
                    has_reset = True
        self.assign(state)
        return has_reset

    def assign(self, entries: Entries) -> None:
        for full_name, entry in entries.items():
            if (found := self._find(full_name)) is not None and not self._is_ignored(full_name):
                one, name = found
                one.put(name, entry, self._device)
                if entry[0] is not None:
                    one.assigned[name] = None
                elif name not in one.assigned:
                    self._note_written(one, name, undoes_in_steps=values.size_of(entry[1]) < _SMALL)
        for one in self._tracked.values():
            one.look()
        self._watch = Watch.joined([one.watch for one in self._tracked.values()])

    def resumed(self, saved: Entries) -> Entries:
        """The state after a load. What the user has chosen for this model stays, if the saved run never had it."""
        entries = {name: entry for name, entry in self.state().items() if entry[0] is not None} | saved
        for full_name, (first, then, *_) in saved.items():
            if first is not None and (found := self._find(full_name)) is not None:
                built = found[0].first.get(found[1], first)
                if not (values.are_equal(built, first) or values.are_equal(built, then)):
                    entries[full_name] = found[0].entry(found[1], self.value_of(full_name))
        return entries

    def value_of(self, full_name: str) -> Any:
        """None if there is no such attribute now."""
        return None if (found := self._find(full_name)) is None else found[0].attributes().get(found[1])

    def _find(self, full_name: str) -> tuple[Tracked, str] | None:
        end = max(full_name.rfind("."), full_name.rfind(":")) + 1
        return (self._tracked[full_name[:end]], full_name[end:]) if full_name[:end] in self._tracked else None

    def share(self, gather: Callable[[Any], list[Any]]) -> None:
        """On all ranks, before rank 0 writes a file."""
        states = gather({name: values.rebuilt(entry, torch.Tensor.cpu) for name, entry in self.state().items()})
        first = states[0]
        self.of_ranks = [{n: e for n, e in own.items() if not values.are_equal(e, first.get(n))} for own in states]

    def mark(self) -> PutBack:
        """Before a trial. The function that it returns puts back every attribute, hook and layer."""
        mark = Mark()
        holders = {prefix: one.holder for prefix, one in self._tracked.items()} or holders_in(self._roots)
        for prefix, holder in holders.items():
            if not (self._ignored and self._is_ignored(prefix.removesuffix("."))):
                mark.add_object(
                    holder, [name.removeprefix(prefix) for name in self._ignored if name.startswith(prefix)]
                )
        self._add_written(mark, only_arrays=True)  # a mark leaves large ones out unless it is asked
        return mark.put_back

    def mark_step(self) -> PutBack | None:
        """Before a step. After the first, it covers only what passes are known to write, which is often nothing."""
        steps, self._steps, self._is_users_turn, self.of_ranks = self._steps, self._steps + 1, False, None
        if not steps:
            return self.mark()
        if not steps & (steps - 1):  # at each power of two
            self.state()
        if not self._written:
            return None
        self._add_written(mark := Mark(), only_arrays=False)
        return mark.put_back

    def _add_written(self, mark: Mark, *, only_arrays: bool) -> None:
        for one, name in self._written:
            attributes = one.dict_of(name)
            is_wanted = not only_arrays or hasattr(attributes.get(name), "shape")
            if is_wanted and not self._is_ignored(one.prefix + name):
                mark.add_attribute(attributes, name)


def _with_items(value: Any) -> list[Any]:
    return [value, *(values.items_of(value) or ())]


def _has_helpers(value: Any) -> bool:
    items = values.items_of(value)
    return is_helper(value) if items is None else len(value) <= 100 and any(map(is_helper, items))


def is_of_a_loss(full_name: str) -> bool:
    return full_name.startswith("loss ")
