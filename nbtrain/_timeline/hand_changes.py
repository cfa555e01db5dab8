"""What the user changes by hand between two calls becomes an edit, so that it is part of the run's line."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

from nbtrain._driving.engine import Engine
from nbtrain._folder.unsaved_edits import UnsavedEdits
from nbtrain._objects.attributes import Entries
from nbtrain._objects.values import are_equal
from nbtrain._state.components import COMPONENTS

_CHANGEABLE = [component for component in COMPONENTS if component.name]
_WITH_LAYERS = ("weights", "optimizer states")  # these change whenever the layers do


class HandChanges:
    def __init__(self, engine: Engine, unsaved: UnsavedEdits) -> None:
        self._engine, self._unsaved = engine, unsaved
        self._untried: Entries = {}  # the attributes that no step has been made with yet
        self._untried_at = 0  # the step at which they wait
        self._seen: dict[str, Any] | None = None

    def mark(self) -> None:
        """The run is left to the user as it now is."""
        self._seen = self._look()
        self._engine.parts.objective.attributes.begin_users_turn()
        if self._engine.loop.progress.step != self._untried_at:
            self._untried = {}

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """For a block between calls that writes to weights and puts them back."""
        was_unchanged = not _differs(self._seen, self._look())
        try:
            yield
        finally:
            if was_unchanged:
                self._seen = self._look()

    def record(self) -> None:
        """Record what has changed since `mark`."""
        parts, before, now = self._engine.parts, self._seen, self._look()
        self._seen = now
        options, of_passes = parts.objective.attributes.end_users_turn()
        is_alone = parts.hardware.ranks.size == 1
        if of_passes or (options and not is_alone):  # ranks record the same edits, and may assign apart
            self._engine.snapshots.pin_next()
        options, has_others = (options, not all(of_passes)) if is_alone else ({}, False)
        if before is None:
            return
        names = {name for name in now if _differs(before[name], now[name])} if _differs(before, now) else set()
        if parts.hardware.lockstep is not None:  # a write may have left this rank's shard as it was
            names = names.union(*parts.hardware.ranks.gather(names))
        if not (options or names):
            if has_others:  # a tensor was assigned, or written by a pass of the user's: only a replay can tell
                self._engine.journal.record_edit(self._engine.loop.progress, "change", {"others": [], "token": ""})
            return
        changed = [one for one in _CHANGEABLE if one.name in names]
        edits = {one.name: one.as_edit(parts, before[one.name], now[one.name]) for one in changed}
        values = {name: edit for name, edit in edits.items() if edit is not None}
        others = [name for name in edits if name not in values and not (name in _WITH_LAYERS and "layers" in edits)]
        if options:
            values["options"] = options
            self._follow_options({} if "layers" in edits else options)  # those may describe the new layers
        self.record_change(values, others)

    def _follow_options(self, options: Entries) -> None:
        self._untried, self._untried_at = {**self._untried, **options}, self._engine.loop.progress.step

    def change_for_new_line(self) -> dict[str, Any] | None:
        """Attributes that were assigned after the last step are meant for what follows a rewind, so they go along."""
        options, self._untried_at = self._engine.parts.objective.attributes, self._engine.loop.progress.step
        lacking = {
            name: entry
            for name, entry in self._untried.items()
            if (value := options.value_of(name)) is not None and not are_equal(value, entry[1])
        }
        return {"options": lacking, "others": [], "token": ""} if lacking else None

    def record_change(self, values: dict[str, Any], others: list[str]) -> None:
        """`others` names changes that no replay can make. A token tells two such edits apart."""
        token, ranks = secrets.token_hex(4) if others else "", self._engine.ranks
        if ranks.size > 1:  # ranks must record the same edits, but only those with shards are sure to be here together
            token = "" if self._engine.parts.hardware.lockstep is None else ranks.gather(token)[0]
        self._engine.journal.record_edit(
            self._engine.loop.progress, "change", {**values, "others": others, "token": token}
        )
        self._unsaved.note()
        if others:
            self._engine.snapshots.pin_next()

    def _look(self) -> dict[str, Any]:
        return {component.name: component.look(self._engine.builder) for component in _CHANGEABLE}


def _differs(one: Any, other: Any) -> bool:
    try:
        return bool(one != other)
    except (RuntimeError, ValueError):  # tensors or arrays, and not the same ones
        return True
