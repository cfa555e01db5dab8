"""Turn SIGINT and SIGTERM into a count that the loop reads between steps."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from nbtrain._errors import NbtrainError

_T = TypeVar("_T")
# These modules only pass a call on to the user's code, and leave nothing half done if that code raises.
_GO_BETWEENS = (
    "nbtrain.recipes.",
    "nbtrain._compat.",
    "nbtrain.data._workers",
    "nbtrain.data._lengths",
    "nbtrain._step.shortcuts",
)


def abandonable(function: Callable[..., _T], *arguments: Any) -> _T:
    """Call the user's code, which a second interrupt may abandon. The caller must cope with any exception from it."""
    return function(*arguments)


def _is_abandonable(frame: FrameType | None) -> bool:
    """Whether the user's code is running there under `abandonable`, with no work of ours under way in between."""
    innermost = frame
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("nbtrain.") and (frame is innermost or not module.startswith(_GO_BETWEENS)):
            return frame is not innermost and frame.f_code is abandonable.__code__
        frame = frame.f_back
    return False


class Signals:
    """The process has one handler for each signal, so it has one of these.

    A first interrupt only raises `count`. A later one raises `KeyboardInterrupt` too, but only inside `abandonable`.
    """

    def __init__(self) -> None:
        self.count = 0
        self.terminated = False
        self.is_overdue = False  # a SIGTERM has waited too long for the step's end
        self.has_partners = False  # other ranks would wait for ever for a step that this one has abandoned
        self._calls: list[dict[int, Any]] = []  # for each running call, the handlers that it displaced
        self._watched: dict[int, Any] = {}  # those that background runs displaced
        self._pid = 0

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            self._calls.append(self._install())

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._calls.pop().items():
                signal.signal(number, handler)
            if self.count and not self._calls and not self._watched:  # it came after the call's last look
                if self.take():
                    signal.raise_signal(signal.SIGTERM)
                elif kind is None:
                    signal.raise_signal(signal.SIGINT)

    def watch(self) -> None:
        """Take the signals until `unwatch`, or take them again: an idle kernel resets SIGINT around every message."""
        if threading.current_thread() is threading.main_thread():
            self._watched.update(self._install())

    def unwatch(self) -> None:
        """Give back what `watch` took, unless it has since been taken from us."""
        while self._watched:
            number, handler = self._watched.popitem()
            if self._calls and number not in self._calls[0]:
                self._calls[0][number] = handler
            elif not self._calls and signal.getsignal(number) == self._handle:
                signal.signal(number, handler)

    def _install(self) -> dict[int, Any]:
        if not self._calls and not self._watched:
            self.count, self.terminated = 0, False
        self._pid = os.getpid()
        displaced = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return {n: signal.SIG_DFL if old is None else old for n, old in displaced.items() if old != self._handle}

    def take(self) -> bool:
        """Mark the interrupts so far as dealt with, and say whether one was a SIGTERM."""
        terminated, self.count, self.terminated = self.terminated, 0, False
        return terminated

    def pass_on_termination(self, *, by_default: bool) -> None:
        """Give a SIGTERM that has been dealt with to the handler that we displaced, or to the default action."""
        displaced = (handlers.get(signal.SIGTERM) for handlers in (*self._calls, self._watched))
        previous = next((handler for handler in displaced if handler is not None), signal.SIG_DFL)
        if callable(previous):
            previous(signal.SIGTERM, None)
        elif by_default:
            signal.signal(signal.SIGTERM, previous)
            signal.raise_signal(signal.SIGTERM)

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        """Run a block whole. A signal that arrives in it takes effect after it."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        was_ours = bool(self._calls or self._watched) and signal.getsignal(signal.SIGINT) == self._handle
        if was_ours:  # a running call will read the count
            yield
            return
        received: list[int] = []
        numbers = (signal.SIGINT, signal.SIGTERM)
        previous = {n: signal.signal(n, lambda number, frame: received.append(number)) for n in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            for arrived in dict.fromkeys(received):
                signal.raise_signal(arrived)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked child inherited this handler, but has no loop to read the count
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.count += 1
        self.terminated |= number == signal.SIGTERM
        is_urgent = self.is_overdue if number == signal.SIGTERM else self.count > 1 and not self.has_partners
        if is_urgent and _is_abandonable(frame):
            if self.has_partners:
                raise NbtrainError("The run was stuck here when SIGTERM came.")
            raise KeyboardInterrupt


signals = Signals()
