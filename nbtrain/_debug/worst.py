"""The samples that the model gets most wrong."""

import copy
import heapq
from typing import Any

from nbtrain._build.parts import Parts
from nbtrain._debug.batches import Batch, axis_of
from nbtrain._debug.samples import Sample, badness, sample_at
from nbtrain._step.evaluation import BeforeBatch
from nbtrain._step.losses import Tally
from nbtrain._step.outputs import kept_outputs
from nbtrain.data._sources import Source
from nbtrain.recipes import Recipe
from nbtrain.recipes._weighing import as_module


def worst(parts: Parts, source: Source, k: int, before_batch: BeforeBatch) -> list[Sample]:
    kept: list[tuple[float, int, Sample]] = []  # a heap, so that only k samples are ever held
    position = 0
    with parts.evaluator.one_pass(source, before_batch, sharded=False) as each:
        for number, value, size in each:
            rows = source.rows(0, number)
            batch = Batch(value, rows or range(position, position + size))
            batch = batch._replace(axis=axis_of(value, batch.rows, source if rows else None))
            scored = _in_one_pass(parts, batch) or [
                _alone(parts, batch, n, source if rows else None) for n in range(size)
            ]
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
    if not is_plain or type(criterion).__module__ != "torch.nn.modules.loss":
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


def _alone(parts: Parts, batch: Batch, place: int, source: Source | None) -> Scored:
    one = batch.part([place])
    if not batch.can_be_split and source is not None:
        one = one._replace(value=parts.objective.prepare(source.batch_of(list(one.rows))))
    scored, tally = parts.evaluator.score_batch(one.value, 1), Tally()
    tally.add([(losses.values, losses.weight) for losses in scored])
    return tally.means(parts.groups)["loss"] if any(tally.weights.values()) else 0.0, one, 0, scored[0].outputs
