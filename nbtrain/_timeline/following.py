"""The run is not fixed: follow what the user has changed in the settings, the model, the optimizers and the data."""

from collections.abc import Mapping
from typing import Any

from nbtrain._build.data_edits import DataEdits
from nbtrain._build.optimizers import PRETRAINED_RATE, suited_rate
from nbtrain._build.settings import FIXED
from nbtrain._config.fields import LIVE
from nbtrain._driving.commands import Edit
from nbtrain._driving.engine import Engine
from nbtrain._errors import ConfigError
from nbtrain._folder.files import Files
from nbtrain._loop import set_values
from nbtrain._state.components import COMPONENTS


class Follower:
    """Looks at the start of each call, and after a transition whose hooks have run."""

    def __init__(self, engine: Engine, files: Files) -> None:
        self._engine, self._files = engine, files
        self._rated: object = None  # the objective for which the default rate was last checked

    def before_call(self) -> Edit | None:
        """Returns the edit that assignments to live settings amount to. A wrong assignment is undone, and raises."""
        self._engine.builder.bind_recipe()
        self._engine.builder.follow_model()
        edit = self._follow_settings(by_hook=False)
        self._follow_data()
        return self._with_suited_rate(edit)

    def after_hooks(self) -> Edit | None:
        """The loop has followed the model already. A wrong assignment is undone, and must not end hours of training."""
        try:
            edit = self._follow_settings(by_hook=True)
        except ConfigError as error:
            self._engine.notices.once(f"A hook's assignment was undone: {error}")
            return None
        self._follow_data()
        return self._with_suited_rate(edit)

    def put_settings(self, values: Mapping[str, Any], data_edits: DataEdits | None = None) -> None:
        """Settings, and edits of the data, that the run has had at another step."""
        builder, draft = self._engine.builder, self._engine.builder.draft
        changed = {name: value for name, value in values.items() if value != builder.parts.settings[name]}
        if changed or data_edits not in (None, builder.parts.data.edits):
            vars(draft.config).update(changed)
            builder.take(builder.rebuilt(draft.config, changed, edits=data_edits))
            builder.parts.objective.conventions.follow_config(changed)
            draft.mark_seen()

    def make_change(self, values: dict[str, Any]) -> None:
        """Make and record a change that `HandChanges` has recorded before."""
        builder, target = self._engine.builder, self._engine.parts.target
        self.put_settings(values.get("settings", {}))
        if builder.parts.target != target:
            self._engine.loop.judge.set_best(None)
        for component in (one for one in COMPONENTS if one.name in values):
            component.make_edit(builder.parts, values[component.name])
        builder.parts.objective.attributes.assign(values.get("options", {}))
        builder.follow_model()
        self._engine.loop.follow_batch_size(builder.parts.data.train)
        self._engine.journal.record_edit(self._engine.loop.progress, "change", values)

    def unsaved_attributes(self) -> list[str]:
        """The attributes that have changed, and that no snapshot can hold."""
        return self._engine.parts.objective.attributes.unsavable()

    def _follow_settings(self, *, by_hook: bool) -> Edit | None:
        builder, draft, old = self._engine.builder, self._engine.builder.draft, self._engine.parts
        if not (changed := draft.changes()):
            return None
        try:
            draft.config._check()
            if fixed := sorted(changed & FIXED):
                raise ConfigError(
                    f"{fixed[0]} cannot change once a trainer is built. Build a new one, and call its load()."
                )
            live = set_values.checked({name: draft.config[name] for name in LIVE if name in changed}, builder)
            others = changed - set(live)
            new = builder.rebuilt(draft.config, others) if others else old
        except BaseException as error:
            draft.undo(changed)
            builder.bind_recipe()
            if isinstance(error, ConfigError):
                raise ConfigError(f"{error} trainer.config is as it was before.") from None
            raise
        if others:
            builder.take(new)
            new.objective.conventions.follow_config({name: draft.config[name] for name in others})
        draft.note_assignments(others, by_hook=by_hook)
        draft.mark_seen()
        if new.target != old.target:
            self._engine.loop.judge.set_best(None)
            self._files.best_file.retire(old.target.name)
        if "shuffle" in changed and self._engine.loop.progress.batch:
            self._engine.notices.once(
                "shuffle has changed within an epoch, so the rest of that epoch may repeat or miss samples. To avoid "
                "that, change it between epochs."
            )
        if changed & {"output_path", "run_name"}:
            self._files.start_new_folder()
        return Edit(live) if live else None

    def _with_suited_rate(self, edit: Edit | None) -> Edit | None:
        """Pretrained weights may be unfrozen under a default rate that was chosen for a head."""
        builder, parts = self._engine.builder, self._engine.parts
        if not builder.is_rate_open or parts.objective is self._rated:
            return edit
        self._rated, values = parts.objective, edit.values if edit else {}
        is_chosen = "lr" in values or any("lr" in one.values for one in self._engine.journal.edits)
        if is_chosen or suited_rate(builder.given, parts.settings, parts.objective) != PRETRAINED_RATE:
            return edit
        self._engine.notices.once(
            "Pretrained weights now train, so lr goes from 1e-3 to 5e-5. Use set(lr=) for another rate."
        )
        factor = PRETRAINED_RATE / parts.settings.lr  # type: ignore[operator]
        return Edit({**values, "lr": {group.name: group.rates()[0] * factor for group in parts.groups}})

    def _follow_data(self) -> None:
        train, progress = self._engine.parts.data.train, self._engine.loop.progress
        is_resized = train is not None and train.follow_length()
        if is_resized and progress.batch:
            self._engine.notices.once(
                "The training data has changed its length within an epoch, so the rest of that epoch may repeat or "
                "miss samples. To avoid that, change it between epochs."
            )
        if note := self._engine.loop.follow_batch_size(train):
            self._engine.notices.say(note)
