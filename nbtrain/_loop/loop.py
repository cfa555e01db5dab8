"""The one loop. `advance` makes a single transition: start an epoch, update, end its training, evaluate, or end it."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from nbtrain._build import set_data
from nbtrain._build.builder import Builder
from nbtrain._compat.conventions import BEFORE_EPOCH_END
from nbtrain._errors import DatasetError, NonFiniteError, some
from nbtrain._loop import batches, recording
from nbtrain._loop.dispatcher import Dispatcher
from nbtrain._loop.journal import Journal
from nbtrain._loop.judging import Judge
from nbtrain._loop.ordering import Ordering
from nbtrain._loop.places import follow_batch_size
from nbtrain._loop.progress import Goal, Progress
from nbtrain._nested import deep_copy
from nbtrain._notices import Notices
from nbtrain._results import Layers, StepResult
from nbtrain._scratch import is_large
from nbtrain._seeding import derive, seed_all
from nbtrain._spikes import spike_limit
from nbtrain._step import switching
from nbtrain._step.groups import put_rates
from nbtrain._step.idle import IdleParameters
from nbtrain._step.losses import means
from nbtrain._step.update import PassedOver, Update, Window
from nbtrain._step.updater import SpikeWatch
from nbtrain.data._sources import Source
from nbtrain.recipes._labels import negative_loss_notice

_MOST_PASSED = 1000  # batches in a row
_STEPS_A_LIMIT = 25  # for which one limit for spikes holds


class Loop:
    """Owns the position, `progress`. A loop without a dispatcher is bare: it has no hooks, evaluation or schedules."""

    def __init__(self, builder: Builder, journal: Journal, dispatcher: Dispatcher | None, notices: Notices) -> None:
        self._builder, self.journal, self._dispatcher, self._notices = builder, journal, dispatcher, notices
        self.progress, self.ordering = Progress(), Ordering(builder.parts.hardware.ranks)
        self.last: StepResult | None = None
        self.has_failed = False  # the next step has been tried, and has raised
        self.passed_over = 0  # batches that gave None, since the caller last set this to 0
        self.is_advancing = False
        self.is_stepping = False  # a step is under way and not yet counted
        self.whole_until: int | None = None  # after a failure that left a transition half made: the last whole step
        self._data_of_ranks: list[Any] | None = None
        self.judge = Judge(builder, journal, self.progress)
        self._last_tick, self._uncounted = time.perf_counter(), 0.0
        self._idle = IdleParameters(notices)
        self.explain: Callable[[NonFiniteError, Window], object] = lambda error, window: None  # adds the cause
        self.keep_before_spike: Callable[[], object] = lambda: None
        self._spike_limit = math.inf

    def is_before_step(self) -> bool:
        return self.progress.phase == "train" and self.is_settled()

    def is_settled(self) -> bool:
        """Whether the last step's evaluation and epoch end are done, so that a call may return here."""
        progress = self.progress
        if progress.eval_due or progress.phase == "closing":
            return False
        return progress.phase == "between" or self.has_batch(progress.batch)

    def advance(self, before_batch: Callable[[], None], *, measures_layers: bool = False) -> None:
        """Make the next transition. An evaluation calls `before_batch` as it goes."""
        if self._builder.parts.data.is_missing:
            raise set_data.missing_data(self._builder)
        progress, self.is_advancing = self.progress, True
        try:
            if progress.eval_due:
                self.passed_over += self.judge.evaluate(before_batch, self.fire)
            elif progress.phase == "between":
                self._start_epoch()
            elif progress.phase == "closing":
                self._end_epoch()
            elif self.has_batch(progress.batch):
                self._step(measures_layers)
            else:
                self._end_training()
        finally:
            self.is_advancing = self.is_stepping = self.judge.is_evaluating = False
            self.journal.held = None

    def fire(self, hook: str) -> None:
        """Call a hook's listeners under its own seed, then follow what they have changed in the model."""
        parts = self._builder.parts
        if self._dispatcher is not None and (listeners := parts.listeners[hook]):
            seed_all(derive(parts.seed, hook), self.progress.step, parts.hardware.accelerators)
            parts.objective.attributes.begin_users_turn()
            try:
                self._dispatcher.fire(listeners)
            finally:
                parts.objective.attributes.end_users_turn()  # no edit, since a replay fires the hook again
            self._builder.follow_model()

    def restart_clock(self) -> None:
        """Time has passed that was not training."""
        self._last_tick, self._uncounted = time.perf_counter() - self._uncounted, 0.0

    def hold_clock(self) -> None:
        """A background run yields. What its hooks have taken since the last step counts for the next."""
        self._uncounted = time.perf_counter() - self._last_tick

    def enter_training_mode(self) -> None:
        parts = self._builder.parts
        switching.for_training(parts.groups)
        if kept := parts.modes.for_training():
            names = some(map(repr, kept))
            self._notices.say(
                f"These submodules are in eval mode and stay so: {names}. model.train() would train them too."
            )

    def has_batch(self, index: int) -> bool:
        return batches.has_batch(self._builder.parts, self.progress.epoch, index)

    def _start_epoch(self) -> None:
        interrupt = None
        for hook in ("on_epoch_start", "on_train_epoch_start"):
            try:
                self.fire(hook)
            except KeyboardInterrupt:  # unlike a failure, an interrupt must not make the hooks fire twice
                interrupt = KeyboardInterrupt
        if self._dispatcher is not None:
            self._idle.begin_epoch(self._builder.parts.objective, self._builder.parts.groups)
        self.progress.phase = "train"
        self.progress.moves += 1
        if not interrupt or self._builder.parts.hardware.ranks.size > 1:  # ranks may exchange their lengths
            self.ordering.settle(self._builder.parts, self.progress)  # so that the epoch's first snapshot has them
        if interrupt:
            raise interrupt

    def _step(self, measures_layers: bool) -> None:
        progress, journal, self.is_stepping = self.progress, self.journal, True
        logged = journal.held = []
        early = [(part, part.copy_state()) for part in self._builder.parts.stateful.values() if part.acts_before_steps]
        try:
            window, count = self.open_step()
            parts = self._builder.parts
            self._let_go_of_last()
            weights = parts.updater.layers.begin() if measures_layers else None
            try:
                update, rates = self.update_on(window, keeps_outputs=measures_layers)
            except BaseException as error:
                self.whole_until = progress.step if parts.updater.has_changed_weights else self.whole_until
                if isinstance(error, NonFiniteError):
                    self.explain(error, window)
                raise
        except BaseException as error:
            self.has_failed = isinstance(error, Exception)
            for part, state in early:
                part.load_state_dict(state)
            if not isinstance(error, PassedOver):
                raise
            self._pass_over(count, error.batches)
            return

        # From here to the hooks nothing can be interrupted, so the step is counted whole.
        self.whole_until, progress.step = progress.step, progress.step + 1
        progress.moves += 1
        progress.batch, progress.place, progress.passed = progress.batch + count, None, 0
        self.passed_over += update.passed_over
        progress.samples += batches.samples_in(parts, window, count)
        self.is_stepping, self.has_failed, journal.held = False, False, None
        every = parts.settings.run_eval_steps
        progress.eval_due = every is not None and progress.step % every == 0 and self._evaluates()
        self._record(update, rates, parts.updater.layers.finish(weights) if measures_layers else None)
        if self._idle.parameters:
            self._idle.after_step()
        if logged:
            journal.record_logged(progress.step, logged)
        for group in parts.groups:
            if group.per_update and self._dispatcher is not None and progress.step > parts.settings.warmup_steps:
                group.step_schedule(after_update=True)
        self._data_of_ranks, self.whole_until = batches.states_of_ranks(parts, progress), None
        self.fire("on_train_step_end")

    def _let_go_of_last(self) -> None:
        """A large batch and its outputs would take the next step's memory."""
        if (last := self.last) is not None:
            has_large_batch = bool(self._builder.parts.hardware.accelerators) and is_large(last.batch)
            if has_large_batch or is_large(last.outputs):
                self.last = dataclasses.replace(last, batch=None if has_large_batch else last.batch, outputs=None)

    def _pass_over(self, count: int, on_all_ranks: int) -> None:
        """No batch of the step had a loss, so there is no step. As a skip, it is known to replays and to `inspect`."""
        train = self._builder.parts.data.train
        if self.progress.passed + count >= min(_MOST_PASSED, (train and train.shared_length) or _MOST_PASSED):
            raise DatasetError(
                f"The last {self.progress.passed + count:,} batches were all passed over, since the data or the recipe "
                "gave None for each. Does a function lack its return?"
            )
        self.passed_over += on_all_ranks
        self.skip({"batches": count, "is_passed": True})

    def open_step(self) -> tuple[Window, int]:
        """All of the next step that comes before its update. Returns its batches, and how far they reach."""
        self.fire("on_train_step_start")
        self._builder.follow_forward()
        if not self._builder.parts.objective.model.training:
            self.enter_training_mode()
        self.ordering.settle(self._builder.parts, self.progress)
        return batches.next_window(self._builder.parts, self.progress)

    def update_on(self, window: Window, *, keeps_outputs: bool = False) -> tuple[Update, list[list[float]]]:
        """The next step's update, and the rates that it was made with. A warm-up lowers those only meanwhile."""
        parts, number = self._builder.parts, self.progress.step + 1
        full = rates = [group.rates() for group in parts.groups]
        try:
            if number < parts.settings.warmup_steps and self._dispatcher is not None:
                rates = [[rate * number / parts.settings.warmup_steps for rate in own] for own in full]
                put_rates(parts.groups, rates)
            watch = self._spike_watch() if rates is full else None
            hooks = (self.seed_step, self.before_update, watch)
            return parts.updater.update(window, number, *hooks, keeps_outputs=keeps_outputs), rates
        finally:
            if rates is not full:
                put_rates(parts.groups, full)

    def _spike_watch(self) -> SpikeWatch | None:
        """None where the state from before a step cannot be had from within it: a hook has run, or ranks may differ."""
        parts = self._builder.parts
        if self._dispatcher is None or parts.listeners["on_train_step_start"] or parts.hardware.ranks.size > 1:
            return None
        if not self.progress.step % _STEPS_A_LIMIT:
            self._spike_limit = spike_limit(self.journal.history)
        return SpikeWatch(self._spike_limit, self.keep_before_spike)

    def seed_step(self) -> None:
        parts = self._builder.parts
        passed = [self.progress.passed] if self.progress.passed else []  # or a draw that gave None would do so again
        stream = derive(parts.seed, "step", parts.hardware.ranks.rank, *passed)
        seed_all(stream, self.progress.step, parts.hardware.accelerators)

    def before_update(self) -> None:
        if self._dispatcher is not None:  # within the step, so under the step's seed
            self._dispatcher.fire(self._builder.parts.listeners["on_before_update"])

    def _record(self, update: Update, rates: list[list[float]], layers: Callable[[], Layers] | None) -> None:
        progress, history, groups = self.progress, self.journal.history, self._builder.parts.groups
        for name, total in update.tally.sums.items():
            if total == total:  # a metric may be undefined for one batch
                progress.sums[name] = progress.sums.get(name, 0.0) + total
                progress.weights[name] = progress.weights.get(name, 0.0) + update.tally.weights[name]
        values, norm = recording.record_step(history, progress.step, groups, update, rates)
        loss, lr = values.pop("loss"), rates[0][0]
        if loss < 0 and (text := negative_loss_notice(self._builder.parts.objective.criterion)):
            self._notices.once(text)
        if norm == 0:
            self._idle.after_step_without_gradient(groups)
        before, self._last_tick = self._last_tick, time.perf_counter()
        seconds = self._last_tick - before
        self.last = StepResult(progress.step, loss, values, lr, norm, update.batch, update.outputs, layers, seconds)

    def _evaluates(self) -> bool:
        return self._dispatcher is not None and self._builder.parts.evaluates

    def _end_training(self) -> None:
        progress, parts = self.progress, self._builder.parts
        if self._dispatcher is not None:
            parts.objective.conventions.after_training_epoch()
            self._idle.end_epoch(parts.objective.model)
        if progress.sums:
            self.journal.history._record(progress.step, "epoch/", means(progress.sums, progress.weights, parts.groups))
        progress.phase = "closing"
        progress.eval_due = self._evaluates() and progress.evaluated_at != progress.step
        progress.moves += 1
        self.fire("on_train_epoch_end")

    def ask_for_last_evaluation(self) -> bool:
        """At the end of a `fit`, in a run that no epoch's end may evaluate. Returns whether one is now due."""
        parts, progress = self._builder.parts, self.progress
        is_endless = progress.epoch == 0 and parts.steps_per_epoch is None
        is_wanted = parts.evaluates and (is_endless or progress.step == parts.settings.max_steps)
        if is_due := is_wanted and progress.evaluated_at != progress.step:
            self.ask_for_evaluation()
        return is_due

    def _end_epoch(self) -> None:
        self.fire(BEFORE_EPOCH_END)
        progress, groups = self.progress, self._builder.parts.groups
        if self._dispatcher is not None:
            self.judge.judge_epoch()
        self.whole_until, progress.epoch = progress.step - 1, progress.epoch + 1
        progress.moves += 1
        progress.phase, progress.batch, progress.samples, progress.sums, progress.weights = "between", 0, 0, {}, {}
        progress.shift, progress.place = 0, None
        for group in groups:
            if self._dispatcher is not None and not group.follows_evaluations:
                group.step_schedule(after_update=False, score=progress.score)
        self._data_of_ranks, self.whole_until = batches.states_of_ranks(self._builder.parts, progress), None
        self.fire("on_epoch_end")

    def set_goal(self, goal: Goal | None, *, is_open: bool) -> None:
        self.progress.goal, self.progress.goal_open = goal, is_open

    def skip(self, values: dict[str, Any]) -> None:
        """Move past some batches, and record that as an edit."""
        progress, train = self.progress, self._builder.parts.data.train
        self.has_failed = False
        self.ordering.settle(self._builder.parts, progress)
        progress.passed += values["batches"] if values.get("is_passed") else 0
        progress.batch, progress.place = progress.batch + values["batches"], None
        progress.samples += values["batches"] * ((train and train.batch_size) or 0)
        self.journal.record_edit(progress, "skip", values)

    def ask_for_evaluation(self) -> None:
        """The request is recorded as an edit, so that a replay evaluates here too."""
        self.progress.eval_due = True
        self.journal.record_edit(self.progress, "evaluate", {})

    def follow_batch_size(self, train: Source | None) -> str:
        """Keep the position within the epoch when the batch size has changed. Returns a notice, or ""."""
        return "" if self._builder.parts.data.is_missing else follow_batch_size(train, self.progress, self.ordering)

    def state_dict(self) -> dict[str, Any]:
        progress = {name: getattr(self.progress, name) for name in Progress.__slots__}
        return {
            "progress": progress,
            "rates_after_epoch": self.journal.early_rates,
            "data_of_ranks": self._data_of_ranks,
            "sample_lengths": self.ordering.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        moves = self.progress.moves
        self.progress, self.last = Progress(**deep_copy(state["progress"])), None
        self.ordering.restore(state.get("sample_lengths"))
        self.judge.follow(self.progress)
        self._idle.forget()
        self._spike_limit = math.inf
        self._data_of_ranks, self.whole_until = state.get("data_of_ranks"), None
        self.has_failed = self.has_failed and self.progress.moves == moves
        self.journal.early_rates = list(state.get("rates_after_epoch", ()))
