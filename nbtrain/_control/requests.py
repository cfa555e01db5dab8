"""What waits for the end of a transition: edits, assignments that hooks have made, and saves."""

import contextlib
from typing import Any

from nbtrain._build.builder import Builder
from nbtrain._control.activity import Activity, Call
from nbtrain._control.commands import Edit, Inbox, Save
from nbtrain._control.following import Follower
from nbtrain._control.rewind.by_hand import HandChanges
from nbtrain._control.saving import Saving
from nbtrain._loop import edits
from nbtrain._loop.dispatcher import Dispatcher
from nbtrain._loop.loop import Loop
from nbtrain._notices import Notices
from nbtrain.optim._submodules import submodules_of


class Requests:
    def __init__(
        self,
        builder: Builder,
        loop: Loop,
        dispatcher: Dispatcher,
        follower: Follower,
        by_hand: HandChanges,
        saving: Saving,
        activity: Activity,
        inbox: Inbox,
        notices: Notices,
    ) -> None:
        self._builder, self._loop, self._dispatcher, self._follower = builder, loop, dispatcher, follower
        self._saving, self._activity, self._inbox, self._notices = saving, activity, inbox, notices
        self._by_hand = by_hand
        self._step_before: int | None = None  # the step count before the transition that has just been made
        self._seen_firings = 0

    def edit(self, values: dict[str, Any], *, by_hook: bool) -> None:
        groups = self._builder.parts.groups
        if note := self._loop.edit(values, is_between_calls=not by_hook):
            self._notices.once(note)
        for group in groups if values.get("lr") else ():
            is_for_all = not (isinstance(values["lr"], dict) and submodules_of(group.optimizer))
            if (
                len(set(rates := group.rates())) > 1
                and is_for_all
                and group.name in edits.by_group(values["lr"], groups)
            ):
                listed = ", ".join(f"{rate:.3g}" for rate in rates)
                text = f"The parameter groups keep their proportions, so their rates are now {listed}."
                self._notices.once(text, "rates set by a hook" if by_hook else "")

    def working(self, call: Call | None) -> contextlib.AbstractContextManager[None]:
        """As `Activity.working`. What changes after the outermost such block is the user's doing."""
        return self._activity.working(call, self._builder.parts.hardware.accelerators, self._by_hand.mark)

    def follow_cells(self, *, has_been_away: bool) -> None:
        """Follow what the user has changed. `has_been_away`: no work on the run has surrounded this."""
        edit = self._follower.before_call()
        if has_been_away:
            self._by_hand.record()
        if edit:
            with self.working(None):
                self.edit(edit.values, by_hook=False)

    def before_transition(self) -> None:
        self._step_before = self._loop.progress.step

    def serve(self) -> None:
        """Outside the driver: carry out all that hooks have asked for on this rank."""
        self._inbox.collect()
        while self.serve_collected():
            self._inbox.collect()

    def serve_collected(self) -> bool:
        """Edits come first and saves last, so that a file holds all that a transition did. False if there were none."""
        loop, inbox = self._loop, self._inbox
        if self._dispatcher.count != self._seen_firings:
            self._seen_firings = self._dispatcher.count
            if edit := self._follower.after_hooks():
                self.edit(edit.values, by_hook=True)
        requests = inbox.take_requests(Edit) if inbox else ()
        for request in requests:
            self.edit(request.command.values, by_hook=request.sender == "hook")
        loop.set_early_rates_again()
        if loop.take_new_best():
            self._saving.keep_best()
        if saves := self._due_saves():
            self._save_each_path_once(saves)
        return bool(requests or saves)

    def _save_each_path_once(self, saves: list[Save]) -> None:
        for path in dict.fromkeys(save.path for save in saves):
            promised = next((save.promised for save in saves if save.path == path and save.promised), None)
            self._saving.save(Save(path, Save(path) in saves, promised))

    def _due_saves(self) -> list[Save]:
        saves = [request.command for request in self._inbox.take_requests(Save)] if self._inbox else []
        has_stepped, self._step_before = self._step_before not in (None, self._loop.progress.step), None
        if has_stepped:
            if self._saving.count_step():
                saves.append(Save(keep=False))
            self._saving.write_overdue()
        call = self._activity.call
        is_interrupted = bool(saves and call and call.ending and call.ending.status == "interrupted")
        if is_interrupted and self._builder.parts.settings.save_on_interrupt:  # that save follows at once
            return [save for save in saves if save != Save(keep=False)]
        return saves
