"""The one place where commands are carried out, whether they come from a cell, a hook, a click or another rank."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nbtrain._build.builder import Builder
from nbtrain._control import goals
from nbtrain._control.activity import Activity, Call
from nbtrain._control.background import event_loop
from nbtrain._control.calls import Calls
from nbtrain._control.claim import Claim
from nbtrain._control.commands import (
    PAUSE,
    STOP,
    Command,
    Edit,
    End,
    Evaluate,
    Inbox,
    Inspect,
    Press,
    Rewind,
    Save,
    SkipBatch,
    Switch,
)
from nbtrain._control.driver import Driver, Halted
from nbtrain._control.following import Follower
from nbtrain._control.loading import Loader
from nbtrain._control.requests import Requests
from nbtrain._control.rewind.best import BestModel
from nbtrain._control.rewind.by_hand import HandChanges
from nbtrain._control.rewind.rewinding import Rewinder
from nbtrain._control.rewind.travel import Travel
from nbtrain._control.rewind.visiting import Visits
from nbtrain._control.saving import Saving
from nbtrain._control.training import Training
from nbtrain._control.view import Report
from nbtrain._errors import ConfigError, NbtrainError, shown
from nbtrain._loop import edits
from nbtrain._loop.dispatcher import Dispatcher
from nbtrain._loop.loop import Loop
from nbtrain._notices import Notices
from nbtrain._results import RunResult, scores
from nbtrain._signals import signals
from nbtrain._store.files import Files, PathLike
from nbtrain._store.snapshots import Snapshots
from nbtrain.data._sources import Source


class Controller:
    def __init__(self, builder: Builder, loop: Loop, dispatcher: Dispatcher, files: Files, notices: Notices) -> None:
        self._builder, self._loop, self._dispatcher = builder, loop, dispatcher
        self._files, self._notices = files, notices
        self.activity, self.inbox, self.snapshots = Activity(), Inbox(), Snapshots(builder, loop, notices)
        self.driver = Driver(self.inbox, self.activity.timing, builder.parts.hardware.ranks)
        self.claim = Claim(builder, self.driver)
        activity, snapshots, shared = self.activity, self.snapshots, (self.activity, self.inbox, self.driver)
        self.saving = saving = Saving(builder, loop, files, snapshots, dispatcher, activity, notices)
        follower = Follower(builder, loop, files, notices)
        self.by_hand = HandChanges(builder, loop, snapshots, notices)
        self._loader = Loader(builder, loop, files, snapshots, self.by_hand, notices)
        self.requests = Requests(
            builder, loop, dispatcher, follower, self.by_hand, saving, activity, self.inbox, notices
        )
        travel = Travel(builder, loop, files, snapshots, saving, follower, *shared)
        self._best = BestModel(loop, files, snapshots, saving, travel, notices)
        self.rewinder = Rewinder(
            builder, loop, files, snapshots, saving, travel, self._best, self.by_hand, activity, notices
        )
        calls = Calls(builder, loop, dispatcher, files, saving, self.requests, self.rewinder, *shared, notices)
        self._training = Training(builder, loop, dispatcher, snapshots, self.requests, calls, *shared)
        self.visits = Visits(travel)
        self.inspect_for_view: Callable[[int | None], Report] | None = None  # the debugger, which is a layer above

    @property
    def is_at_boundary(self) -> bool:
        """Whether the caller may change the run right now."""
        return not (self._loop.is_advancing or self._dispatcher.is_firing or self.activity.is_on_other_thread)

    @property
    def is_replaced(self) -> bool:
        return not self.claim.is_held and self.activity.open_call is None

    def submit(self, command: Command) -> Any:
        """From code. The command is carried out now if the run is at a step boundary, and else at the next."""
        activity = self.activity
        if isinstance(command, Edit):
            command = Edit(edits.checked(command.values, self._builder))
            if not command.values:
                return None
        if isinstance(command, Save) and self.saving.is_announcing:
            return self._files.newest
        if self.is_at_boundary and not activity.is_replaying:
            return self._carry_out(command)
        may_wait = isinstance(command, Rewind) and (activity.is_replaying or self.inbox.has_stop)
        if isinstance(command, Rewind | SkipBatch) and not may_wait:
            self._refuse_inside("rewind" if isinstance(command, Rewind) else "skip_batch")
        promised = None
        if isinstance(command, Save):
            promised = self.saving.promised_path(command, has_edits=self.inbox.has_edits)
            command = Save(command.path, command.keep, promised)
        # A replay makes the recorded edits, those of hooks too. With no call, there is nothing to end.
        if not activity.is_replaying and (activity.open_call or not isinstance(command, End)):
            self.inbox.post(
                command, "hook" if self._loop.is_advancing and not activity.is_on_other_thread else "caller"
            )
        return promised

    def _carry_out(self, command: Command) -> Any:
        result: Any = None
        match command:
            case End() if self.activity.call is not None:
                self.inbox.post(command, "caller")
            case End():
                self._training.end_background(command)
            case Press(button):
                self._press(button)
            case Edit(values):
                with self.between_steps():
                    self.requests.edit(values, by_hook=False)
            case Save():
                with self.between_steps(is_lenient=True):
                    if command.path is None and self.activity.call is None:
                        self.saving.begin(claims=True)  # which may choose another folder
                        self._best.ensure()
                    result = self.saving.save(command)
            case Evaluate():
                result = self.evaluate(None, halts=[PAUSE, STOP])
            case Switch(name):
                self.switch(self.rewinder.branch_with_id(name))
            case Inspect(step) if self.inspect_for_view is not None:
                with self.looking("inspect"):
                    report = self.inspect_for_view(step)
                self.driver.view.show_report(report)
            case SkipBatch(step):
                if step not in (None, self._loop.progress.step + 1):
                    raise NbtrainError(f"The run is not just before step {step}, so no batch was skipped.")
                self.take_over("skip_batch")
                with self.between_steps():
                    self._loop.skip_batch()
                self.activity.rest()
            case Rewind(target):
                self.take_over("rewind")
                with self._changing_lines():
                    self.rewinder.rewind(target)
        if not isinstance(command, End) and not (self.activity.call and self.activity.call.ending):
            self.driver.view.changed()
        return result

    def _press(self, button: str) -> None:
        call, progress = self.activity.call, self._loop.progress
        if call is None:
            if button == "play":
                self.start(None, None)
            elif button == "step":
                self.step(1)
            elif button == "epoch":
                self.take_over("start")
                self._start(Call("epoch", "epochs", progress.epoch + 1, is_background=True))
        elif button == "stop":
            call.request_end(End("interrupted", "the Stop button"))
        elif button == "pause" and call.is_background:
            call.request_end(End("paused", "the Pause button"))
        elif button in ("pause", "play"):
            if button == "pause" and not call.is_held:
                self._loop.journal.event(progress.step, "pause", reason="the Pause button")
            call.is_held, call.burst = button == "pause", None
        elif call.is_held and button == "step":
            asked = call.burst[1] if call.burst and call.burst[0] == "steps" else 0
            call.burst = ("steps", max(progress.step, asked) + 1)
        elif call.is_held:
            call.burst = ("epochs", progress.epoch + 1)

    def serve_clicks(self) -> None:
        """Carry out the clicks that no running call will."""
        trainer = self._dispatcher.trainer()  # held, so that it cannot vanish in mid-step
        self.inbox.collect()
        while trainer is not None and self.activity.is_idle and self._obey_click():
            self.inbox.collect()

    def _obey_click(self) -> bool:
        """Carry out the oldest click, if there is one. Its result or its failure is shown, and ends nothing."""
        if (command := self.inbox.take_click()) is None:
            return False
        view = self.driver.view
        result: Any = None
        with view.capturing():
            try:
                if self.is_replaced:
                    raise NbtrainError("Another trainer has taken this model, so this panel cannot change it.")
                result = self.submit(command)
                if isinstance(command, Evaluate):
                    self._notices.say(f"Evaluated at step {self._loop.progress.step}: {scores(result)}")
                elif isinstance(command, Save):
                    self._notices.say(f"Saved {shown(result)}")
            except Halted:
                self._notices.say("The evaluation was cancelled.")
            except (Exception, KeyboardInterrupt) as error:
                if isinstance(error, KeyboardInterrupt) and self.activity.call is not None:
                    raise
                view.report(result := error)
            view.answer(command, result)
            if not isinstance(command, Press) or self.activity.call is None:
                view.changed()  # with what was said
        return True

    def step(self, count: int) -> None:
        self.take_over("step")
        self._train(Call("step", "steps", self._loop.progress.step + count, is_single=count == 1))

    def run_epoch(self) -> RunResult:
        self.take_over("run_epoch")
        return self._train(Call("epoch", "epochs", self._loop.progress.epoch + 1))

    def fit(self, epochs: int | None, steps: int | None) -> RunResult:
        self.take_over("fit")
        return self._train(goals.fit_call(self._builder.parts, self._loop, epochs, steps, self._notices))

    def start(self, epochs: int | None, steps: int | None) -> None:
        event_loop()
        self.take_over("start")
        self._start(goals.fit_call(self._builder.parts, self._loop, epochs, steps, self._notices, is_background=True))

    def _train(self, call: Call) -> RunResult:
        self._mend_folder(call)
        result = self._training.run(call, self._obey_click)
        if call.kind == "fit" and self._mend_folder(None):  # it may have been deleted while the call ran
            self.saving.end()
        return result

    def _mend_folder(self, call: Call | None) -> bool:
        """Returns whether the best model had to be brought back."""
        if self.activity.call is not None or (call is not None and call.is_reached(self._loop.progress)):
            return False
        if self._best.needs_a_look():
            with self.requests.working(None):
                if call is not None:
                    self.saving.begin(claims=False)  # which may choose another folder
                self._best.ensure()
        return self.saving.unwritten_best_step is not None

    def _start(self, call: Call) -> None:
        self._mend_folder(call)
        self._training.start(call, self._obey_click, self._end_for_another)

    def _end_for_another(self, ending: End) -> None:
        """Another trainer ends this one's background run. What is said of that belongs in this one's panel."""
        with self.driver.view.capturing():
            self.submit(ending)

    def take_over(self, name: str) -> None:
        """Before a call that moves the run: end any background run, and follow what the user has changed."""
        if not self.is_at_boundary:
            self._refuse_inside(name)
        self.claim.take()
        self._training.end_background(End("paused", f"{name}() took over"))
        if name != "step" and self.activity.call is None:
            self.saving.write_delayed_best()
        self.requests.follow_cells(has_been_away=self.activity.thread is None)

    def _refuse_inside(self, name: str) -> None:
        raise NbtrainError(f"{name}() cannot be called while a step is under way. From a hook, call pause() first.")

    @contextlib.contextmanager
    def between_steps(self, *, is_lenient: bool = False) -> Iterator[None]:
        """For work that does not train, such as `eval`. An interrupt is raised as an ordinary one.

        `is_lenient`: a wrong assignment to the config is only named, since it must not cost a save.
        """
        if self.activity.is_on_other_thread:
            raise NbtrainError("This trainer is training on another thread. Call pause() first.")
        is_outermost = self.activity.thread is None
        with self.driver.view.attending(), self.requests.working(None):
            try:
                try:
                    if self.is_at_boundary and not self.activity.is_replaying:
                        self.requests.follow_cells(has_been_away=is_outermost)
                except ConfigError as error:
                    if not is_lenient:
                        raise
                    self._notices.say(str(error))
                yield
                if is_outermost and self.is_at_boundary:
                    self.requests.serve()
                if is_outermost and signals.count:
                    raise KeyboardInterrupt
            except BaseException:
                if is_outermost and signals.take():
                    signals.pass_on_termination(by_default=True)
                raise

    @contextlib.contextmanager
    def looking(self, name: str) -> Iterator[None]:
        """For work that moves the run and puts it back. A background run goes on afterwards."""
        if not self.is_at_boundary:
            self._refuse_inside(name)
        try:
            with self.between_steps():
                yield
        finally:
            self.driver.view.changed()

    def before_batch(self) -> None:
        """In a pass that the user has asked for. In a hook, an interrupt waits as it does for the hook's other work."""
        if not self._dispatcher.is_firing:
            self.driver.between_batches()

    def evaluation_source(self, data: Any) -> Source:
        parts = self._builder.parts
        if data is not None:
            return self._builder.source_for(parts.objective.recipe.get_eval_dataloader(data))
        if parts.data.valid is None:
            raise ConfigError("There is nothing to evaluate on. Pass data to this call, or eval_data to Trainer.")
        return parts.data.valid

    def evaluate(self, data: Any, *, halts: Sequence[Command] = ()) -> dict[str, float]:
        with self.between_steps():
            source = self.evaluation_source(data)
            if data is not None:
                return self._loop.scores_on(source, self.before_batch)
            if not self.is_at_boundary:
                return self._loop.own_scores(self.before_batch)
            with self.driver.evaluating(self._loop.evaluation_batches, halts) as before_batch:
                return self._loop.own_scores(before_batch)

    def save_best(self) -> Path | None:
        """Write the present model as the best one, if it is."""
        if self.activity.is_replaying:
            return None
        with self.between_steps():
            if self._builder.parts.data.valid is not None:
                is_best = self._loop.offer_as_best(self.evaluate(None), may_tie=True)
            else:
                is_best = self._loop.progress.best_step == self._loop.progress.step
            try:
                if is_best:
                    self.saving.keep_best(always=True)
            finally:
                if self.activity.call is None:
                    self._files.release()
        return self._files.best_path if is_best else None

    def switch(self, branch: Any) -> None:
        self.take_over("switch")
        with self._changing_lines():
            self.rewinder.switch(branch)
        self.driver.view.changed()

    @contextlib.contextmanager
    def _changing_lines(self) -> Iterator[None]:
        with self.between_steps():
            try:
                yield
            finally:
                if self.activity.call is None:
                    self._files.release()

    def load(self, path: PathLike | None, *, same_folder: bool = False) -> Path:
        self.take_over("load")
        with self.between_steps(), self.activity.timing.doing("loading"):
            loaded = self._loader.load(path, same_folder=same_folder)
            self.saving.forget_best()
            self.rewinder.read_branches()
            self.activity.rest("ready")
        self.driver.view.changed()
        return loaded

    def restore_model(self, path: PathLike, *, strict: bool) -> Path:
        self.take_over("restore_model")
        with self.between_steps():
            return self._loader.restore_model(path, strict=strict)

    def take_best_loss(self, path: PathLike) -> None:
        self._loader.take_best_loss(path)
