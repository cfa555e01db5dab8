"""Score the best model again when the loss or the evaluation data has changed, so that later scores compare with it."""

import dataclasses
import math

from nbtrain._driving.engine import Engine
from nbtrain._errors import ConfigError
from nbtrain._folder.lines import Line
from nbtrain._folder.saving import Saving
from nbtrain._objects.attributes import is_of_a_loss
from nbtrain._state.snapshots import Snapshot
from nbtrain._timeline.travel import Travel
from nbtrain._timeline.visiting import NotReproduced, Visits

_ROUNDING = 1e-6  # as a share of a score


@dataclasses.dataclass(frozen=True)
class Rescoring:
    engine: Engine
    saving: Saving
    travel: Travel
    visits: Visits

    def bring_up_to_date(self) -> bool:
        """At a step boundary, score the best model again if its score is out of date. Returns whether it was."""
        loop, parts = self.engine.loop, self.engine.parts
        if (
            loop.progress.best_step < 0
            or loop.judge.is_judged_by_training
            or (terms := loop.judge.terms()) == loop.progress.best_terms
        ):
            return False
        step, old, had_terms = loop.progress.best_step, loop.progress.best or 0.0, bool(loop.progress.best_terms)
        self.saving.best.write_together()
        in_file = self.travel.reach.best_in_file(Line.of(loop.journal), step)
        score = parts.hardware.ranks.gather(self._score(step, in_file))[0]
        if (score is None and not had_terms) or (score is not None and math.isclose(score, old, rel_tol=_ROUNDING)):
            score = old  # a file from before terms were recorded gives no reason to drop its score
        elif score is None:
            self.saving.files.best_file.retire(parts.target.name)
            self.engine.notices.say(
                f"The evaluation has changed, and step {step} cannot be scored again. The best is reset."
            )
        else:
            self.engine.notices.say(
                f"The evaluation has changed, so the best model, of step {step}, was scored again: its "
                f"{parts.target.name} is {score:.4g}, and was {old:.4g}."
            )
        self.engine.editor.make("score", {"best": score, "terms": terms})
        if in_file is not None and score is not None:
            run = in_file.state["run"]
            progress = {**run["progress"], "best": score, "best_terms": terms}
            in_file.state = {**in_file.state, "run": {**run, "progress": progress}}
            self.saving.best.offer(in_file)
        self.saving.best.write_together()
        return True

    def _score(self, step: int, in_file: Snapshot | None) -> float | None:
        """The step's score. None if that step is out of reach, or has no finite score now."""
        travel, loop, builder = self.travel, self.engine.loop, self.engine.builder
        settings = {name: builder.parts.settings[name] for name in ("eval_batches", "run_eval")}
        with self.visits.staying("evaluating") as tour:
            try:
                tour.go(step, "score the best model", start=in_file)
            except (ConfigError, NotReproduced):
                return None
            travel.follower.put_settings(settings)
            for edit in (
                edit
                for edit in tour.line.edits[len(tour.line.before_changes_at(step).edits) :]
                if edit.kind == "change"
            ):
                options = edit.values.get("options", {})
                builder.parts.objective.attributes.assign(
                    {name: pair for name, pair in options.items() if is_of_a_loss(name)}
                )
            score = loop.judge.score_again(self.engine.driver.between_batches, loop.fire)
        return score if math.isfinite(score) else None
