"""The samples that the model gets most wrong."""

import contextlib
import copy
import heapq
import math
from typing import Any

from nbtrain._build.parts import Parts
from nbtrain._debug.batches import Batch, axis_of
from nbtrain._debug.bench import Bench
from nbtrain._debug.samples import SCORED_ALONE, Sample, badness, can_make_up, sample_at, without_empty
from nbtrain._debug.tracing.shares import SampleLosses
from nbtrain._nested import is_torchs_loss
from nbtrain._notices import Notices
from nbtrain._step.evaluation import BeforeBatch
from nbtrain._step.losses import Losses, Tally
from nbtrain._step.outputs import kept_outputs, on_cpu
from nbtrain.data._sources import Source
from nbtrain.recipes import Recipe
from nbtrain.recipes._weighing import as_module


def worst(parts: Parts, source: Source, k: int, before_batch: BeforeBatch, notices: Notices) -> list[Sample]:
    kept: list[tuple[float, int, Sample]] = []  # a heap, so that only k samples are ever held
    position, scorer = 0, _Scorer(parts, notices)
    with parts.evaluator.one_pass(source, before_batch, sharded=False) as each:
        for number, value, size in each:
            rows = source.rows(0, number)
            batch = Batch(value, rows or range(position, position + size))
            batch = batch._replace(axis=axis_of(value, batch.rows, source if rows else None))
            scored = _in_one_pass(parts, batch) or scorer.score(batch, source if rows else None)
            for place, (loss, own, own_place, outputs) in enumerate(scored):
                if k and (len(kept) < k or badness(loss) > kept[0][0]):
                    sample = sample_at(own, own_place, loss, own.pick(kept_outputs(outputs), own_place))
                    add = heapq.heappush if len(kept) < k else heapq.heapreplace
                    add(kept, (badness(loss), -position - place, sample))
            position += size
    return [sample for _, _, sample in sorted(kept, key=lambda entry: entry[:2], reverse=True)]


Scored = tuple[float, Batch, int, Any]  # a sample's loss, a batch that has it, its place there, and the outputs


def _in_one_pass(parts: Parts, batch: Batch) -> list[Scored]:
    """Nothing, unless the step is the plain one with a loss of torch's."""
    kind = type(parts.objective.recipe)
    is_plain = kind.train_step is Recipe.train_step and kind.eval_step is Recipe.eval_step
    criterion = copy.copy(as_module(parts.objective.criterion))
    if not is_plain or not is_torchs_loss(criterion):
        return []
    criterion.reduction = "none"  # a mean over one sample would cancel its class's weight
    outputs = parts.evaluator.score_batch(batch.value, batch.size)[0].outputs
    outputs, targets = parts.objective.metric_inputs(batch.value, outputs)
    if (losses := batch.by_sample(criterion(outputs, targets))) is None or not batch.can_be_split:
        return []
    counted: Any = losses.shape[1]
    if hasattr(criterion, "ignore_index") and not targets.is_floating_point():
        counted = batch.by_sample(targets != criterion.ignore_index).sum(1).clamp(min=1)  # type: ignore[union-attr]
    return [(loss, batch, place, outputs) for place, loss in enumerate((losses.sum(1) / counted).tolist())]


class _Scorer:
    """Scores each sample alone, unless the first batch shows that the loss compares samples with each other."""

    def __init__(self, parts: Parts, notices: Notices) -> None:
        self._parts, self._notices = parts, notices
        self._is_decided = self._needs_the_batch = False

    def score(self, batch: Batch, source: Source | None) -> list[Scored]:
        parts = self._parts
        if self._needs_the_batch and (scored := _within_batch(parts, batch)):
            return scored
        try:
            alone = [_alone(parts, batch, place, source) for place in range(batch.size)]
        except Exception:  # the model may take batches of only one size
            if not (scored := _within_batch(parts, batch)):
                raise
            return scored
        losses = [loss for loss, *_ in alone]
        if batch.size == 1 or (self._is_decided and not any(map(math.isnan, losses))):
            return alone
        whole = _loss_of(parts, parts.evaluator.score_batch(batch.value, batch.size))
        alone = [(loss, *one[1:]) for loss, one in zip(without_empty(losses, whole), alone, strict=True)]
        was_decided, self._is_decided = self._is_decided, True
        if was_decided or can_make_up(losses, whole):
            return alone
        if scored := _within_batch(parts, batch):
            self._needs_the_batch = True
            return scored
        self._notices.once(SCORED_ALONE)
        return alone


def _within_batch(parts: Parts, batch: Batch) -> list[Scored]:
    """Nothing, unless the loss is made of one value for each sample."""
    with contextlib.suppress(Exception):  # a step for evaluation need not work with gradients on
        outputs = on_cpu(Bench(parts).look(batch, [shares := SampleLosses()], training=False).outputs)
        if shares.is_certain and shares.losses:
            return [(loss, batch, place, outputs) for place, loss in enumerate(shares.losses)]
    return []


def _alone(parts: Parts, batch: Batch, place: int, source: Source | None) -> Scored:
    one = batch.part([place])
    if not batch.can_be_split and source is not None:
        one = one._replace(value=parts.objective.prepare(source.batch_of(list(one.rows))))
    scored = parts.evaluator.score_batch(one.value, 1)
    return _loss_of(parts, scored), one, 0, scored[0].outputs


def _loss_of(parts: Parts, scored: list[Losses]) -> float:
    tally = Tally()
    tally.add([(losses.values, losses.weight) for losses in scored])
    return tally.means(parts.groups)["loss"] if any(tally.weights.values()) else 0.0
