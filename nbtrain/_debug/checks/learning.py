"""What has come of training so far."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nbtrain._debug import causes
from nbtrain._debug.checks.lab import CannotCheck, Lab
from nbtrain._debug.checks.losses import WITH_TARGETS
from nbtrain._debug.findings import Finding
from nbtrain._debug.tracing.tracer import Op, Watcher
from nbtrain._history import History
from nbtrain.recipes._base import has_own_step

_FEWEST_SAMPLES, _FEWEST_UNUSUAL, _SHUFFLES = 100, 20, 40
_MOST_VALUES = 2**22
Scoring = tuple[Callable[[Any, Any], Any], torch.Tensor, torch.Tensor]  # a loss, its outputs and its targets


class _FirstLoss(Watcher):
    scoring: Scoring | None = None

    def before(self, op: Op) -> None:
        if self.scoring is None and op.name in WITH_TARGETS and len(op.inputs) > 1:
            outputs, targets = map(self.tracer.past, op.inputs[:2])
            if outputs.has_weights and targets.has_data and not targets.has_weights and len(op.args) == 2:
                options = {**op.kwargs, "reduction": "mean"}
                self.scoring = functools.partial(op.function, **options), op.inputs[0].detach(), op.inputs[1].detach()


def signal(lab: Lab) -> list[Finding]:
    """A model that uses its input does worse when outputs are scored against other samples' targets."""
    lab.need_passes()
    progress = lab.loop.progress
    if progress.step < 100 and (progress.epoch < 3 or progress.step < 30):
        raise CannotCheck("it has hardly trained yet")
    is_held_out = sum(batch.size for batch in lab.valid) >= _FEWEST_SAMPLES
    loss, outputs, targets = _scoring(lab, is_held_out)
    rows = targets.reshape(len(targets), -1)
    unusual = int((rows != rows.median(0).values).any(1).sum())
    if len(targets) < _FEWEST_SAMPLES // 2 or unusual < _FEWEST_UNUSUAL:
        raise CannotCheck("too few different samples could be scored")
    generator = torch.Generator().manual_seed(0)
    orders = (torch.randperm(len(targets), generator=generator).to(targets.device) for _ in range(_SHUFFLES))
    with torch.no_grad():
        true, shuffled = float(loss(outputs, targets)), np.array([float(loss(outputs, targets[o])) for o in orders])
    if not math.isfinite(true) or shuffled.mean() - true > max(2.5 * shuffled.std(), 1e-3 * abs(true)):
        return []
    if _is_still_falling(lab.loop.journal.history):
        raise CannotCheck("the loss is still falling")
    text = (
        f"After {progress.step:,} steps the {'evaluation' if is_held_out else 'training'} loss is {true:.3g}, and with "
        f"the targets shuffled it is {shuffled.mean():.3g}, so the model has learnt nothing from the input. Check that "
        "inputs and targets are in the same order and that the input reaches the output; then try another rate."
    )
    return [Finding("no_signal", text)]


def _is_still_falling(history: History) -> bool:
    """A model learns the mean of its targets first. One that only learns its samples by heart scores no better."""
    losses, scores = np.asarray(history["train/loss"]), history["eval/loss"][-2:]
    before, now = np.array_split(losses[len(losses) // 2 :], 2)
    fall, noise = before.mean() - now.mean(), 2 * now.std() * math.sqrt(2 / max(1, len(now)))
    if len(scores) == 2:
        return scores[1] < scores[0] - 0.02 * abs(scores[0]) and fall > 0.02 * abs(now.mean())
    return fall > max(noise, 0.02 * abs(now.mean()))


def _scoring(lab: Lab, is_held_out: bool) -> Scoring:
    objective, found = lab.parts.objective, list[Scoring]()
    for batch in lab.some(lab.valid if is_held_out else lab.train, seconds=3):
        losses = lab.bench.look(batch, [first := _FirstLoss()], training=False)
        if first.scoring is None and callable(objective.criterion) and not has_own_step(objective.recipe):
            outputs, targets = objective.metric_inputs(batch.value, losses.outputs)
            if torch.is_tensor(outputs) and torch.is_tensor(targets) and "loss" in losses.values:
                first.scoring = objective.criterion, outputs.detach(), targets
        if first.scoring is None or len(lab.parts.groups) > 1 or not first.scoring[2].dim():
            raise CannotCheck("the loss takes no targets that we know of")
        if not found or first.scoring[1].shape[1:] == found[0][1].shape[1:]:
            found.append(first.scoring)
        if sum(own[1].numel() for own in found) > _MOST_VALUES:
            break
    return found[0][0], torch.cat([own[1] for own in found]), torch.cat([own[2] for own in found])


def divergence(lab: Lab) -> list[Finding]:
    history = lab.loop.journal.history
    if len(history["train/loss"]) < 3:
        raise CannotCheck("it has hardly trained yet")
    before, now = causes.Before(history), float(np.median(history["train/loss"][-5:]))
    margin = 1 if len(lab.parts.groups) == 1 else 10  # the losses of rivals swing widely
    is_worse = before.is_much_worse(now) and now > before.first + abs(before.first) * margin
    return [causes.diverging(before, lab.loop.progress.step + 1, now)] * (is_worse and not lab.has_found("diverging"))
