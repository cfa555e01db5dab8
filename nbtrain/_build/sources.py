"""Sources of batches from the user's data."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from nbtrain._adapters.lightning.modules import is_data_module, loader_in, set_up
from nbtrain._build.arguments import Arguments
from nbtrain._build.data_edits import DataEdits
from nbtrain._build.parts import Sources
from nbtrain._build.sharing import Sharing
from nbtrain._compat import huggingface
from nbtrain._config import TrainerConfig
from nbtrain._errors import ConfigError
from nbtrain._nested import sketch
from nbtrain._seeding import KeptRandomState, derive, seed_all
from nbtrain._step.objective import Objective
from nbtrain.data._arrays import is_array
from nbtrain.data._choosing import make_source, probe, rebatched
from nbtrain.data._frames import Columns, column_labels, in_column_order
from nbtrain.data._indexed import DatasetSource
from nbtrain.data._sources import NoData, Source
from nbtrain.recipes._base import Recipe, check_first_batches, has_own_passes, has_own_step, users_step


def build_sources(
    given: Arguments,
    settings: TrainerConfig,
    objective: Objective,
    columns: Columns,
    seed: int,
    sharing: Sharing,
    edits: DataEdits,
    train_data: Any,
) -> Sources:
    """The training and evaluation sources, each checked on a batch if one can be had for free.

    `train_data` is that which `edits` names.
    """
    recipe, is_sharded = objective.recipe, sharing.ranks.size > 1
    with KeptRandomState():
        seed_all(derive(seed, "loaders"))
        for data in (train_data, given.eval_data):
            set_up(data, sharing.ranks)
        has_both = given.eval_data is None and is_data_module(given.train_data)
        train = recipe.get_train_dataloader(loader_in(train_data, "train_dataloader"))
        valid = recipe.get_eval_dataloader(
            loader_in(given.train_data if has_both else given.eval_data, "val_dataloader")
        )
    train = rebatched(train, settings.batch_size) if edits.is_rebatched else train
    columns, sources, firsts = columns or column_labels(train) or column_labels(valid), {}, {}
    for_training = {name: settings[name] for name in ("batch_size", "shuffle", "drop_last", "group_by_length")}
    for name, data, options in (("eval_data", valid, {}), ("train_data", train, for_training)):
        if data is not None:
            source = source_for(data, name, given, settings, objective, columns, sharded=is_sharded, **options)
            source.seed = seed if options else derive(seed, "eval data")
            source = sharing.share(source, name, (name, edits.label if options else ""))
            source = sources[name] = _edited(source, edits, settings.batch_size) if options else source
            if (batch := probe(source, name)) is not None:
                is_scored = data is train or (settings.run_eval and type(recipe).eval_step is Recipe.eval_step)
                firsts[name] = batch, source.whole if is_scored else None
    if train is None and settings.max_steps is not None and users_step(recipe) is not None:
        sources["train_data"] = NoData()
        sources["train_data"].stride = sharing.ranks.size
    _check_firsts(objective, firsts, edits)
    extra = {}
    for name, data in _checked_extra(given.extra_eval, valid).items():
        with KeptRandomState():
            seed_all(derive(seed, "loaders"))
            data, called = recipe.get_eval_dataloader(data), f"extra_eval[{name!r}]"
        source = source_for(data, called, given, settings, objective, columns, sharded=is_sharded)
        source.seed = derive(seed, "eval data")
        extra[name] = sharing.share(source, called, called)
        probe(extra[name], called)
    return Sources(sources.get("train_data"), sources.get("eval_data"), columns, extra, edits, firsts=firsts)


def with_other_rows(data: Sources, edits: DataEdits, objective: Objective, batch_size: int) -> Sources:
    """For edits that differ only in what they exclude. No data is read or checked again."""
    train = data.train and _edited(data.train, edits, batch_size)
    _check_firsts(objective, data.firsts, edits)
    return dataclasses.replace(data, train=train, edits=edits)


def _check_firsts(objective: Objective, firsts: Mapping[str, tuple[Any, Any]], edits: DataEdits) -> None:
    """A wrong label may be among the excluded rows."""
    pairs = [
        (batch, None if edits.excluded and name == "train_data" else whole) for name, (batch, whole) in firsts.items()
    ]
    check_first_batches(objective.recipe, objective.criterion, pairs)


def _edited(train: Source, edits: DataEdits, batch_size: int) -> Source:
    if edits.is_rebatched and train.batch_size != batch_size:
        raise ConfigError(
            "The training data makes its own batches, so nbtrain cannot change their size. Give it data with other "
            "batches: set(train_data=...)."
        )
    if not (rows := edits.excluded):
        return train.excluding(()) if train.excluded else train
    if not train.has_rows or train.samples is None:
        raise ConfigError(
            "The training data is a stream or a list of batches, so it has no rows to exclude. Filter it yourself, "
            "and give it to set(train_data=...)."
        )
    if rows[0] < 0 or rows[-1] >= train.samples:
        row = rows[0] if rows[0] < 0 else rows[-1]
        raise ConfigError(f"exclude has row {row}, but the training data's rows are 0 to {train.samples - 1}.")
    train = train.excluding(rows)
    if len(rows) == train.samples or not train.length:
        raise ConfigError(f"exclude leaves no batch of the {train.samples} training samples.")
    return train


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
    source = make_source(
        in_column_order(data, columns, name),
        name,
        # A collate function made for (x, y) samples would fail on the bare inputs that predict() may be given.
        collate_fn=None if is_array(data) and not is_array(given.train_data) else given.collate_fn,
        adapt_collate=functools.partial(huggingface.collate_for, objective.model, has_own_step(objective.recipe)),
        check_finite=settings.check_finite_data,
        keeps_old_rules=objective.keeps_old_rules,
        **{"batch_size": settings.eval_batch_size or settings.batch_size, **options},
    )
    if isinstance(source, DatasetSource) and not (objective.keeps_old_rules or isinstance(data, DataLoader)):
        is_plain = objective.criterion is None and not has_own_passes(objective.recipe)
        source.may_be_sorted = is_plain and huggingface.ignores_padding(
            objective.model, source.fetcher.collate, in_outputs=options.get("in_order", False)
        )
    return source
