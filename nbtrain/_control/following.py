"""The run is not fixed: follow what the user has changed in the settings, the model, the optimizers and the data."""

from collections.abc import Mapping
from typing import Any

from nbtrain._build.builder import Builder
from nbtrain._build.data_edits import DataEdits
from nbtrain._build.settings import FIXED
from nbtrain._config.fields import LIVE
from nbtrain._control.commands import Edit
from nbtrain._errors import ConfigError
from nbtrain._loop import edits
from nbtrain._loop.loop import Loop
from nbtrain._notices import Notices
from nbtrain._store.files import Files


class Follower:
    """Looks at the start of each call, and after a transition whose hooks have run."""

    def __init__(self, builder: Builder, loop: Loop, files: Files, notices: Notices) -> None:
        self._builder, self._loop, self._files = builder, loop, files
        self._notices = notices

    def before_call(self) -> Edit | None:
        """Returns the edit that assignments to live settings amount to. A wrong assignment is undone, and raises."""
        self._builder.bind_recipe()
        self._builder.follow_model()
        edit = self._follow_settings(by_hook=False)
        self._follow_data()
        return edit

    def after_hooks(self) -> Edit | None:
        """The loop has followed the model already. A wrong assignment is undone, and must not end hours of training."""
        try:
            edit = self._follow_settings(by_hook=True)
        except ConfigError as error:
            self._notices.once(f"A hook's assignment was undone: {error}")
            return None
        self._follow_data()
        return edit

    def put_settings(self, values: Mapping[str, Any], data_edits: DataEdits | None = None) -> None:
        """Settings, and edits of the data, that the run has had at another step."""
        builder, draft = self._builder, self._builder.draft
        read = {name: value for name, value in values.items() if name not in draft.config._unread}
        changed = {name: value for name, value in read.items() if value != builder.parts.settings[name]}
        if changed or data_edits not in (None, builder.parts.data.edits):
            vars(draft.config).update(changed)
            builder.take(builder.rebuilt(draft.config, changed, edits=data_edits))
            builder.parts.objective.conventions.follow_config(changed)
            draft.mark_seen()

    def make_change(self, values: dict[str, Any]) -> None:
        """Make and record a change that `HandChanges` has recorded before."""
        builder, target = self._builder, self._builder.parts.target
        self.put_settings(values.get("settings", {}))
        if builder.parts.target != target:
            self._loop.set_best(None)
        if "frozen layers" in values:
            builder.parts.modes.put_flags(values["frozen layers"])
        if "modes" in values:
            builder.parts.modes.put(values["modes"])
        builder.parts.options.assign(values.get("options", {}))
        for group, options in zip(builder.parts.groups, values.get("optimizer options", ()), strict=False):
            for part, own in zip(group.optimizer.param_groups, options, strict=False):
                part.update(own)
        builder.follow_model()
        self._loop.follow_batch_size(builder.parts.data.train)
        self._loop.record_edit("change", values)

    def unsaved_attributes(self) -> list[str]:
        """Those that training has changed, and that no snapshot holds."""
        return self._builder.parts.options.unsaved()

    def _follow_settings(self, *, by_hook: bool) -> Edit | None:
        builder, draft, old = self._builder, self._builder.draft, self._builder.parts
        if not (changed := draft.changes()):
            return None
        try:
            draft.config._check()
            if fixed := sorted(changed & FIXED - draft.config._unread):
                raise ConfigError(
                    f"{fixed[0]} cannot change once a trainer is built. Build a new one, and call its load()."
                )
            live = edits.checked({name: draft.config[name] for name in LIVE if name in changed}, builder)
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
            self._loop.set_best(None)
            self._files.retire_best(old.target.name)
        if changed & {"output_path", "run_name"}:
            self._files.start_new_folder()
        return Edit(live) if live else None

    def _follow_data(self) -> None:
        train, progress = self._builder.parts.data.train, self._loop.progress
        is_resized = train is not None and train.follow_length()
        if is_resized and progress.batch:
            self._notices.once(
                "The training data has changed its length within an epoch, so the rest of that epoch may repeat or "
                "miss samples. To avoid that, change it between epochs."
            )
        if note := self._loop.follow_batch_size(train):
            self._notices.say(note)
