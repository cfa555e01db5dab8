"""Arrays, tensors and frames in memory, checked and held without a copy where that is possible."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from nbtrain._errors import DatasetError
from nbtrain._nested import comes_from
from nbtrain.data._frames import check_indexes, check_mask, is_frame

_CHUNK = 2**22  # values checked at a time, so that the check needs little memory


def is_array(value: Any) -> bool:
    """Whether this is a tensor, a NumPy array, or a pandas frame or series."""
    is_pandas = hasattr(value, "to_numpy") and hasattr(value, "iloc")
    return isinstance(value, torch.Tensor | np.ndarray) or is_pandas or is_frame(value) or _is_sparse_matrix(value)


def _is_sparse_matrix(value: Any) -> bool:
    return hasattr(value, "toarray") and comes_from(value, "scipy")


def is_arrays(data: Any) -> bool:
    """Whether this is one array or a tuple or dict of columns, as opposed to a collection of batches."""
    if isinstance(data, tuple):
        return any(map(is_array, data)) or all(map(_is_numbers, data))
    return is_array(data) or isinstance(data, Mapping)


def _is_numbers(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, int | float)


class Arrays:
    """Columns of equal length. It is also a map-style dataset."""

    def __init__(self, data: Any, name: str, *, check_finite: bool) -> None:
        self._pack: Callable[[list[Any]], Any]
        if isinstance(data, Mapping):
            keys = list(data)
            named = {f"{name}[{key!r}]": data[key] for key in keys}
            self._pack = lambda columns: dict(zip(keys, columns, strict=True))
        elif isinstance(data, tuple):
            named = {f"{name}[{index}]": column for index, column in enumerate(data)}
            self._pack = (lambda columns: type(data)(*columns)) if hasattr(data, "_fields") else tuple
        else:
            named = {name: data}
            self._pack = lambda columns: columns[0]
        self.columns = [_tensor(column, label) for label, column in named.items()]
        lengths = {label: len(column) for label, column in zip(named, self.columns, strict=True)}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{label} has {length}" for label, length in lengths.items())
            raise DatasetError(f"The arrays must have one row for each sample, but their lengths differ: {listed}.")
        check_indexes(named)
        self.whole = self._pack(self.columns)
        if check_finite:
            for label, column in zip(named, self.columns, strict=True):
                _check_finite(column, label)

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def __getitem__(self, index: int) -> Any:
        return self._pack([column[index] for column in self.columns])

    def gather(self, rows: torch.Tensor) -> Any:
        """These rows as a batch. It is always a copy, so that a model that works in place cannot spoil the data."""
        return self._pack([c.index_select(0, rows) if c.is_cpu else _on_device(c, rows) for c in self.columns])


def _on_device(column: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return column.index_select(0, rows.to(column.device, non_blocking=column.is_cuda))


class _Converted:
    """An array that torch cannot index as it is. It may be larger than memory, so it is converted batch by batch."""

    is_cpu, is_sparse = True, False

    def __init__(self, array: np.ndarray, dtype: Any) -> None:
        self._array, self._dtype = array, dtype

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: Any) -> torch.Tensor:
        return torch.from_numpy(np.array(self._array[rows], dtype=self._dtype, order="C"))

    def index_select(self, axis: int, rows: torch.Tensor) -> torch.Tensor:
        return self[rows.numpy()]


def _tensor(column: Any, label: str) -> Any:
    if not isinstance(column, torch.Tensor):
        column = _numbers(column, label)
    if column.ndim == 0:
        raise DatasetError(f"{label} is a single value; expected an array with one row for each sample.")
    if isinstance(column, np.ndarray):
        return _from_numpy(column)
    return column.detach() if column.layout is torch.strided else column.detach().to_sparse_coo()


def _numbers(column: Any, label: str) -> np.ndarray:
    check_mask(column, label)
    if _is_sparse_matrix(column):
        raise DatasetError(
            f"{label} is a SciPy sparse matrix, which torch cannot take. Pass its .toarray(); if that is too large, "
            "pass a Dataset that makes each row dense."
        )
    try:
        array = column.to_numpy() if hasattr(column, "to_numpy") else np.asarray(column)
    except (ValueError, TypeError, RuntimeError) as error:
        if "inhomogeneous" not in str(error):
            raise DatasetError(f"{label} cannot be made an array: {error}") from error
        raise DatasetError(
            f"{label} has rows of different lengths. Pass a list of samples with collate_fn=nbtrain.data.pad_collate."
        ) from error
    if array.dtype.kind in "biufc":
        return array
    what = f"values of type {array.dtype}"
    if hasattr(column, "iloc"):  # a frame that mixes bool and float, or has nullable columns, gives objects
        kinds = column.dtypes.items() if column.ndim == 2 else [(column.name, column.dtype)]
        others = [key for key, kind in kinds if kind.kind not in "biuf"]
        if not others:
            return column.to_numpy(dtype=float, na_value=np.nan)
        what = f"the non-numeric columns {others}"
    raise DatasetError(f"{label} has {what}; expected numbers. Encode them, or pass a Dataset.")


def _from_numpy(array: np.ndarray) -> Any:
    if array.dtype.kind == "u" and array.itemsize > 1:
        return _Converted(array, np.int64)
    if array.dtype == np.longdouble:
        return _Converted(array, np.float64)
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return _Converted(array, array.dtype.newbyteorder("="))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of a read-only array, but we never write to it
        return torch.from_numpy(array)


def _check_finite(column: Any, label: str) -> None:
    if column.is_sparse or not len(column):
        return
    first = column[0]
    if not (first.is_floating_point() or first.is_complex()) or first.numel() == 0:
        return
    rows = max(1, _CHUNK // first.numel())
    for start in range(0, len(column), rows):
        chunk = column[start : start + rows]
        if not chunk.isfinite().all():
            where = (~chunk.isfinite()).nonzero()[0].tolist()
            raise DatasetError(
                f"{label} has {chunk[tuple(where)].item()} in row {start + where[0]}. Fix or drop that row; "
                "if your model expects such values, pass check_finite_data=False."
            )
