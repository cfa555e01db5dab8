"""Evaluate the run, and decide which step has the best score."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

from nbtrain._build.builder import Builder
from nbtrain._build.settings import OF_THE_LINE
from nbtrain._errors import ConfigError, unknown
from nbtrain._internals import version_of
from nbtrain._loop.journal import Journal, Logged
from nbtrain._loop.progress import Progress
from nbtrain._step import switching
from nbtrain._step.losses import means
from nbtrain.data._sources import Source

Fire = Callable[[str], None]  # calls a hook's listeners


class Judge:
    """It writes the scores in the loop's `Progress`. `BestModel` keeps the weights that have won."""

    def __init__(self, builder: Builder, journal: Journal, progress: Progress) -> None:
        self._builder, self._journal, self.progress = builder, journal, progress
        self.terms: Callable[[], str] = str  # names what a score is now measured with
        self.is_evaluating = False
        self._has_new_best = False

    def follow(self, progress: Progress) -> None:
        """The loop has been given another position."""
        self.progress, self._has_new_best = progress, False

    @property
    def evaluation_batches(self) -> int | None:
        parts = self._builder.parts
        most, sources = parts.settings.eval_batches, [parts.data.valid, *parts.data.extra.values()]
        lengths = [min(filter(None, [source.length, most]), default=None) if source else None for source in sources]
        return None if None in lengths else sum(filter(None, lengths))

    def evaluate(self, before_batch: Callable[[], None], fire: Fire) -> int:
        """The scheduled evaluation. Returns the number of batches that it has passed over."""
        progress, self.is_evaluating, passed_over = self.progress, True, 0
        with self._showing_scored_model(fire) as fire:
            fire("on_eval_start")
            if self._builder.parts.can_evaluate:
                before = self._builder.parts.evaluator.passed_over
                scores = self.own_scores(before_batch, is_scheduled=True)
                passed_over = self._builder.parts.evaluator.passed_over - before
                self._take_evaluation(scores)
            progress.eval_due, progress.evaluated_at = False, progress.step
            progress.moves += 1
            fire("on_eval_end")
        return passed_over

    def _take_evaluation(self, scores: dict[str, float]) -> None:
        parts = self._builder.parts
        if parts.data.valid is not None or parts.settings.target_loss or parts.target.name in scores:
            self._take_score(scores)
            for group in (group for group in parts.groups if group.follows_evaluations):
                group.step_schedule(after_update=False, score=self.progress.score)
        self.progress.metrics = scores
        self._journal.history._record(self.progress.step, "eval/", scores)

    @contextlib.contextmanager
    def _showing_scored_model(self, fire: Fire) -> Iterator[Fire]:
        """Yields what fires the hooks of an evaluation. They see the model in eval mode, with any averaged weights."""
        parts = self._builder.parts
        if parts.objective.keeps_old_rules or not (parts.listeners["on_eval_start"] or parts.listeners["on_eval_end"]):
            yield fire
            return
        averaged = [
            p
            for p in parts.updater.parameters
            if p.requires_grad and (parts.averages or switching.with_modes(parts.groups))
        ]

        def fire_and_check(hook: str) -> None:
            versions = [version_of(parameter) for parameter in averaged]
            fire(hook)
            if versions != [version_of(parameter) for parameter in averaged]:
                raise ConfigError(
                    f"{hook} has changed weights while the model held their averages, so the change would be lost. "
                    "Make it in on_train_epoch_end or on_epoch_end."
                )

        with parts.evaluator.as_scored():
            yield fire_and_check

    @property
    def is_judged_by_training(self) -> bool:
        """Whether the target's mean over a training epoch picks the best model, since no evaluation gives it."""
        parts = self._builder.parts
        is_given = parts.data.valid is not None or parts.settings.target_loss is not None
        return not (parts.evaluates and (is_given or f"eval/{parts.target.name}" in self._journal.history))

    def judge_epoch(self) -> None:
        """Score the epoch by its training means, if no evaluation judges the run."""
        progress, parts = self.progress, self._builder.parts
        if self.is_judged_by_training and progress.sums:
            self._take_score(scores := means(progress.sums, progress.weights, parts.groups))
            progress.metrics = progress.metrics if parts.evaluates else scores

    def own_scores(self, before_batch: Callable[[], None], *, is_scheduled: bool = False) -> dict[str, float]:
        """The run's own evaluation. Nothing is recorded, but a model may remember a scheduled one."""
        parts, scores = self._builder.parts, dict[str, float]()
        most, valid = parts.settings.eval_batches, parts.data.valid
        for name, source in parts.data.extra.items():
            of_set = self.scores_on(source, before_batch, most, is_own=True)
            scores |= {f"{name}/{key}": value for key, value in of_set.items()}
        with self._holding_scores() as logged:
            of_function = parts.evaluator.scores_of_function(logged)
        if valid is not None:
            scores = self.scores_on(valid, before_batch, most, is_own=True, is_scheduled=is_scheduled) | scores
        if doubled := sorted(of_function.keys() & scores.keys()):
            raise ConfigError(f"evaluate= returned {doubled[0]!r}, which the evaluation has already. Use another name.")
        return scores | of_function

    def scores_on(
        self,
        source: Source,
        before_batch: Callable[[], None],
        most: int | None = None,
        *,
        is_own: bool = False,
        is_scheduled: bool = False,
    ) -> dict[str, float]:
        """An evaluation that records nothing. `is_own`: of one of the run's own sets."""
        parts = self._builder.parts
        with self._holding_scores() as logged:
            is_averaged = is_own and parts.objective.keeps_old_rules
            return parts.evaluator.evaluate(
                source, before_batch, logged, most, averages_functions=is_averaged, may_remember=is_scheduled
            )

    @contextlib.contextmanager
    def _holding_scores(self) -> Iterator[Logged]:
        was_evaluating, self.is_evaluating = self.is_evaluating, True
        try:
            with self._journal.holding() as logged:
                yield logged
        finally:
            self.is_evaluating = was_evaluating

    def _take_score(self, scores: dict[str, float]) -> None:
        self.progress.score = self._score_in(scores)
        self._has_new_best |= self.offer_as_best(scores)

    def _score_in(self, scores: dict[str, float]) -> float:
        if (name := self._builder.parts.target.name) not in scores:
            raise unknown("target_loss", name, scores)
        return scores[name]

    def offer_as_best(self, scores: dict[str, float], *, may_tie: bool = False) -> bool:
        """Make the present step the best one, if these scores of it are."""
        progress, score, sign = self.progress, self._score_in(scores), self._builder.parts.target.sign
        terms = self.terms()
        is_better = (
            progress.best is None or sign * score < sign * progress.best or progress.best_terms not in ("", terms)
        )
        if not (math.isfinite(score) and (is_better or (may_tie and score == progress.best))):
            return False
        progress.best, progress.best_step, progress.best_terms = score, progress.step, terms
        at_this_step = itertools.takewhile(lambda edit: edit.step == progress.step, reversed(self._journal.edits))
        progress.best_changes = sum(edit.kind == "change" for edit in at_this_step)
        progress.best_settings = {name: self._builder.parts.settings[name] for name in OF_THE_LINE}
        progress.best_settings["batch_size"] = progress.batch_size or progress.best_settings["batch_size"]
        return True

    def score_again(self, before_batch: Callable[[], None], fire: Fire) -> float:
        """The target's score in an evaluation that has its hooks, and records nothing."""
        with self._holding_scores(), self._showing_scored_model(fire) as fire:
            fire("on_eval_start")
            scores = self.own_scores(before_batch)
            fire("on_eval_end")
        return self._score_in(scores)

    def take_new_score(self, best: float | None, terms: str) -> None:
        """The best model's score on other terms. A plateau schedule must compare with that from now on too."""
        parts = self._builder.parts
        for group in (group for group in parts.groups if group.is_plateau and best != self.progress.best):
            group.scheduler.best = parts.target.sign * math.inf if best is None else best
        if best is None:
            self.set_best(None)
        else:
            self.progress.best, self.progress.best_terms = best, terms

    def take_new_best(self) -> bool:
        """Whether a transition has found a best model since this was last asked."""
        has_new_best, self._has_new_best = self._has_new_best, False
        return has_new_best

    def set_best(self, score: float | None) -> None:
        """Take a best score from elsewhere; or None, since scores by one target cannot be compared with another's."""
        self.progress.best, self.progress.best_step, self.progress.best_settings = score, -1, {}
        self.progress.best_terms = ""
        if score is None:
            self.progress.score = None

    def correct_best(self, score: float) -> None:
        """The score of the best model that is kept, where a replay has given a slightly different one."""
        self.progress.best = score
