"""Callbacks that pause, save, stop, show and log; and `Callback`, the base for your own."""

from nbtrain.callbacks._base import Callback
from nbtrain.callbacks._control import Checkpoint, EarlyStopping, PauseAt, PauseWhen
from nbtrain.callbacks._ema import EMA
from nbtrain.callbacks._layer_stats import LayerStats
from nbtrain.callbacks._preview import Preview
from nbtrain.callbacks._report import Report
from nbtrain.callbacks._tensorboard import TensorBoard

__all__ = [
    "EMA",
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "LayerStats",
    "PauseAt",
    "PauseWhen",
    "Preview",
    "Report",
    "TensorBoard",
]
