"""The samples that the model gets most wrong."""

import copy
import heapq
import math
from dataclasses import dataclass
from typing import Any

import torch

from nbtrain._build.parts import Parts
from nbtrain._errors import DatasetError
from nbtrain._nested import deep_copy, rows_of
from nbtrain._step.evaluation import BeforeBatch
from nbtrain._step.losses import Tally
from nbtrain._step.outputs import kept_outputs
from nbtrain.data._sources import Source
from nbtrain.recipes import Recipe
from nbtrain.recipes._calling import split
from nbtrain.recipes._weighing import as_module


@dataclass(repr=False, eq=False)
class Sample:
    """One sample and its own loss. `index` is its place in the dataset or, for an iterable, in the stream."""

    index: Any
    loss: float
    input: Any
    output: Any
    target: Any

    def __repr__(self) -> str:
        is_number = isinstance(self.target, torch.Tensor) and self.target.numel() == 1
        target = f", target={self.target.item():.4g}" if is_number else ""
        return f"Sample(index={self.index}, loss={self.loss:.4g}{target})"


def worst(parts: Parts, source: Source, k: int, before_batch: BeforeBatch) -> list[Sample]:
    kept: list[tuple[float, int, Sample]] = []  # a heap, so that only k samples are ever held
    position = 0
    with parts.evaluator.one_pass(source, before_batch, sharded=False) as each:
        for number, batch, size in each:
            rows = source.rows(0, number) or range(position, position + size)
            for row, (loss, outputs) in enumerate(_each_alone(parts, batch, size)):
                rank = math.inf if math.isnan(loss) else loss
                if k and (len(kept) < k or rank > kept[0][0]):
                    inputs, target = _input_and_target(rows_of(batch, size, row))
                    sample = Sample(rows[row], loss, *deep_copy([inputs, rows_of(kept_outputs(outputs), 1, 0), target]))
                    (heapq.heappush if len(kept) < k else heapq.heapreplace)(kept, (rank, -position - row, sample))
            position += size
    return [sample for _, _, sample in sorted(kept, key=lambda entry: entry[:2], reverse=True)]


def _each_alone(parts: Parts, batch: Any, size: int) -> list[tuple[float, Any]]:
    """Each sample's loss, and its outputs as a batch of one."""
    kind = type(parts.objective.recipe)
    is_plain = kind.train_step is Recipe.train_step and kind.eval_step is Recipe.eval_step
    criterion = copy.copy(as_module(parts.objective.criterion))
    if is_plain and type(criterion).__module__ == "torch.nn.modules.loss":  # one forward pass serves them all
        criterion.reduction = "none"  # a mean over one sample would cancel its class's weight
        outputs, targets = parts.objective.metric_inputs(batch, parts.evaluator.score_batch(batch, size)[0].outputs)
        losses = criterion(outputs, targets).reshape(size, -1)
        counted = losses.shape[1]
        if hasattr(criterion, "ignore_index") and not targets.is_floating_point():
            counted = (targets != criterion.ignore_index).reshape(size, -1).sum(1).clamp(min=1)
        return list(zip((losses.sum(1) / counted).tolist(), outputs.split(1), strict=True))
    results = []
    for row in range(size):
        scored, tally = parts.evaluator.score_batch(rows_of(batch, size, slice(row, row + 1)), 1), Tally()
        tally.add([(losses.values, losses.weight) for losses in scored])
        results.append((tally.means(parts.groups)["loss"] if any(tally.weights.values()) else 0.0, scored[0].outputs))
    return results


def _input_and_target(sample: Any) -> tuple[Any, Any]:
    try:
        inputs, target = split(sample)
    except DatasetError:
        return sample, None
    return inputs[0] if isinstance(inputs, tuple) and len(inputs) == 1 else inputs, target
