"""The one loop. `advance` makes a single transition: start an epoch, update, end its training, evaluate, or end it."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from nbtrain._build import editing_data
from nbtrain._build.builder import Builder
from nbtrain._build.data_edits import in_words
from nbtrain._build.settings import OF_THE_LINE
from nbtrain._compat.conventions import BEFORE_EPOCH_END
from nbtrain._errors import ConfigError, NbtrainError, NonFiniteError, some, unknown
from nbtrain._loop import edits, recording
from nbtrain._loop.dispatcher import Dispatcher
from nbtrain._loop.journal import Journal, RecordedEdit, loggable
from nbtrain._loop.places import follow_batch_size, move_to_data
from nbtrain._loop.progress import Goal, Progress
from nbtrain._nested import deep_copy
from nbtrain._notices import Notices
from nbtrain._results import Layers, StepResult
from nbtrain._seeding import derive, seed_all
from nbtrain._signals import signals
from nbtrain._step import switching
from nbtrain._step.groups import put_rates
from nbtrain._step.idle import IdleParameters
from nbtrain._step.losses import means
from nbtrain._step.update import Update, Window
from nbtrain.data._sources import Source
from nbtrain.recipes._labels import negative_loss_notice


class Loop:
    """Owns the position, `progress`. A loop without a dispatcher is bare: it has no hooks, evaluation or schedules."""

    def __init__(self, builder: Builder, journal: Journal, dispatcher: Dispatcher | None, notices: Notices) -> None:
        self._builder, self.journal, self._dispatcher, self._notices = builder, journal, dispatcher, notices
        self.progress = Progress()
        self.last: StepResult | None = None
        self.has_failed = False  # the next step has been tried, and has raised
        self.is_advancing = False
        self.is_stepping = False  # a step is under way and not yet counted
        self._is_evaluating = False
        self._has_new_best = False
        self._rates_after_epoch: list[Any] = []  # values of `lr`
        self._last_tick, self._uncounted = time.monotonic(), 0.0
        self._idle = IdleParameters(notices)
        self.explain: Callable[[NonFiniteError, Window], object] = lambda error, window: None  # adds the cause

    def is_before_step(self) -> bool:
        return self.progress.phase == "train" and self.is_settled()

    def is_settled(self) -> bool:
        """Whether the last step's evaluation and epoch end are done, so that a call may return here."""
        progress = self.progress
        if progress.eval_due or progress.phase == "closing":
            return False
        return progress.phase == "between" or self._has_batch(progress.batch)

    @property
    def evaluation_batches(self) -> int | None:
        parts = self._builder.parts
        most, sources = parts.settings.eval_batches, [parts.data.valid, *parts.data.extra.values()]
        lengths = [min(filter(None, [source.length, most]), default=None) if source else None for source in sources]
        return None if None in lengths else sum(filter(None, lengths))

    def advance(self, before_batch: Callable[[], None], *, measures_layers: bool = False) -> None:
        """Make the next transition. An evaluation calls `before_batch` as it goes."""
        if self._builder.parts.data.is_missing:
            raise editing_data.missing_data(self._builder)
        progress, self.is_advancing = self.progress, True
        try:
            if progress.eval_due:
                self._evaluate(before_batch)
            elif progress.phase == "between":
                self._start_epoch()
            elif progress.phase == "closing":
                self._end_epoch()
            elif self._has_batch(progress.batch):
                self._step(measures_layers)
            else:
                self._end_training()
        finally:
            self.is_advancing = self.is_stepping = self._is_evaluating = False
            self.journal.held = None

    def fire(self, hook: str) -> None:
        """Call a hook's listeners under its own seed, then follow what they have changed in the model."""
        parts = self._builder.parts
        if self._dispatcher is not None and (listeners := parts.listeners[hook]):
            seed_all(derive(parts.seed, hook), self.progress.step, parts.hardware.accelerators)
            parts.options.mark()
            try:
                self._dispatcher.fire(listeners)
            finally:
                parts.options.take_assignments()  # no edit, since a replay fires the hook again
            self._builder.follow_model()

    def restart_clock(self) -> None:
        """Time has passed that was not training."""
        self._last_tick, self._uncounted = time.monotonic() - self._uncounted, 0.0

    def hold_clock(self) -> None:
        """A background run yields. What its hooks have taken since the last step counts for the next."""
        self._uncounted = time.monotonic() - self._last_tick

    def enter_training_mode(self) -> None:
        parts = self._builder.parts
        switching.for_training(parts.groups)
        if kept := parts.modes.for_training():
            self._notices.say(
                f"These submodules are in eval mode and stay so: {some(kept)}. model.train() would train them too."
            )

    def _has_batch(self, index: int) -> bool:
        parts = self._builder.parts
        try:
            signals.abandonable = parts.hardware.ranks.size == 1  # an iterable has to be read to find out
            return parts.data.train is not None and parts.data.train.has(self.progress.epoch, index)
        finally:
            signals.abandonable = False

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
        if interrupt:
            raise interrupt

    def _step(self, measures_layers: bool) -> None:
        progress, journal, self.is_stepping = self.progress, self.journal, True
        logged = journal.held = []
        early = [(part, part.copy_state()) for part in self._builder.parts.stateful.values() if part.acts_before_steps]
        try:
            window, count = self.open_step()
            parts = self._builder.parts
            weights = parts.updater.layers.begin() if measures_layers else None
            try:
                update, rates = self.update_on(window)
            except NonFiniteError as error:
                self.explain(error, window)
                raise
        except BaseException as error:
            self.has_failed = isinstance(error, Exception)
            for part, state in early:
                part.load_state_dict(state)
            raise

        # From here to the hooks nothing can be interrupted, so the step is counted whole.
        progress.step += 1
        progress.moves += 1
        progress.batch += count
        progress.samples += sum([samples for _, samples in window]) * count // max(1, len(window))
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
        self.fire("on_train_step_end")

    def open_step(self) -> tuple[Window, int]:
        """All of the next step that comes before its update. Returns what `_fetch_window` does."""
        self.fire("on_train_step_start")
        self._builder.follow_forward()
        if not self._builder.parts.objective.model.training:
            self.enter_training_mode()
        return self._fetch_window()

    def update_on(self, window: Window) -> tuple[Update, list[list[float]]]:
        """The next step's update, and the rates that it was made with. A warm-up lowers those only meanwhile."""
        parts, number = self._builder.parts, self.progress.step + 1
        full = rates = [group.rates() for group in parts.groups]
        try:
            if number < parts.settings.warmup_steps and self._dispatcher is not None:
                rates = [[rate * number / parts.settings.warmup_steps for rate in own] for own in full]
                put_rates(parts.groups, rates)
            return parts.updater.update(window, number, self.seed_step, self.before_update), rates
        finally:
            if rates is not full:
                put_rates(parts.groups, full)

    def _fetch_window(self) -> tuple[Window, int]:
        """This rank's batches of the next step, and how many the step has on all ranks."""
        parts, epoch, first = self._builder.parts, self.progress.epoch, self.progress.batch
        source, ranks, most = parts.data.train, parts.hardware.ranks, parts.batches_per_step
        window, count, parts.objective.conventions.first_batch = [], 0, first // ranks.size
        try:
            signals.abandonable = ranks.size == 1
            if source is not None:
                source.visit(epoch, first)
            while source is not None and count < most and source.has(epoch, first + count):
                if count % ranks.size == ranks.rank:
                    batch, samples = source.get(epoch, first + count)
                    window.append((source.pinned(batch, parts.hardware.device), samples))
                count += 1
        finally:
            signals.abandonable = False
        return window, count

    def seed_step(self) -> None:
        parts = self._builder.parts
        seed_all(derive(parts.seed, "step", parts.hardware.ranks.rank), self.progress.step, parts.hardware.accelerators)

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
        before, self._last_tick = self._last_tick, time.monotonic()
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

    def _evaluate(self, before_batch: Callable[[], None]) -> None:
        progress, self._is_evaluating = self.progress, True
        self.fire("on_eval_start")
        if self._builder.parts.data.valid is not None:
            scores = self.own_scores(before_batch, is_scheduled=True)
            self._take_scores(scores)
            self.journal.history._record(progress.step, "eval/", scores)
        progress.eval_due, progress.evaluated_at = False, progress.step
        progress.moves += 1
        self.fire("on_eval_end")

    def _end_epoch(self) -> None:
        self.fire(BEFORE_EPOCH_END)
        progress, groups = self.progress, self._builder.parts.groups
        if self._dispatcher is not None and not self._evaluates() and progress.sums:
            self._take_scores(means(progress.sums, progress.weights, groups))
        progress.epoch += 1
        progress.moves += 1
        progress.phase, progress.batch, progress.samples, progress.sums, progress.weights = "between", 0, 0, {}, {}
        progress.shift = 0
        for group in groups:
            if self._dispatcher is not None:
                group.step_schedule(after_update=False, score=progress.score)
        self.fire("on_epoch_end")

    def own_scores(self, before_batch: Callable[[], None], *, is_scheduled: bool = False) -> dict[str, float]:
        """On the run's evaluation sets. Nothing is recorded, but a model may remember a scheduled evaluation."""
        parts, scores = self._builder.parts, dict[str, float]()
        most, valid = parts.settings.eval_batches, parts.data.valid
        for name, source in parts.data.extra.items():
            scores |= {f"{name}/{key}": value for key, value in self.scores_on(source, before_batch, most).items()}
        with parts.objective.conventions.unless_it_fails() if is_scheduled else contextlib.nullcontext():
            return ({} if valid is None else self.scores_on(valid, before_batch, most)) | scores

    def scores_on(self, source: Source, before_batch: Callable[[], None], most: int | None = None) -> dict[str, float]:
        """An evaluation that records nothing."""
        was_evaluating, self._is_evaluating = self._is_evaluating, True
        try:
            with self.journal.holding() as logged:
                return self._builder.parts.evaluator.evaluate(source, before_batch, logged, most)
        finally:
            self._is_evaluating = was_evaluating

    def _take_scores(self, scores: dict[str, float]) -> None:
        self.progress.metrics, self.progress.score = scores, self._score_in(scores)
        self._has_new_best |= self.offer_as_best(scores)

    def _score_in(self, scores: dict[str, float]) -> float:
        if (name := self._builder.parts.target.name) not in scores:
            raise unknown("target_loss", name, scores)
        return scores[name]

    def offer_as_best(self, scores: dict[str, float], *, may_tie: bool = False) -> bool:
        """Make the present step the best one, if these scores of it are."""
        progress, score, sign = self.progress, self._score_in(scores), self._builder.parts.target.sign
        is_better = progress.best is None or sign * score < sign * progress.best
        if not (math.isfinite(score) and (is_better or (may_tie and score == progress.best))):
            return False
        progress.best, progress.best_step = score, progress.step
        progress.best_settings = {name: self._builder.parts.settings[name] for name in OF_THE_LINE}
        progress.best_settings["batch_size"] = progress.batch_size or progress.best_settings["batch_size"]
        return True

    def take_new_best(self) -> bool:
        """Whether a transition has found a best model since this was last asked."""
        has_new_best, self._has_new_best = self._has_new_best, False
        return has_new_best

    def set_best(self, score: float | None) -> None:
        """Take a best score from elsewhere; or None, since scores by one target cannot be compared with another's."""
        self.progress.best, self.progress.best_step, self.progress.best_settings = score, -1, {}
        if score is None:
            self.progress.score = None

    def correct_best(self, score: float) -> None:
        """The score of the best model that is kept, where a replay has given a slightly different one."""
        self.progress.best = score

    def set_goal(self, goal: Goal | None, *, is_open: bool) -> None:
        self.progress.goal, self.progress.goal_open = goal, is_open

    def log(self, name: str, value: Any) -> None:
        number, journal = loggable(name, value), self.journal
        if self._is_evaluating and journal.held is not None:
            journal.held.append((name.removeprefix("eval/"), number))
            return
        key = f"eval/{name.removeprefix('eval/')}" if self._is_evaluating else name
        if recording.is_ours(key, self.progress, self.last):
            raise ConfigError(f"nbtrain records {key!r} itself. Log your value under another name.")
        if journal.held is None:
            journal.record_logged(self.progress.step, [(key, number)])
        else:
            journal.held.append((key, number))

    def edit(self, values: dict[str, Any], *, is_between_calls: bool) -> str:
        """Make and record a `set`. Returns a notice, or "".

        An interrupt may have left an epoch's end undone. A rate that is set then is meant for the next step, so it is
        set again once that end has stepped the schedules.
        """
        is_early = is_between_calls and "lr" in values and self._is_at_end_of_epoch()
        note, detail = self.make_edit("set", values), dict(values)
        if "train_data" in edits.of_data(values, self._builder.parts.knobs):
            detail["train_data"] = in_words(values["train_data"])
        self.journal.event(self.progress.step, "set", **detail)
        self._rates_after_epoch += [values["lr"]] if is_early else []
        return note

    def _is_at_end_of_epoch(self) -> bool:
        phase = self.progress.phase
        return phase == "closing" or (phase == "train" and not self._has_batch(self.progress.batch))

    def set_early_rates_again(self, *, is_replay: bool = False) -> None:
        """A replay has this among its edits already."""
        if self._rates_after_epoch and self.progress.phase == "between":
            rates, self._rates_after_epoch = self._rates_after_epoch, []
            for lr in () if is_replay else rates:
                self.make_edit("set", {"lr": lr})

    def skip_batch(self) -> None:
        """Pass over the next step's batches."""
        count = 0
        while self.progress.phase != "closing" and count < self._builder.parts.batches_per_step:
            if not self._has_batch(self.progress.batch + count):
                break
            count += 1
        if not count:
            raise NbtrainError("There is no batch to skip: this epoch's batches are all used.")
        self.make_edit("skip", {"batches": count})
        self.journal.event(self.progress.step, "skip", batches=count)

    def make_edit(self, kind: str, values: dict[str, Any]) -> str:
        progress, parts, note = self.progress, self._builder.parts, ""
        if kind == "skip":
            self.has_failed = False
            progress.batch += values["batches"]
            progress.samples += values["batches"] * ((parts.data.train and parts.data.train.batch_size) or 0)
        else:
            of_data = edits.of_data(values, parts.knobs)
            new = editing_data.edited(of_data, self._builder) if of_data else None  # first, since it may fail
            edits.apply(values, parts)
            if new is not None:
                self.has_failed, note = False, move_to_data(new, self._builder, progress)
            self._builder.follow_model()
        self.record_edit(kind, values)
        return note

    def record_edit(self, kind: str, values: dict[str, Any]) -> None:
        self.journal.edits.append(RecordedEdit(self.progress.step, self.progress.moves, kind, values))

    def follow_batch_size(self, train: Source | None) -> str:
        """Returns a notice, or ""."""
        return "" if self._builder.parts.data.is_missing else follow_batch_size(train, self.progress)

    def state_dict(self) -> dict[str, Any]:
        progress = {name: getattr(self.progress, name) for name in Progress.__slots__}
        return {"progress": progress, "rates_after_epoch": self._rates_after_epoch}

    def load_state_dict(self, state: Mapping[str, Any], last: StepResult | None = None) -> None:
        moves = self.progress.moves
        self.progress, self.last, self._has_new_best = Progress(**deep_copy(state["progress"])), last, False
        self._idle.forget()
        self.has_failed = self.has_failed and self.progress.moves == moves
        early = state.get("rates_after_epoch") or []
        self._rates_after_epoch = [dict(early)] if isinstance(early, dict) else list(early)  # as first released
