"""What waits for the end of a transition: edits, assignments that hooks have made, and saves."""

import contextlib
from typing import Any

from nbtrain._driving.activity import Call
from nbtrain._driving.commands import CatchUp, Edit, Save
from nbtrain._driving.engine import Engine
from nbtrain._folder.saving import Saving
from nbtrain._loop import set_values
from nbtrain._timeline.timeline import Timeline
from nbtrain.optim._submodules import submodules_of


class Requests:
    def __init__(self, engine: Engine, saving: Saving, timeline: Timeline) -> None:
        self._engine, self._saving, self._follower, self._by_hand = engine, saving, timeline.follower, timeline.by_hand
        self._seen_firings = 0

    def edit(self, values: dict[str, Any], *, by_hook: bool) -> None:
        groups = self._engine.parts.groups
        if note := self._engine.editor.set(values, is_between_calls=not by_hook):
            self._engine.notices.once(note)
        if not by_hook:
            self._saving.unsaved.note()
        if self._engine.parts.has_one_loss and isinstance(values.get("lr"), float) and len({g.lr for g in groups}) > 1:
            listed = ", ".join(f"{group.lr:.3g}" for group in groups)
            text = f"The optimizers keep their proportions, so their rates are now {listed}."
            self._engine.notices.once(text, "rates set by a hook" if by_hook else "")
        for group in groups if values.get("lr") else ():
            is_for_all = not (isinstance(values["lr"], dict) and submodules_of(group.optimizer))
            if (
                len(set(rates := group.rates())) > 1
                and is_for_all
                and group.name in set_values.by_group(values["lr"], groups)
            ):
                listed = ", ".join(f"{rate:.3g}" for rate in rates)
                text = f"The parameter groups keep their proportions, so their rates are now {listed}."
                self._engine.notices.once(text, "rates set by a hook" if by_hook else "")

    def working(self, call: Call | None) -> contextlib.AbstractContextManager[None]:
        """As `Activity.working`. What changes after the outermost such block is the user's doing."""
        return self._engine.activity.working(call, self._engine.parts.hardware.accelerators, self._by_hand.mark)

    def follow_cells(self, *, has_been_away: bool) -> None:
        """Follow what the user has changed. `has_been_away`: no work on the run has surrounded this."""
        try:
            edit = self._follower.before_call()
        finally:  # a wrong assignment may be one rank's alone
            if has_been_away:
                self._by_hand.record()
        if edit:
            with self.working(None):
                self.edit(edit.values, by_hook=False)

    def after_step(self) -> None:
        """A write that is due goes through the inbox, where the other ranks learn of it."""
        if self._saving.is_behind:
            self._engine.inbox.post(CatchUp(), "caller")
        if self._saving.count_step():
            self._engine.inbox.post(Save(keep=False), "caller")

    def serve(self) -> None:
        """Outside the driver: carry out all that hooks have asked for."""
        collect = (
            self._engine.inbox.collect if self._engine.activity.is_with_all_ranks else self._engine.inbox.collect_own
        )
        collect()
        while self.serve_collected():
            collect()

    def serve_collected(self) -> bool:
        """Edits come first and saves last, so that a file holds all that a transition did. False if there were none."""
        loop, inbox = self._engine.loop, self._engine.inbox
        if self._engine.dispatcher.count != self._seen_firings:
            self._seen_firings = self._engine.dispatcher.count
            if edit := self._follower.after_hooks():
                self.edit(edit.values, by_hook=True)
        requests = inbox.take_requests(Edit) if inbox else ()
        for request in requests:
            self.edit(request.command.values, by_hook=request.sender == "hook")
        self._engine.editor.set_early_rates_again()
        self._saving.unsaved.make_due()
        self._saving.unsaved.write_if_due()
        if loop.judge.take_new_best():
            if is_with_all := self._engine.activity.is_with_all_ranks:
                self._saving.gather_attributes()
            self._saving.best.keep(on_all_ranks=is_with_all)
        if inbox and inbox.take_requests(CatchUp) and self._engine.activity.is_with_all_ranks:
            self._saving.catch_up()  # a call that has failed does that with its last save
        if saves := self._due_saves():
            self._save_each_path_once(saves)
        return bool(requests or saves)

    def _save_each_path_once(self, saves: list[Save]) -> None:
        for path in dict.fromkeys(save.path for save in saves):
            promised = next((save.promised for save in saves if save.path == path and save.promised), None)
            self._saving.save(Save(path, Save(path) in saves, promised))

    def _due_saves(self) -> list[Save]:
        saves = [request.command for request in self._engine.inbox.take_requests(Save)] if self._engine.inbox else []
        call = self._engine.activity.call
        is_interrupted = bool(saves and call and call.ending and call.ending.status == "interrupted")
        if is_interrupted and self._engine.parts.settings.save_on_interrupt:  # that save follows at once
            return [save for save in saves if save != Save(keep=False)]
        return saves
