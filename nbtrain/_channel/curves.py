"""A history in a file that only grows. Each line of JSON holds what is new."""

import base64
import json
from array import array
from pathlib import Path

import numpy as np

from nbtrain._channel import files
from nbtrain._columns import Column
from nbtrain._history import Event, History


class CurveWriter:
    """Follows one line of a run."""

    def __init__(self, folder: Path) -> None:
        self.name, self.size = files.new_name(".jsonl"), 0
        self._path = files.part(folder, self.name)
        self._written: dict[str, tuple[int, str]] = {}  # each series' length and last value, which `log` may replace
        self._events = 0

    @property
    def is_intact(self) -> bool:
        return self._path.is_file() and self._path.stat().st_size == self.size

    def append(self, history: History) -> None:
        series, written, events = {}, {}, history.events[self._events :]
        for key, values in history.items():
            written[key] = (len(values), repr(values[-1:]))
            if written[key] != (before := self._written.get(key, (0, ""))):
                start = max(0, before[0] - 1)
                steps, numbers = history.steps(key)._from(start), values._from(start)
                series[key] = [start, _text(steps[: len(numbers)], "<u4"), _text(numbers, "<f8")]
        if series or events or not self.size:
            news = {"series": series, "events": [[event.step, event.kind, event.detail] for event in events]}
            line = json.dumps(news, default=str).encode() + b"\n"
            with self._path.open("ab") as file:
                file.write(line)
            self.size, self._written, self._events = self.size + len(line), written, self._events + len(events)


class CurveReader:
    def __init__(self, folder: Path, name: str) -> None:
        self.name, self.history = name, History()
        self._path, self._size = files.part(folder, name), 0

    def read_up_to(self, size: int) -> None:
        if size <= self._size:
            return
        with self._path.open("rb") as file:
            file.seek(self._size)
            while self._size < size:
                self._take(line := file.readline())
                self._size += len(line)

    def _take(self, line: bytes) -> None:
        news = json.loads(line)
        events = [Event(int(step), str(kind), dict(detail)) for step, kind, detail in news["events"]]
        for key, (start, *texts) in news["series"].items():
            steps, values = _numbers(texts[0], "<u4", "I"), _numbers(texts[1], "<f8", "d")
            pair = self.history._series.get(key) or (Column(array("I")), Column(array("d")))
            if len(steps) != len(values) or not 0 <= start <= len(pair[0]):
                raise ValueError(f"{self._path} is damaged")
            pair[0].tail[start:], pair[1].tail[start:] = steps, values
            self.history._series[key] = pair
        self.history.events += events


def _text(numbers: np.ndarray, dtype: str) -> str:
    return base64.b64encode(numbers.astype(dtype).tobytes()).decode()


def _numbers(text: str, dtype: str, typecode: str) -> "array[float]":
    return array(typecode, np.frombuffer(base64.b64decode(text), dtype).astype(typecode).tobytes())
