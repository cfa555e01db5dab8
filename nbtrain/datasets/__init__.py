"""Small data sets that need no download."""

import gzip as _gzip
from importlib import resources as _resources

import numpy as _np
import torch as _torch

__all__ = ["digits", "spirals"]

_Pair = tuple[_torch.Tensor, _torch.Tensor]


def digits() -> tuple[_Pair, _Pair]:
    """1,797 handwritten digits of 8x8 pixels, as `(x, y)` pairs for training (1,437) and validation (360).

    `x` is float32 of shape (n, 64) in [0, 1]; `y` is int64 of shape (n,). The split is fixed and stratified.

    The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
    Repository), under CC BY 4.0.

    Examples:
        >>> train, valid = digits()
    """
    text = _gzip.decompress(_resources.files(__name__).joinpath("digits.csv.gz").read_bytes()).decode()
    table = _torch.from_numpy(_np.loadtxt(text.splitlines(), delimiter=",", dtype=_np.int64))
    return _split(table[:, :64].to(_torch.float32) / 16, table[:, 64])


def spirals(samples: int = 1000, noise: float = 0.03) -> tuple[_Pair, _Pair]:
    """Two interleaved spirals in the plane, as `(x, y)` pairs for training (80%) and validation (20%).

    `x` is float32 of shape (n, 2), roughly in [-1, 1]; `y` is 0 or 1. Every call gives the same points.
    """
    y = _np.arange(samples, dtype=_np.int64) % 2
    radius = _np.linspace(0.1, 1, samples)
    angle = 3 * _np.pi * radius + _np.pi * y
    jitter = noise * _np.random.RandomState(0).standard_normal((samples, 2))
    x = radius[:, None] * _np.stack([_np.cos(angle), _np.sin(angle)], axis=1) + jitter
    return _split(_torch.from_numpy(x).float(), _torch.from_numpy(y))


def _split(x: _torch.Tensor, y: _torch.Tensor) -> tuple[_Pair, _Pair]:
    """Hold out every fifth sample of each class."""
    held_out = _torch.zeros(len(y), dtype=_torch.bool)
    held_out[y.argsort(stable=True)[::5]] = True
    return (x[~held_out], y[~held_out]), (x[held_out], y[held_out])
