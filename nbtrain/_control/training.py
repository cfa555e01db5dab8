"""Train for a call, blocking or in the background: the driver's script for that, and what surrounds it."""

import dataclasses
import functools
import math
import time
import traceback
from collections.abc import Callable

from nbtrain._build.builder import Builder
from nbtrain._control.activity import Activity, Call
from nbtrain._control.background import SLICE_SECONDS, Background
from nbtrain._control.calls import Calls
from nbtrain._control.commands import End, Inbox
from nbtrain._control.driver import Driver, Next
from nbtrain._control.requests import Requests
from nbtrain._errors import TrainingInterrupted
from nbtrain._loop.dispatcher import Dispatcher
from nbtrain._loop.loop import Loop
from nbtrain._nested import unwrap
from nbtrain._results import RunResult
from nbtrain._signals import signals
from nbtrain._store.snapshots import Snapshots

ObeyClick = Callable[[], bool]  # carries out the oldest click; False if there is none
_FINISHED = End("finished")


@dataclasses.dataclass(eq=False)
class Training:
    builder: Builder
    loop: Loop
    dispatcher: Dispatcher
    snapshots: Snapshots
    requests: Requests
    calls: Calls
    activity: Activity
    inbox: Inbox
    driver: Driver
    background: Background | None = None

    def run(self, call: Call, obey_click: ObeyClick) -> RunResult:
        with self.requests.working(call):
            try:
                self.calls.begin(call)
                return self.calls.conclude(call, self._drive(call, math.inf, obey_click) or _FINISHED)
            except BaseException as error:
                self._fail(call, error)
                raise

    def start(self, call: Call, obey_click: ObeyClick, submit: Callable[[End], object]) -> None:
        """`submit`: how another trainer may end this run."""
        with self.requests.working(call):
            self.calls.begin(call)
        model = unwrap(self.builder.parts.objective.model)
        self.background = Background(model, functools.partial(self._train_a_slice, call, obey_click), submit)

    def end_background(self, ending: End) -> None:
        """End a background run now, between two slices."""
        if (call := self.activity.background_call) is not None:
            self._leave_background()
            with self.requests.working(call):
                try:
                    self.calls.conclude(call, ending)
                except BaseException as error:
                    self._fail(call, error)
                    raise

    def _decide(self, deadline: float, obey_click: ObeyClick, call: Call) -> End | Next:
        """The driver's script."""
        loop = self.loop
        if self.requests.serve_collected():
            return Next.ASK_AGAIN  # an on_checkpoint hook may have asked for more
        ending, progress = call.ending, loop.progress
        if ending is not None and ending.status == "interrupted":
            return ending
        if (is_settled := loop.is_settled()) or call.is_halted:
            is_done = is_settled and call.is_reached(progress)
            if is_done and (ending is None or (ending.status, call.kind) == ("paused", "fit")):
                return _FINISHED
            if ending is not None:
                return ending
            if (self.inbox and obey_click()) or (call.is_held and self._hold(call)):
                return Next.ASK_AGAIN if call.is_open else Next.YIELD  # a click may have taken over
            if call.is_background and time.monotonic() >= deadline:
                return Next.YIELD
            if is_settled and progress.phase == "train":
                self.snapshots.consider()
        self.requests.before_transition()
        return Next.ADVANCE

    def _hold(self, call: Call) -> bool:
        """Let a moment of a held call pass. False while the Step or Epoch button lets it go on."""
        if call.burst is not None:
            if self.loop.progress.done(call.burst[0]) < call.burst[1]:
                return False
            call.burst = None
            self.driver.view.changed()
        self.driver.view.wait()
        self.loop.restart_clock()
        return True

    def _drive(self, call: Call, deadline: float, obey_click: ObeyClick) -> End | None:
        self.calls.get_ready()
        try:
            return self.driver.drive(call, self.loop, functools.partial(self._decide, deadline, obey_click))
        except BaseException:
            if self.builder.parts.hardware.ranks.size == 1:  # a hook has failed after the others had asked
                self.requests.serve()
            raise

    def _train_a_slice(self, call: Call, obey_click: ObeyClick) -> None:
        trainer = self.dispatcher.trainer()  # held, so that it cannot vanish in mid-step
        with self.driver.view.capturing(), self.requests.working(call):
            try:
                ending: End | None = End("paused", "the trainer was dropped")
                if trainer is not None:
                    self.requests.follow_cells(has_been_away=True)
                    ending = self._drive(call, time.monotonic() + SLICE_SECONDS, obey_click)
                if ending is None:
                    self.loop.hold_clock()
                else:
                    self._leave_background()
                    is_for_all = bool(signals.count)  # one interrupt stops every background run
                    self.calls.conclude(call, ending)
                    for other in list(Background.running) if is_for_all else ():
                        other.submit(ending)
            except BaseException as error:
                self._leave_background()
                self.driver.view.report(error)
                traceback.clear_frames(error.__traceback__)  # the frames hold the step's activations
                self.calls.fail(call, error.with_traceback(None))

    def _leave_background(self) -> None:
        if self.background is not None:
            self.background.leave()
        self.background = None

    def _fail(self, call: Call, error: BaseException) -> None:
        if not isinstance(error, TrainingInterrupted):  # that call has ended in good order
            self.calls.fail(call, error)
