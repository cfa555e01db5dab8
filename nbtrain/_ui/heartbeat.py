"""A thread that keeps panels alive while the main thread is inside a long step. It never touches a model."""

import contextlib
import threading
import time
from collections.abc import Callable

from nbtrain._ui import kernel

_SECONDS = 0.1


class _Heartbeat:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._beats: list[Callable[[], None]] = []
        self._blocks = 0
        self._is_running = False

    def add(self, beat: Callable[[], None], *, blocks: bool) -> None:
        """`blocks`: until `remove`, the main thread will not return to the kernel, so its messages are ours to take."""
        with self._lock:
            self._beats.append(beat)
            self._blocks += blocks and _is_main()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="nbtrain-heartbeat", daemon=True).start()

    def remove(self, beat: Callable[[], None], *, blocks: bool) -> None:
        with self._lock:
            self._beats.remove(beat)
            self._blocks -= blocks and _is_main()

    def _run(self) -> None:
        while True:
            time.sleep(_SECONDS)
            with self._lock:
                if not self._beats:
                    self._is_running = False
                    return
                kernel.in_cell_context(self._beat)

    def _beat(self) -> None:
        if self._blocks:
            with contextlib.suppress(Exception):
                kernel.tap.drain_for_panels()
        for beat in dict.fromkeys(self._beats):
            with contextlib.suppress(Exception):  # it may have met the run in mid-change, and will try again
                beat()


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


heartbeat = _Heartbeat()
