"""Change a run between its transitions, and record each change so that a replay can make it again."""

from dataclasses import dataclass
from typing import Any

from nbtrain._build import set_data
from nbtrain._build.builder import Builder
from nbtrain._build.data_edits import in_words
from nbtrain._errors import ConfigError, NbtrainError
from nbtrain._loop import recording, set_values
from nbtrain._loop.journal import loggable
from nbtrain._loop.loop import Loop
from nbtrain._loop.places import move_to_data


@dataclass(frozen=True)
class Editor:
    builder: Builder
    loop: Loop

    def set(self, values: dict[str, Any], *, is_between_calls: bool) -> str:
        """Make and record a `set`. Returns a notice, or "".

        An interrupt may have left an epoch's end undone. A rate that is set then is meant for the next step, so the
        rate is set again once that end has stepped the schedules.
        """
        journal = self.loop.journal
        is_early = is_between_calls and "lr" in values and self._is_at_end_of_epoch()
        note, detail = self.make("set", values), dict(values)
        if "train_data" in values:
            detail["train_data"] = in_words(values["train_data"])
        journal.event(self.loop.progress.step, "set", **detail)
        if is_early:
            journal.early_rates = [*journal.early_rates, values["lr"]]
        return note

    def _is_at_end_of_epoch(self) -> bool:
        progress = self.loop.progress
        return progress.phase == "closing" or (progress.phase == "train" and not self.loop.has_batch(progress.batch))

    def set_early_rates_again(self, *, is_replay: bool = False) -> None:
        """A replay only forgets the rates: the second `set` is already in the recorded edits."""
        journal = self.loop.journal
        if journal.early_rates and self.loop.progress.phase == "between":
            rates, journal.early_rates = journal.early_rates, []
            for lr in () if is_replay else rates:
                self.make("set", {"lr": lr})

    def skip_batch(self) -> None:
        """Pass over the next step's batches."""
        loop, count = self.loop, 0
        most = 0 if loop.progress.phase == "closing" else self.builder.parts.batches_per_step
        while count < most and loop.has_batch(loop.progress.batch + count):
            count += 1
        if not count:
            raise NbtrainError("There is no batch to skip: this epoch's batches are all used.")
        loop.skip({"batches": count})
        loop.journal.event(loop.progress.step, "skip", batches=count)

    def make(self, kind: str, values: dict[str, Any]) -> str:
        """Make and record an edit of any kind but a change by hand. Returns a notice, or ""."""
        loop, builder, note = self.loop, self.builder, ""
        if kind == "skip":
            loop.skip(values)
        elif kind == "evaluate":
            loop.ask_for_evaluation()
        elif kind == "score":
            loop.judge.take_new_score(values["best"], values["terms"])
            loop.journal.record_edit(loop.progress, kind, values)
        else:
            of_data = set_values.of_data(values, builder.parts.knobs)
            new = set_data.edited(of_data, builder) if of_data else None  # first, since it may fail
            set_values.apply(values, builder.parts)
            if new is not None:
                loop.has_failed, note = False, move_to_data(new, builder, loop.progress, loop.ordering)
            builder.follow_model()
            loop.journal.record_edit(loop.progress, kind, values)
        return note

    def log(self, name: str, value: Any) -> None:
        """Record a number of the user's. During a step or an evaluation it is held until that has succeeded."""
        loop, journal, number = self.loop, self.loop.journal, loggable(name, value)
        if loop.judge.is_evaluating and journal.held is not None:
            journal.held.append((name.removeprefix("eval/"), number))
            return
        key = f"eval/{name.removeprefix('eval/')}" if loop.judge.is_evaluating else name
        if recording.is_ours(key, loop.progress, loop.last):
            raise ConfigError(f"nbtrain records {key!r} itself. Log your value under another name.")
        if journal.held is None:
            journal.record_logged(loop.progress.step, [(key, number)])
        else:
            journal.held.append((key, number))
