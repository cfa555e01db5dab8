"""Check `set(batch_size=, train_data=, exclude=)`, and build the parts that it leads to."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from nbtrain._build.builder import Builder
from nbtrain._build.data_edits import DataEdits, in_words, is_like, stem_of
from nbtrain._build.parts import Parts
from nbtrain._build.sources import build_sources
from nbtrain._errors import ConfigError
from nbtrain._nested import sketch


def checked(values: Mapping[str, Any], builder: Builder) -> dict[str, Any]:
    """As plain data, with a label in place of new data. All that is wrong with them is raised now."""
    result, parts = dict(values), builder.parts
    if not values:
        return result
    if parts.data.train is None:
        raise ConfigError("This trainer has no training data to edit. Pass train_data to Trainer.")
    if "batch_size" in values:
        if isinstance(size := values["batch_size"], bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
            raise ConfigError(f"batch_size must be a whole number, 1 or more; got {size!r}.")
        result["batch_size"] = int(size)
    if "exclude" in values:
        result["exclude"] = _checked_rows(values["exclude"])
    if "train_data" in values:
        given, size = dataclasses.replace(builder.given, extra_eval=None), parts.hardware.ranks.size
        common = (given, parts.settings, parts.objective, parts.data.columns, parts.seed, size, DataEdits())
        if (source := build_sources(*common, values["train_data"]).train) is None:
            raise ConfigError("train_data is None; expected the data to go on with.")
        learn_own_label(builder)
        result["train_data"] = builder.shelf.add(values["train_data"], source)
        is_other = source.samples != parts.data.train.samples and not is_like(
            result["train_data"], parts.data.edits.label
        )
        if parts.data.edits.excluded and is_other and "exclude" not in values:
            raise ConfigError(
                "Rows are excluded, but the new data has another length, so their numbers may now mean other samples. "
                "Pass exclude= in the same call: [] for none."
            )
    edited(result, builder)
    builder.bind_recipe()
    return result


def learn_own_label(builder: Builder) -> None:
    """Of the data that the trainer was built with. It is needed only once a run has had other data."""
    if not builder.shelf.built_label and (train := builder.parts.data.train) is not None:
        builder.shelf.built_label = stem_of(train)


def edited(values: Mapping[str, Any], builder: Builder) -> Parts:
    """The parts after an edit with these checked values."""
    edits, config, shelf = builder.parts.data.edits, builder.draft.config.copy(), builder.shelf
    if (label := values.get("train_data")) is not None:
        if not shelf.has(label):
            raise ConfigError(
                f"This trainer has not been given the data that train_data was set to ({in_words(label)})."
            )
        # A new DataLoader brings its own batch size, unless it is the one that a loaded run has been waiting for.
        is_rebatched = edits.is_rebatched and is_like(label, edits.label or shelf.first)
        edits = DataEdits(label, shelf.first or shelf.built_label, edits.excluded, is_rebatched)
    if "batch_size" in values:
        edits, vars(config)["batch_size"] = dataclasses.replace(edits, is_rebatched=True), values["batch_size"]
    if "exclude" in values:
        edits = dataclasses.replace(edits, excluded=tuple(values["exclude"]))
    return builder.rebuilt(config, {"batch_size"}, edits=edits)


def take(parts: Parts, builder: Builder) -> None:
    """The setting `batch_size` follows, and is resumed as if a hook had assigned it."""
    draft, size = builder.draft, parts.settings.batch_size
    if size != builder.parts.settings.batch_size:
        draft.take_edit("batch_size", size)
        parts.objective.conventions.follow_config({"batch_size": size})
    builder.take(parts)


def missing_data(builder: Builder) -> ConfigError:
    size = in_words(builder.parts.data.edits.label or builder.shelf.first)
    return ConfigError(
        f"This run was training on other data ({size}) than this trainer was built with, and files do not hold data. "
        "Give it with set(train_data=...)."
    )


def _checked_rows(given: Any) -> list[int]:
    listed = given.tolist() if hasattr(given, "tolist") else () if given is None else given
    if not isinstance(listed, Iterable) or isinstance(listed, str | bytes | Mapping):
        raise ConfigError(f"exclude is {sketch(given)}; expected a list of row numbers.")
    rows = [row.item() if getattr(row, "shape", None) == () else row for row in listed]
    for row in rows:
        if isinstance(row, bool) or not isinstance(row, numbers.Integral):
            remedy = " Give [sample.index for sample in ...], for samples of the training data: worst(k, train)."
            remedy = (
                remedy
                if hasattr(row, "loss")
                else " For a mask, give mask.nonzero().flatten()." * isinstance(row, bool)
            )
            raise ConfigError(f"exclude takes row numbers; got {row!r}.{remedy}")
    return sorted(set(map(int, rows)))
