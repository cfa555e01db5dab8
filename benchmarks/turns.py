"""Long jobs that take turns in small pieces, so that all meet the same machine. Linux only.

Each job has a process of its own, so that its memory can be told. It calls `Turns.offer` often.
"""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Figures = dict[str, float]
_WAITING, _FINISHED = "<waiting>", "<finished>"
_SHORTEST_TURN = 0.25  # seconds, so that a job's caches are warm for most of it


class Turns:
    """In a job's process. Its clocks stand still while it waits, also those by which nbtrain paces its saves."""

    def __init__(self) -> None:
        self._real, self._waited, self._resumed = time.monotonic, 0.0, 0.0
        self.finished: dict[str, Figures] = {}  # by the jobs' names
        time.monotonic = time.perf_counter = lambda: self._real() - self._waited

    def offer(self) -> None:
        if self._real() - self._resumed >= _SHORTEST_TURN:
            self.wait()

    def wait(self) -> None:
        began = self._real()
        print(_WAITING, flush=True)
        self.finished, self._resumed = json.loads(input()), self._real()
        self._waited += self._resumed - began

    def finish(self, figures: Figures) -> None:
        print(_FINISHED + json.dumps(figures))


def in_turns(jobs: Mapping[str, Sequence[str]]) -> dict[str, Figures]:
    """Run Python with each job's arguments. Returns what each gave to `Turns.finish`."""
    finished: dict[str, Figures] = {}

    def await_end_of_turn(name: str) -> None:
        line = next((line for line in processes[name].stdout or () if _WAITING in line or _FINISHED in line), None)
        if line is None:
            raise SystemExit(f"This job has failed: python {' '.join(map(repr, jobs[name]))}")
        if _FINISHED in line:
            finished[name] = json.loads(line.partition(_FINISHED)[2])
            processes[name].wait()
        os.sync()  # so that what one has left unwritten does not slow another

    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    processes = {name: subprocess.Popen([sys.executable, *arguments], **pipes) for name, arguments in jobs.items()}
    for name in jobs:
        await_end_of_turn(name)
    while running := [name for name in jobs if name not in finished]:
        for name in running:
            print(json.dumps(finished), file=processes[name].stdin, flush=True)
            await_end_of_turn(name)
    return finished


def watch_memory() -> Callable[[], Figures]:
    """The function gives this process's peaks in bytes.

    Pages that are mapped from a file count only in "all": the system takes those back whenever it needs them.
    """
    peaks = {"own": 0.0, "all": 0.0}

    def look() -> Figures:
        status = Path("/proc/self/status").read_text()
        for key, field in (("own", "RssAnon"), ("all", "VmHWM")):
            peaks[key] = max(peaks[key], int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024)
        return peaks

    def watch() -> None:
        while look():
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    return look
