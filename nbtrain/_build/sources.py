"""Sources of batches from the user's data."""

import functools
from typing import Any

from nbtrain._build.arguments import Arguments
from nbtrain._build.parts import Sources
from nbtrain._compat import huggingface
from nbtrain._config import TrainerConfig
from nbtrain._seeding import KeptRandomState, derive, seed_all
from nbtrain._step.objective import Objective
from nbtrain.data._arrays import is_array
from nbtrain.data._choosing import make_source, probe
from nbtrain.data._frames import Columns, column_labels, in_column_order
from nbtrain.data._sources import Source
from nbtrain.recipes._base import Recipe, check_first_batches, has_own_step


def build_sources(
    given: Arguments, settings: TrainerConfig, objective: Objective, columns: Columns, seed: int, ranks: int
) -> Sources:
    """The training and evaluation sources, each checked on a batch if one can be had for free."""
    recipe = objective.recipe
    with KeptRandomState():
        seed_all(derive(seed, "loaders"))
        train, valid = recipe.get_train_dataloader(given.train_data), recipe.get_eval_dataloader(given.eval_data)
    columns, sources, firsts = columns or column_labels(train) or column_labels(valid), {}, []
    for_training = {"batch_size": settings.batch_size, "shuffle": settings.shuffle, "drop_last": settings.drop_last}
    for name, data, options in (("eval_data", valid, {}), ("train_data", train, for_training)):
        if data is not None:
            source = source_for(data, name, given, settings, objective, columns, sharded=ranks > 1, **options)
            source.seed, source.stride, sources[name] = seed, ranks, source
            if (batch := probe(source, name)) is not None:
                is_scored = data is train or (settings.run_eval and type(recipe).eval_step is Recipe.eval_step)
                firsts.append((batch, source.whole if is_scored else None))
    check_first_batches(recipe, objective.criterion, firsts)
    return Sources(sources.get("train_data"), sources.get("eval_data"), columns)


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
