"""The one place where commands are carried out, whether they come from a cell, a hook, a click or another rank."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nbtrain._breakpoints import ending_on_quit
from nbtrain._control import clicks, goals
from nbtrain._control.calls import Calls
from nbtrain._control.requests import Requests
from nbtrain._control.training import Training
from nbtrain._driving.activity import Call
from nbtrain._driving.background import event_loop
from nbtrain._driving.claim import Claim
from nbtrain._driving.commands import (
    PAUSE,
    STOP,
    Command,
    Edit,
    End,
    Evaluate,
    Inspect,
    Press,
    Rewind,
    Save,
    SkipBatch,
    Suspect,
    Switch,
)
from nbtrain._driving.engine import Engine
from nbtrain._driving.view import Report
from nbtrain._errors import ConfigError, NbtrainError
from nbtrain._folder.files import Files, PathLike
from nbtrain._folder.saving import Saving
from nbtrain._loop import set_values
from nbtrain._results import RunResult
from nbtrain._shards import refusal
from nbtrain._signals import signals
from nbtrain._step.explaining import release
from nbtrain._timeline.timeline import Timeline
from nbtrain.data._sources import Source

_CALLS = {Edit: "set", Save: "save", Rewind: "rewind", SkipBatch: "skip_batch"}
_NOT_FOR_SHARDS = ("check", "inspect", "suspects", "trace", "worst")


class Controller:
    def __init__(self, engine: Engine, files: Files) -> None:
        self.engine, self.claim = engine, Claim(engine.builder, engine.views)
        self.saving = saving = Saving(engine, files)
        self.timeline = timeline = Timeline(engine, saving)
        self.requests = requests = Requests(engine, saving, timeline)
        self.calls = Calls(engine, saving, timeline, requests)
        self._training = Training(engine, requests, self.calls, timeline.rescoring)
        self.inspect_for_view: Callable[[int | None], Report] | None = None  # the debugger, which is a layer above
        self.suspects_for_view: Callable[[], Report] | None = None

    @property
    def is_at_boundary(self) -> bool:
        """Whether the caller may change the run right now."""
        return not (
            self.engine.loop.is_advancing or self.engine.dispatcher.is_firing or self.engine.activity.is_on_other_thread
        )

    @property
    def is_replaced(self) -> bool:
        return not self.claim.is_held and self.engine.activity.open_call is None

    def submit(self, command: Command) -> Any:
        """From code. The command is carried out now if the run is at a step boundary, and else at the next."""
        activity = self.engine.activity
        if not isinstance(command, End):
            self.refuse_while_lent(_CALLS.get(type(command), "this"))
        if isinstance(command, Edit):
            command = Edit(set_values.checked(command.values, self.engine.builder))
            if not command.values:
                return None
        if isinstance(command, Save) and self.saving.is_announcing:
            return self.saving.files.newest
        if self.is_at_boundary and not activity.is_replaying:
            return self._carry_out(command)
        may_wait = isinstance(command, Rewind) and (activity.is_replaying or self.engine.inbox.has_stop)
        if isinstance(command, Rewind | SkipBatch) and not may_wait:
            self._refuse_inside("rewind" if isinstance(command, Rewind) else "skip_batch")
        promised = None
        if isinstance(command, Save):
            promised = self.saving.promised_path(command, has_edits=self.engine.inbox.has_edits)
            command = Save(command.path, command.keep, promised)
        # A replay makes the recorded edits, those of hooks too. With no call, there is nothing to end.
        if not activity.is_replaying and (activity.open_call or not isinstance(command, End)):
            self.engine.inbox.post(
                command, "hook" if self.engine.loop.is_advancing and not activity.is_on_other_thread else "caller"
            )
        return promised

    def _carry_out(self, command: Command) -> Any:
        result: Any = None
        if isinstance(command, Edit | Save) and self.engine.activity.thread is None:
            self.meet(_CALLS[type(command)])
        match command:
            case End() if self.engine.activity.call is not None:
                self.engine.inbox.post(command, "caller")
            case End():
                self._training.end_background(command)
            case Press(button):
                self._press(button)
            case Edit(values):
                with self.between_steps():
                    self.requests.edit(values, by_hook=False)
            case Save():
                with self.between_steps(is_lenient=True):
                    if command.path is None and self.engine.activity.call is None:
                        self._prepare_to_save()
                    result = self.saving.save(command)
            case Evaluate():
                result = self.evaluate(None, halts=[PAUSE, STOP])
            case Switch(name):
                self.switch(self.timeline.rewinder.branch_with_id(name))
            case Inspect(step) if self.inspect_for_view is not None:
                with self.looking("inspect"):
                    result = self.inspect_for_view(step)
            case Suspect() if self.suspects_for_view is not None:
                result = self.suspects_for_view()
            case SkipBatch(step):
                if step not in (None, self.engine.loop.progress.step + 1):
                    raise NbtrainError(f"The run is not just before step {step}, so no batch was skipped.")
                self.take_over("skip_batch")
                with self.between_steps():
                    self.engine.editor.skip_batch()
                    self.saving.unsaved.note()
                self.engine.activity.rest("paused" if self.engine.activity.status == "failed" else None)
            case Rewind(target):
                self.take_over("rewind")
                with self._changing_lines():
                    self.timeline.rewinder.rewind(target)
        if not isinstance(command, End) and not (self.engine.activity.call and self.engine.activity.call.ending):
            self.engine.views.changed()
        return result

    def _prepare_to_save(self) -> None:
        """Between calls. One rank may save alone, unless the model is sharded."""
        with contextlib.nullcontext() if self.engine.parts.hardware.lockstep is None else self.engine.ranks.together():
            self.saving.begin(claims=True)  # which may choose another folder
            self.timeline.regainer.ensure(is_alone=self.engine.ranks.size > 1)

    def _press(self, button: str) -> None:
        if (call := self.engine.activity.call) is not None:
            clicks.steer(self.engine, call, button)
        elif button == "play":
            self.start(None, None)
        elif button == "step":
            self.step(1)
        elif button == "epoch":
            self.take_over("start")
            self._start(Call("epoch", "epochs", self.engine.loop.progress.epoch + 1, is_background=True))

    def serve_clicks(self) -> None:
        clicks.serve(self.engine, self._submit_click)

    def _obey_click(self) -> bool:
        return clicks.obey_oldest(self.engine, self._submit_click)

    def _submit_click(self, command: Command) -> Any:
        if self.is_replaced:
            raise NbtrainError("Another trainer has taken this model, so this panel cannot change it.")
        return self.submit(command)

    def step(self, count: int) -> None:
        self.take_over("step")
        self._train(Call("step", "steps", self.engine.loop.progress.step + count, is_single=count == 1))

    def run_epoch(self) -> RunResult:
        self.take_over("run_epoch")
        return self._train(Call("epoch", "epochs", self.engine.loop.progress.epoch + 1))

    def fit(self, epochs: int | None, steps: int | None) -> RunResult:
        self.take_over("fit")
        return self._train(goals.fit_call(self.engine.parts, self.engine.loop, epochs, steps, self.engine.notices))

    def start(self, epochs: int | None, steps: int | None) -> None:
        event_loop()
        self.take_over("start")
        self._start(
            goals.fit_call(self.engine.parts, self.engine.loop, epochs, steps, self.engine.notices, is_background=True)
        )

    def _train(self, call: Call) -> RunResult:
        self._mend_folder(call)
        result = self._training.run(call, self._obey_click)
        # The folder may have been deleted while the call ran.
        if call.kind == "fit" and self.engine.ranks.any(self._mend_folder(None)):
            self.saving.end()
        return result

    def _mend_folder(self, call: Call | None) -> bool:
        """Returns whether the best model had to be brought back."""
        if self.engine.activity.call is not None or (call is not None and call.is_reached(self.engine.loop.progress)):
            return False
        if self.saving.best.needs_a_look() or (call is None and self.timeline.regainer.is_file_gone()):
            with self.requests.working(None):
                if call is not None:
                    with self.engine.ranks.together():
                        self.saving.begin(claims=False)  # which may choose another folder
                self.timeline.regainer.ensure()
        return self.saving.best.unwritten_step is not None

    def _start(self, call: Call) -> None:
        self._mend_folder(call)
        self._training.start(call, self._obey_click, self._end_for_another)

    def _end_for_another(self, ending: End) -> None:
        """Another trainer ends this one's background run. What is said of that belongs in this one's panel."""
        with self.engine.views.own.capturing():
            self.submit(ending)

    def take_over(self, name: str) -> None:
        """Before a call that moves the run: end any background run, and follow what the user has changed."""
        self.require_boundary(name)
        self.meet(name)
        self.claim.take()
        self._training.end_background(End("paused", f"{name}() took over"))
        if name != "step" and self.engine.activity.call is None:
            with self.engine.ranks.together():
                self.saving.best.write_delayed()
        self.requests.follow_cells(has_been_away=self.engine.activity.thread is None)

    def meet(self, name: str) -> None:
        """Before a call that needs every rank if the model is sharded. One that cannot work on shards is refused."""
        if (lockstep := self.engine.parts.hardware.lockstep) is None:
            return
        if name in _NOT_FOR_SHARDS:
            raise refusal(f"{name}()", "Load a checkpoint into a whole model, in one process, and call it there.")
        lockstep.meet(name)

    def refuse_while_lent(self, name: str) -> None:
        if lender := self.engine.activity.lent_by:
            raise NbtrainError(
                f"{name}() cannot be called inside {lender}(), which only looks at the past. eval(), predict() and "
                "worst() can. To go on from an earlier step, rewind() to it."
            )

    def require_boundary(self, name: str) -> None:
        self.refuse_while_lent(name)
        if not self.is_at_boundary:
            self._refuse_inside(name)

    def _refuse_inside(self, name: str) -> None:
        raise NbtrainError(f"{name}() cannot be called while a step is under way. From a hook, call pause() first.")

    @contextlib.contextmanager
    def between_steps(self, *, is_lenient: bool = False) -> Iterator[None]:
        """For work that does not train, such as `eval`. An interrupt is raised as an ordinary one.

        `is_lenient`: a wrong assignment to the config is only named, since it must not cost a save.
        """
        if self.engine.activity.is_on_other_thread:
            raise NbtrainError("This trainer is training on another thread. Call pause() first.")
        is_outermost = self.engine.activity.thread is None
        with self.engine.views.own.attending(), self.requests.working(None), ending_on_quit():
            try:
                try:
                    if self.is_at_boundary and not self.engine.activity.is_replaying:
                        self.requests.follow_cells(has_been_away=is_outermost)
                except ConfigError as error:
                    if not is_lenient:
                        raise
                    self.engine.notices.say(str(error))
                yield
                if is_outermost and self.is_at_boundary and not self.engine.activity.is_away:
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
        self.require_boundary(name)
        self.meet(name)
        try:
            with self.between_steps():
                yield
        finally:
            self.engine.views.changed()

    def before_batch(self) -> None:
        """In a pass that the user has asked for. In a hook, an interrupt waits as it does for the hook's other work."""
        if not self.engine.dispatcher.is_firing:
            self.engine.driver.between_batches()

    def evaluation_source(self, data: Any, *, is_shared: bool = False) -> Source:
        parts = self.engine.parts
        if data is not None:
            return self.engine.builder.source_for(parts.objective.recipe.get_eval_dataloader(data), is_shared=is_shared)
        if parts.data.valid is None:
            raise ConfigError("There is nothing to evaluate on. Pass data to this call, or eval_data to Trainer.")
        return parts.data.valid

    def evaluate(self, data: Any, *, halts: Sequence[Command] = ()) -> dict[str, float]:
        self.meet("eval")
        with self.between_steps():
            if data is not None or not self.engine.parts.can_evaluate:
                return self.engine.loop.judge.scores_on(self.evaluation_source(data, is_shared=True), self.before_batch)
            if not self.is_at_boundary:
                return self.engine.loop.judge.own_scores(self.before_batch)
            with self.engine.driver.evaluating(self.engine.loop.judge.evaluation_batches, halts) as before_batch:
                return self.engine.loop.judge.own_scores(before_batch)

    def save_best(self) -> Path | None:
        """Write the present model as the best one, if it is."""
        self.refuse_while_lent("save_best_model")
        if self.engine.activity.is_replaying:
            return None
        self.meet("save_best_model")
        with self.between_steps():
            if self.is_at_boundary:
                self.timeline.rescoring.bring_up_to_date()
            if self.engine.parts.can_evaluate:
                is_best = self.engine.loop.judge.offer_as_best(self.evaluate(None), may_tie=True)
            else:
                is_best = self.engine.loop.progress.best_step == self.engine.loop.progress.step
            try:
                if is_best:
                    self.saving.best.keep(always=True, on_all_ranks=True)
            finally:
                if self.engine.activity.call is None:
                    self.saving.files.release()
        return self.saving.files.best_path if is_best else None

    def switch(self, branch: Any) -> None:
        self.take_over("switch")
        if (end := self.timeline.rewinder.end_of_other_run(branch)) is not None:
            self.load(end, keeps_line=True)
            return
        with self._changing_lines():
            self.timeline.rewinder.switch(branch)
        self.engine.views.changed()

    def discard(self, branch: Any) -> None:
        with self.looking("discard"), self._changing_lines():
            self.timeline.rewinder.discard(branch)

    def log(self, name: str, value: Any) -> None:
        if self.engine.journal.held is None:  # else the recipe is logging within an evaluation
            self.refuse_while_lent("log")
        self.engine.editor.log(name, value)

    @contextlib.contextmanager
    def _changing_lines(self) -> Iterator[None]:
        with self.between_steps():
            try:
                yield
            except NbtrainError as error:
                release(error)  # it would keep files mapped, and on Windows those cannot be pruned
                raise
            finally:
                if self.engine.activity.call is None:
                    self.saving.files.release()

    def load(
        self, path: PathLike | None, *, missing_ok: bool = False, same_folder: bool = False, keeps_line: bool = False
    ) -> Path | None:
        self.take_over("load")
        with self._changing_lines(), self.engine.timing.doing("loading"):
            loaded = self.timeline.resuming.load(
                path, missing_ok=missing_ok, same_folder=same_folder, keeps_line=keeps_line
            )
            if loaded is not None:
                self.engine.activity.rest("ready")
        self.engine.views.changed()
        return loaded

    def restore_model(self, path: PathLike, *, strict: bool) -> Path:
        self.take_over("restore_model")
        with self._changing_lines():
            return self.timeline.loader.restore_model(path, strict=strict)

    def take_best_loss(self, path: PathLike) -> None:
        self.timeline.loader.take_best_loss(path)
