"""The progress bar of a terminal, and of a slow rewind that has no panel."""

import sys

from tqdm import tqdm

from nbtrain._control.view import Readout
from nbtrain._ui import kernel


class _Tqdm(tqdm):
    monitor_interval = 0  # no helper thread, which would make forking workers unsafe


class Bar:
    """`stays`: leave the bar on the screen. `delay`: show nothing if the call ends within so many seconds."""

    def __init__(self, readout: Readout, *, stays: bool, delay: float = 0) -> None:
        self.seconds = 0.1 if sys.stderr.isatty() or delay else 10.0  # a log file wants few lines
        self._first, self._delay = readout.step, delay
        self._shown: object = None
        self._bar = _Tqdm(
            file=sys.stderr if stays or kernel.shell() is None else sys.stdout,  # or Jupyter keeps an empty red box
            total=self._total(readout),
            unit="step",
            leave=stays,
            delay=delay,
            mininterval=0,
            miniters=0,
            dynamic_ncols=True,
        )

    def refresh(self, readout: Readout) -> None:
        self._first, shown = min(self._first, readout.step), (readout.step, readout.epoch, readout.state)
        if shown == self._shown and readout.state == "paused":  # or a held run would fill its log
            return
        self._shown = shown
        newest = {key: readout.history[key][-1] for key in readout.history if key == "train/loss" or key[:5] == "eval/"}
        self._bar.total = self._total(readout) or self._bar.total
        self._bar.set_description(
            "rewinding" if readout.state == "rewinding" else f"epoch {readout.epoch}", refresh=False
        )
        self._bar.set_postfix(newest, refresh=False)
        self._bar.update(readout.step - self._first - self._bar.n)

    def write(self, text: str) -> None:
        if self._bar.format_dict["elapsed"] < self._delay:  # tqdm would draw the bar that it is still holding back
            print(text)
        else:
            self._bar.write(text)

    def close(self) -> None:
        self._bar.close()

    def _total(self, readout: Readout) -> int | None:
        return None if readout.last_step is None else readout.last_step - self._first
