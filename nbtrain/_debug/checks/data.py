"""The checks that need no model."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nbtrain._debug.batches import Batch, dense_tensors, inputs_and_target
from nbtrain._debug.checks.lab import CannotCheck, Lab
from nbtrain._debug.findings import Finding, rows_named
from nbtrain.recipes._base import Recipe, taken_by_model

_FAR = 100  # times the size of nearly all other rows


def _columns(batches: list[Batch], *, inputs_only: bool) -> list[list[torch.Tensor]]:
    """For each float tensor of a batch, its rows in every batch."""
    found = []
    for batch in batches:
        tensors = dense_tensors(inputs_and_target(batch.value)[0] if inputs_only else batch.value)
        floats = [t for t in tensors if t.is_floating_point() and t.numel() and batch.axis_in(t) is not None]
        found.append([batch.by_sample(tensor).detach().cpu().float() for tensor in floats])  # type: ignore[union-attr]
    return [list(column) for column in zip(*found, strict=False)]


def _rows(batches: list[Batch]) -> list[Any]:
    return [row for batch in batches for row in batch.rows]


def rows_not_finite(batches: list[Batch]) -> list[Any]:
    columns = [torch.cat([~rows.isfinite().all(1) for rows in own]) for own in _columns(batches, inputs_only=False)]
    flags = torch.stack(columns).any(0).tolist() if columns else []
    return in_order([row for row, is_bad in zip(_rows(batches), flags, strict=False) if is_bad])


def in_order(rows: list[Any]) -> list[Any]:
    return sorted(set(rows)) if all(isinstance(row, int) for row in rows) else rows


def extreme_values(lab: Lab) -> list[Finding]:
    for batches, kind in ((lab.train, ""), (lab.valid, "evaluation ")) if not lab.has_found("non_finite") else ():
        for column in _columns(batches, inputs_only=False):
            sizes = torch.cat([rows.nan_to_num(0, 0, 0).abs().amax(1) for rows in column]).numpy()
            usual = float(np.quantile(sizes[sizes > 0], 0.9)) if (sizes > 0).sum() >= 20 else math.inf
            if rows := in_order([row for row, size in zip(_rows(batches), sizes, strict=False) if size > _FAR * usual]):
                text = f"The data of {kind}{rows_named(rows)} reaches {sizes.max():.3g}, while nine rows in ten stay"
                return [Finding("outlier", f"{text} within {usual:.3g}. Mend, clip or drop those rows.", [], rows)]
    return []


def different_scales(lab: Lab) -> list[Finding]:
    columns = zip(_columns(lab.train, inputs_only=True), _columns(lab.valid, inputs_only=True), strict=False)
    for train, valid in columns:
        (mean, spread, error), (eval_mean, eval_spread, eval_error) = _moments(train), _moments(valid)
        doubt = 5 * math.hypot(error, eval_error)
        is_shifted = abs(mean - eval_mean) > max(0.75 * max(spread, eval_spread), doubt)
        is_stretched = max(spread, eval_spread) > 1.7 * min(spread, eval_spread) and abs(spread - eval_spread) > doubt
        if is_shifted or is_stretched:
            text = (
                f"The training inputs have a mean of {mean:.3g} and a spread of {spread:.3g}, but the "
                f"evaluation inputs {eval_mean:.3g} and {eval_spread:.3g}. Scale both in the same way."
            )
            return [Finding("input_scale", text)]
    return []


def _moments(column: list[torch.Tensor]) -> tuple[float, float, float]:
    """The mean, the spread, and how far either may be off by chance. The largest rows are left out."""
    sums = torch.cat([torch.stack([rows.nanmean(1), rows.square().nanmean(1)], 1) for rows in column]).double()
    sums = sums[sums.isfinite().all(1)]
    if len(sums) < 8:
        return 0.0, 0.0, math.inf
    means, squares = sums[sums[:, 1].argsort()[: math.ceil(0.97 * len(sums))]].T
    spread = float((squares.mean() - means.mean() ** 2).clamp(min=0).sqrt())
    sizes = (squares - 2 * means * means.mean() + means.mean() ** 2).clamp(min=0).sqrt()
    return float(means.mean()), spread, float(max(means.std(), sizes.std())) / math.sqrt(len(means))


def leaks(lab: Lab) -> list[Finding]:
    if not lab.valid:
        raise CannotCheck("there is no evaluation data")
    if lab.is_one_graph:
        raise CannotCheck("a batch cannot be split into samples")
    train, valid = (_inputs(batches, lab.parts.objective.recipe) for batches in (lab.train, lab.valid))
    known = {row.tobytes() for row in train}
    rows = [row for row, values in zip(_rows(lab.valid), valid, strict=True) if values.tobytes() in known]
    read = len(train) / max(len(train), lab.parts.data.train.samples or 0)  # type: ignore[union-attr]
    by_chance = len(valid) * min(1, len(train) * _chance_of_a_match(train))
    if len(rows) < max(2, 0.02 * read * len(valid), 20 * by_chance):
        return []
    some = "" if read == 1 else f" (of which {read:.0%} were read)"
    text = (
        f"{len(rows):,} of {len(valid):,} evaluation samples are also training samples{some}, so the scores are too "
        f"good: evaluation {rows_named(rows := in_order(rows))}. Split the data before you copy or resample any of it."
    )
    return [Finding("leak", text, [], rows)]


def _inputs(batches: list[Batch], recipe: Recipe) -> list[np.ndarray]:
    """Each sample's inputs as one row, without the padding that its batch gave it."""
    found = []
    for batch in batches:
        inputs = taken_by_model(recipe, inputs_and_target(batch.value)[0])
        inputs = inputs["input_ids"] if isinstance(inputs, Mapping) and "input_ids" in inputs else inputs
        if not batch.can_be_split:
            raise CannotCheck("a batch cannot be split into samples")
        tensors = dense_tensors(inputs)
        is_plain = isinstance(inputs, torch.Tensor) and bool(tensors) and batch.axis_in(inputs) is not None
        samples = batch.by_sample(inputs).detach().cpu().float().numpy() if is_plain else None  # type: ignore[union-attr]
        for place in range(batch.size):
            if samples is None:
                parts = [t.detach().cpu().float().numpy().ravel() for t in dense_tensors(batch.pick(inputs, place))]
            else:
                parts = [samples[place]]
            if not parts:
                raise CannotCheck("the inputs are not tensors")
            found.append(np.concatenate([_unpadded(part) for part in parts]))
    return found


def _unpadded(values: np.ndarray) -> np.ndarray:
    if not len(values) or values[-1] != 0:
        return values
    kept = np.flatnonzero(values)
    return values[: kept[-1] + 1 if len(kept) else 0]


def _chance_of_a_match(rows: list[np.ndarray]) -> float:
    """That two different samples are equal, as they often are where inputs take few values."""
    rows, chance = rows[:: len(rows) // 300 + 1], 1.0
    width = max(map(len, rows))
    for column in range(0, width, width // 200 + 1):
        counts = Counter(float(row[column]) if column < len(row) else 0.0 for row in rows)
        chance *= sum(count * (count - 1) for count in counts.values()) / max(1, len(rows) * (len(rows) - 1))
    return chance
