"""The labels that data carries: a frame's columns and index, and an array's mask. None is ever silently dropped."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from nbtrain._errors import DatasetError, some


def is_frame(value: Any) -> bool:
    """Whether this is a table with named columns, of pandas or a library like it."""
    return hasattr(type(value), "to_numpy") and hasattr(type(value), "columns") and not isinstance(value, Dataset)


def _places(data: Any) -> dict[Any, Any]:
    return dict(data) if isinstance(data, Mapping) else dict(enumerate(data if isinstance(data, tuple) else [data]))


def column_labels(data: Any) -> dict[Any, list[Any]]:
    """The columns of each frame in the data, by its position or key."""
    return {place: list(item.columns) for place, item in _places(data).items() if is_frame(item)}


def in_column_order(data: Any, wanted: Mapping[Any, list[Any]], name: str) -> Any:
    """The data with each frame's columns as the training data has them."""
    places, own = _places(data), column_labels(data)
    if is_frame(data) and wanted:  # bare inputs, as for predict
        wanted = {0: next(iter(wanted.values()))}
    differing = [place for place in own if place in wanted and own[place] != wanted[place]]
    if not differing:
        return data
    places |= {place: _selected(places[place], wanted[place], name) for place in differing}
    if isinstance(data, tuple):
        return type(data)(*places.values()) if hasattr(data, "_fields") else tuple(places.values())
    return places if isinstance(data, Mapping) else places[0]


def _selected(frame: Any, wanted: list[Any], name: str) -> Any:
    own = list(frame.columns)
    missing = [label for label in wanted if label not in own]
    if not missing and len(set(own)) == len(own) and len(set(wanted)) == len(wanted):
        return frame[wanted]
    if len(own) == len(wanted) and list(range(len(own))) in (own, wanted):  # one of them has no names to go by
        return frame
    problem = f"lacks the columns {some(map(repr, missing))}" if missing else "has repeated columns in another order"
    raise DatasetError(
        f"{name} {problem}, compared with the training data. Give it the same columns; to go by position, pass "
        "frame.to_numpy()."
    )


def check_indexes(named: Mapping[str, Any]) -> None:
    """Rows are paired by position, so pandas objects must not have the same labels in different orders."""
    indexes = [(label, item.index) for label, item in named.items() if hasattr(item, "iloc")]
    for label, index in indexes[1:]:
        first_label, first = indexes[0]
        if not index.equals(first) and index.isin(first).all() and first.isin(index).all():
            raise DatasetError(
                f"{first_label} and {label} have the same index in different orders, and rows are paired by position. "
                "Align them, as with y.loc[x.index]; if the positions are right, pass y.to_numpy()."
            )


def check_mask(column: Any, label: str) -> None:
    if isinstance(column, np.ma.MaskedArray) and np.ma.is_masked(column):
        row = int(np.argwhere(np.ma.getmaskarray(column))[0][0])
        raise DatasetError(
            f"{label} has a masked value in row {row}, and the mask would be lost. Drop those rows, or choose a value "
            "for them with .filled(value); torch's cross-entropy ignores the label -100."
        )
