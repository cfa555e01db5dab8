"""What the user changes by hand between two calls becomes an edit, so that it is part of the run's line."""

import contextlib
import operator
import secrets
from collections.abc import Iterator
from typing import Any

from nbtrain._build.builder import Builder
from nbtrain._build.options import Values, is_of_a_loss
from nbtrain._build.settings import OF_THE_LINE
from nbtrain._loop.loop import Loop
from nbtrain._notices import Notices
from nbtrain._store.snapshots import Snapshots
from nbtrain.io._plain import is_savable

# An edit holds the new values of these, so that a replay can make them again. Of the others it holds only the name.
_REPLAYABLE = ("settings", "frozen layers", "modes", "optimizer options")
_SETTINGS = operator.itemgetter(*OF_THE_LINE)


class HandChanges:
    def __init__(self, builder: Builder, loop: Loop, snapshots: Snapshots, notices: Notices) -> None:
        self._builder, self._loop, self._snapshots, self._notices = builder, loop, snapshots, notices
        self._untried: Values = {}  # the attributes that no step has been made with yet
        self._untried_at = 0  # the step at which they wait
        self._seen: dict[str, Any] | None = None

    def mark(self) -> None:
        """The run is left to the user as it now is."""
        self._seen = self._look()
        self._builder.parts.options.mark()
        if self._loop.progress.step != self._untried_at:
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
        parts, before, now = self._builder.parts, self._seen, self._look()
        self._seen = now
        options = parts.options.take_assignments()
        if before is None or not (options or _differs(before, now)):
            return
        names = [name for name in before if _differs(before[name], now[name])]
        values = {name: now[name] for name in names if name in _REPLAYABLE and is_savable(now[name])}
        if "settings" in values:
            settings = zip(OF_THE_LINE, before["settings"], now["settings"], strict=True)
            values["settings"] = {name: new for name, old, new in settings if new != old}
        if "frozen layers" in values:
            values["frozen layers"] = parts.modes.changed_flags()
        if "optimizer options" in values:
            values["optimizer options"] = [[_numbers_in(part) for part in own] for own in now["optimizer options"]]
        if options:
            values["options"] = options
            self._follow_options({} if "layers" in names else options)  # those may describe the new layers
        others = [name for name in names if name not in values and not (name == "weights" and "layers" in names)]
        self.record_change(values, others)

    def _follow_options(self, options: Values) -> None:
        parts, progress = self._builder.parts, self._loop.progress
        self._untried, self._untried_at = {**self._untried, **options}, progress.step
        if parts.target.name == "loss" and progress.best is not None and any(map(is_of_a_loss, options)):
            self._notices.once(
                "The loss has changed, but the best model and early stopping still compare it with its earlier values. "
                "To go by a score that has not changed, assign a metric's name to trainer.config.target_loss."
            )

    def change_for_new_line(self) -> dict[str, Any] | None:
        """Attributes that were assigned after the last step are meant for what follows a rewind, so they go along."""
        options, self._untried_at = self._builder.parts.options, self._loop.progress.step
        lacking = {name: pair for name, pair in self._untried.items() if options.value_of(name) not in (None, pair[1])}
        return {"options": lacking, "others": [], "token": ""} if lacking else None

    def record_change(self, values: dict[str, Any], others: list[str]) -> None:
        """`others` names changes that no replay can make. A token tells two such edits apart."""
        is_alone = self._builder.parts.hardware.ranks.size == 1  # ranks must record the same edits
        token = secrets.token_hex(4) if others and is_alone else ""
        self._loop.record_edit("change", {**values, "others": others, "token": token})
        if others:
            self._snapshots.pin_next()

    def _look(self) -> dict[str, Any]:
        parts = self._builder.parts
        train = parts.data.train
        return {
            "settings": _SETTINGS(vars(parts.settings)),
            "frozen layers": [parameter.requires_grad for parameter in parts.updater.parameters],
            "modes": parts.modes.current(),
            "optimizer options": [
                [{**part, "params": None} for part in g.optimizer.param_groups] for g in parts.groups
            ],
            "layers": self._builder.structure,
            "weights": self._builder.tensor_versions(),
            "training data": train and train.samples,
        }


def _differs(one: Any, other: Any) -> bool:
    try:
        return bool(one != other)
    except (RuntimeError, ValueError):  # tensors or arrays, and not the same ones
        return True


def _numbers_in(options: dict[str, Any]) -> dict[str, Any]:
    def is_number(value: Any) -> bool:
        return all(map(is_number, value)) if type(value) is tuple else isinstance(value, int | float)

    return {name: value for name, value in options.items() if is_number(value)}
