"""Sources of batches from the user's data."""

import functools
from collections.abc import Mapping
from typing import Any

from nbtrain._build.arguments import Arguments
from nbtrain._build.data_edits import DataEdits
from nbtrain._build.parts import Sources
from nbtrain._compat import huggingface
from nbtrain._compat.lightning.modules import is_data_module, loader_in
from nbtrain._config import TrainerConfig
from nbtrain._errors import ConfigError
from nbtrain._nested import sketch
from nbtrain._seeding import KeptRandomState, derive, seed_all
from nbtrain._step.objective import Objective
from nbtrain.data._arrays import is_array
from nbtrain.data._choosing import make_source, probe, rebatched
from nbtrain.data._frames import Columns, column_labels, in_column_order
from nbtrain.data._sources import Source
from nbtrain.recipes._base import Recipe, check_first_batches, has_own_step


def build_sources(
    given: Arguments,
    settings: TrainerConfig,
    objective: Objective,
    columns: Columns,
    seed: int,
    ranks: int,
    edits: DataEdits,
    train_data: Any,
) -> Sources:
    """The training and evaluation sources, each checked on a batch if one can be had for free.

    `train_data` is that which `edits` names.
    """
    recipe = objective.recipe
    with KeptRandomState():
        seed_all(derive(seed, "loaders"))
        has_both = given.eval_data is None and is_data_module(given.train_data)
        train = recipe.get_train_dataloader(loader_in(train_data, "train_dataloader"))
        valid = recipe.get_eval_dataloader(
            loader_in(given.train_data if has_both else given.eval_data, "val_dataloader")
        )
    train = rebatched(train, settings.batch_size) if edits.is_rebatched else train
    columns, sources, firsts = columns or column_labels(train) or column_labels(valid), {}, []
    for_training = {"batch_size": settings.batch_size, "shuffle": settings.shuffle, "drop_last": settings.drop_last}
    for name, data, options in (("eval_data", valid, {}), ("train_data", train, for_training)):
        if data is not None:
            source = source_for(data, name, given, settings, objective, columns, sharded=ranks > 1, **options)
            source.seed, source.stride, sources[name] = seed, ranks, source
            if options:
                _apply(edits, source, settings.batch_size)
            if (batch := probe(source, name)) is not None:
                is_scored = data is train or (settings.run_eval and type(recipe).eval_step is Recipe.eval_step)
                firsts.append((batch, source.whole if is_scored and not source.excluded else None))
    check_first_batches(recipe, objective.criterion, firsts)
    extra = {}
    for name, data in _checked_extra(given.extra_eval, valid).items():
        with KeptRandomState():
            seed_all(derive(seed, "loaders"))
            data, called = recipe.get_eval_dataloader(data), f"extra_eval[{name!r}]"
        extra[name] = source_for(data, called, given, settings, objective, columns, sharded=ranks > 1)
        probe(extra[name], called)
    return Sources(sources.get("train_data"), sources.get("eval_data"), columns, extra, edits)


def _apply(edits: DataEdits, train: Source, batch_size: int) -> None:
    if edits.is_rebatched and train.batch_size != batch_size:
        raise ConfigError(
            "The training data makes its own batches, so nbtrain cannot change their size. Give it data with other "
            "batches: set(train_data=...)."
        )
    if not (rows := edits.excluded):
        return
    if not train.has_rows or train.samples is None:
        raise ConfigError(
            "The training data is a stream or a list of batches, so it has no rows to exclude. Filter it yourself, "
            "and give it to set(train_data=...)."
        )
    if rows[0] < 0 or rows[-1] >= train.samples:
        row = rows[0] if rows[0] < 0 else rows[-1]
        raise ConfigError(f"exclude has row {row}, but the training data's rows are 0 to {train.samples - 1}.")
    train.exclude(rows)
    if len(rows) == train.samples or not train.length:
        raise ConfigError(f"exclude leaves no batch of the {train.samples} training samples.")


def _checked_extra(given: Any, valid: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"extra_eval is {sketch(given)}; expected a dict of names and data.")
    for name in given or ():
        if not isinstance(name, str) or not name.strip() or "/" in name:
            raise ConfigError(f"The names in extra_eval must be text without '/'; got {name!r}.")
    if given and valid is None:
        raise ConfigError("extra_eval adds to eval_data, and there is none. Pass one of the sets as eval_data.")
    return given or {}


def source_for(
    data: Any,
    name: str,
    given: Arguments,
    settings: TrainerConfig,
    objective: Objective,
    columns: Columns,
    **options: Any,
) -> Source:
    """A source for evaluating or predicting, unless `options` say otherwise."""
    return make_source(
        in_column_order(data, columns, name),
        name,
        # A collate function made for (x, y) samples would fail on the bare inputs that predict() may be given.
        collate_fn=None if is_array(data) and not is_array(given.train_data) else given.collate_fn,
        adapt_collate=functools.partial(huggingface.collate_for, objective.model, has_own_step(objective.recipe)),
        check_finite=settings.check_finite_data,
        **{"batch_size": settings.eval_batch_size or settings.batch_size, **options},
    )
