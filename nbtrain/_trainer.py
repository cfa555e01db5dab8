"""The public face: typed arguments, docstrings, and delegation."""

import contextlib
import functools
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, overload

import torch
from coqpit import Coqpit
from torch import nn

from nbtrain._build import arguments, settings
from nbtrain._build.builder import Builder
from nbtrain._build.hooks import checked_callbacks
from nbtrain._build.knobs import checked_knobs
from nbtrain._build.parts import Target
from nbtrain._compat import coqui
from nbtrain._config import TrainerConfig, TrainingArgs
from nbtrain._config.keywords import DEFAULT, assignment_notice, given_keywords
from nbtrain._control import lending, starting
from nbtrain._control.controller import Controller
from nbtrain._control.goals import count, rewind_target
from nbtrain._control.link import Link
from nbtrain._debug import suspects
from nbtrain._debug.checks import check
from nbtrain._debug.findings import Finding
from nbtrain._debug.inspecting import Inspector
from nbtrain._debug.inspection import Inspection
from nbtrain._debug.range_test import RangeTest, range_test
from nbtrain._debug.samples import Decode, Sample, Samples, with_frame_index
from nbtrain._debug.traces import trace
from nbtrain._debug.worst import worst
from nbtrain._drawing.layout import branch_names
from nbtrain._driving.commands import Edit, End, Rewind, Save, SkipBatch
from nbtrain._driving.engine import Engine
from nbtrain._driving.view import Views
from nbtrain._errors import ConfigError
from nbtrain._folder.branches import Branch, Entry
from nbtrain._folder.exporting import Exporter
from nbtrain._folder.files import Files
from nbtrain._history import History
from nbtrain._loop.recording import recorded_result
from nbtrain._metrics import Metrics
from nbtrain._notices import Notices
from nbtrain._remote.feed import Feed
from nbtrain._results import RunResult, StepResult
from nbtrain._signals import abandonable
from nbtrain._ui import Display, figure_of
from nbtrain.callbacks import Checkpoint

_Path = str | os.PathLike[str]
_Options = dict[str, Any] | list[dict[str, Any]]


class Trainer:
    """A training run that you can step, watch, pause, change, rewind and resume.

    Args:
        model: A module, or a function `config -> module`.
        train_data: An array, tensor or frame, a tuple or dict of them, a Dataset, a DataLoader, any re-iterable of
            batches, or a LightningDataModule.
        eval_data: The same, for the evaluation after each epoch.
        loss: `loss(model(x), y)` on `(x, y)` batches. Without it the model brings its own, as Hugging Face, Lightning,
            Coqui and pythae models do.
        metrics: "accuracy", "f1", "mae", "mse", functions `(outputs, targets) -> value` or torchmetrics; a dict names
            them. A function gets the whole evaluation set at once. One named "eval/<name>" is left out of training.
        evaluate: A function `model -> dict of scores`, such as BLEU from `generate`. It is part of each evaluation,
            needs no `eval_data`, and its scores can be the `target_loss`.
        optimizer: A name, an instance, a function that makes one, or a list of those. By default, Adam.
        scheduler: The same, for the schedule of the learning rate.
        recipe: How the loss is computed. A function `(model, batch) -> loss`, which may also return a dict with "loss"
            or `(outputs, that dict)`; or a `Recipe` or its name, for models such as GANs and VAEs.
        callbacks: Objects with hook methods (see `Callback`), or a `{hook: function}` dict.
        knobs: Live settings of your own, as `{name: (value, (low, high), function)}`.
        collate_fn: Makes a batch from a list of samples.
        extra_eval: More evaluation sets by name. Their scores are recorded as "eval/<name>/<metric>".
        config: A `TrainerConfig`, which is copied; or a dict, or a config of Coqui's.
        args: A `TrainingArgs`, for code that was written for Coqui. Otherwise, call `load` or `restore_model`.

    The other keywords are the fields of `TrainerConfig`, or of your subclass of it, and win over `config`.

    Examples:
        >>> trainer = Trainer(model, train, valid, loss=nn.CrossEntropyLoss(), metrics=["accuracy"], lr=3e-3)
        >>> trainer.fit(20)
    """

    def __init__(
        self,
        model: arguments.Model,
        train_data: arguments.Data | None = None,
        eval_data: arguments.Data | None = None,
        *,
        loss: arguments.Loss | None = None,
        metrics: arguments.MetricsArgument = (),
        optimizer: arguments.Optimizers | None = None,
        scheduler: arguments.Schedulers | None = None,
        recipe: arguments.RecipeArgument | None = None,
        callbacks: Iterable[object] | object = (),
        knobs: Mapping[str, arguments.KnobArgument] | None = None,
        collate_fn: arguments.Collate | None = None,
        config: TrainerConfig | Coqpit | Mapping[str, object] | None = None,
        args: TrainingArgs | None = None,
        output_path: _Path = DEFAULT["output_path"],
        run_name: str = DEFAULT["run_name"],
        epochs: int = DEFAULT["epochs"],
        batch_size: int = DEFAULT["batch_size"],
        eval_batch_size: int | None = DEFAULT["eval_batch_size"],
        shuffle: bool = DEFAULT["shuffle"],
        drop_last: bool = DEFAULT["drop_last"],
        check_finite_data: bool = DEFAULT["check_finite_data"],
        lr: float | list[float] | Mapping[str, float] = DEFAULT["lr"],
        optimizer_params: _Options = DEFAULT["optimizer_params"],
        weight_decay: float | list[float] | None = DEFAULT["weight_decay"],
        lr_scheduler: str | list[str | None] | None = DEFAULT["lr_scheduler"],
        lr_scheduler_params: _Options = DEFAULT["lr_scheduler_params"],
        scheduler_after_epoch: bool | None = DEFAULT["scheduler_after_epoch"],
        grad_clip: float | list[float] | None = DEFAULT["grad_clip"],
        grad_accum_steps: int = DEFAULT["grad_accum_steps"],
        mixed_precision: bool = DEFAULT["mixed_precision"],
        precision: Literal["bf16", "fp16"] | None = DEFAULT["precision"],
        device: str | torch.device = DEFAULT["device"],
        training_seed: int | None = DEFAULT["training_seed"],
        recipe_params: dict[str, Any] = DEFAULT["recipe_params"],
        run_eval: bool = DEFAULT["run_eval"],
        run_eval_steps: int | None = DEFAULT["run_eval_steps"],
        target_loss: str | None = DEFAULT["target_loss"],
        target_mode: Literal["auto", "min", "max"] = DEFAULT["target_mode"],
        save_checkpoints: bool = DEFAULT["save_checkpoints"],
        save_step: int | None = DEFAULT["save_step"],
        save_n_checkpoints: int = DEFAULT["save_n_checkpoints"],
        save_all_best: bool = DEFAULT["save_all_best"],
        save_on_interrupt: bool = DEFAULT["save_on_interrupt"],
        raise_on_interrupt: bool = DEFAULT["raise_on_interrupt"],
        checkpoint_suffix: Literal[".pth.tar", ".pth"] = DEFAULT["checkpoint_suffix"],
        snapshot_budget_mb: float = DEFAULT["snapshot_budget_mb"],
        display: Literal["auto", "dashboard", "bar", "none"] = DEFAULT["display"],
        save_frozen: bool = DEFAULT["save_frozen"],
        snapshot_disk_mb: float | None = DEFAULT["snapshot_disk_mb"],
        warmup_steps: int = DEFAULT["warmup_steps"],
        eval_batches: int | None = DEFAULT["eval_batches"],
        hparams: Mapping[str, object] = DEFAULT["hparams"],
        extra_eval: Mapping[str, arguments.Data] | None = None,
        max_steps: int | None = DEFAULT["max_steps"],
        ignore_attributes: Iterable[str] = DEFAULT["ignore_attributes"],
        evaluate: arguments.Evaluate | None = None,
        keep_past_mb: float | None = DEFAULT["keep_past_mb"],
        group_by_length: bool = DEFAULT["group_by_length"],
        **own_settings: object,
    ) -> None:
        keywords = {**given_keywords(locals()), **own_settings}
        if not isinstance(args, TrainingArgs | None):
            raise ConfigError(f"args must be an nbtrain.TrainingArgs; got {args!r}.")
        self._args = args = TrainingArgs() if args is None else args.copy()
        if args.continue_path and args.restore_path:
            raise ConfigError("Give continue_path to go on with a run or restore_path to start a new one, not both.")
        given = arguments.Arguments(train_data, eval_data, loss, optimizer, scheduler, recipe, collate_fn, extra_eval)
        draft, given = settings.gather(coqui.config_in(model) if config is None else config, args, given, keywords)
        listeners, trainer = checked_callbacks(callbacks), weakref.ref(self)

        self._display, self._feed = Display(), Feed()
        views = Views(self._display, self._feed)
        notices = Notices(views.notice)
        builder = Builder(model, given, draft, args, Metrics(metrics, evaluate), checked_knobs(knobs), trainer, notices)
        self._engine = engine = Engine(builder, trainer, views, notices)
        self._files = files = Files(Exporter(builder), engine.ranks, notices)
        engine.parts.objective.metrics.unrecorded = engine.journal.holding
        engine.loop.judge.terms = functools.partial(files.exporter.identity.terms, engine.journal)
        self._controller = controller = Controller(engine, files)
        self._display.link = self._feed.link = Link(self, controller)
        self._inspector = Inspector(engine, controller.timeline.visits)
        controller.inspect_for_view, controller.calls.trace_back = self._inspector.report, self._inspector.trace_back
        controller.suspects_for_view = suspects.for_view(controller, self._inspector)
        controller.saving.has_own_cadence = any(isinstance(listener, Checkpoint) for listener in listeners)
        weakref.finalize(self, self._display.close).atexit = False
        starting.start(controller, listeners, args)

    def step(self, n: int = 1) -> StepResult | None:
        """Make `n` updates, across epoch ends, and return the last. Its gradients stay on the parameters.

        Examples:
            >>> result = trainer.step()
            >>> result.loss, result.batch, result.layers
        """
        self._controller.step(count("n", n))
        return self._engine.loop.last

    def run_epoch(self) -> RunResult:
        """Train to the next end of an epoch."""
        return self._controller.run_epoch()

    def fit(self, epochs: int | None = None, *, steps: int | None = None) -> RunResult:
        """Train for that many more epochs or steps, then save.

        With neither, it finishes the last `fit`, even after a `load`. Otherwise it trains up to `config.max_steps`
        or `config.epochs`.
        An interrupt lets the step finish, saves, and raises `TrainingInterrupted`.

        Examples:
            >>> trainer.fit(3)  # three more epochs
            >>> trainer.fit(steps=500)
        """
        return self._controller.fit(epochs, steps)

    def start(self, epochs: int | None = None, *, steps: int | None = None) -> None:
        """As `fit`, in the background: the cell returns, and other cells see only whole steps.

        If `fit()` would have nothing left to do, it trains until paused. See `status` and `error` for how it goes.
        """
        self._controller.start(epochs, steps)

    def pause(self, reason: str = "") -> None:
        """End the running call after this step, without saving."""
        self._controller.submit(End("paused", reason))

    def stop(self, reason: str = "") -> None:
        """End the running call after this step, and save."""
        self._controller.submit(End("stopped", reason))

    def set(self, **values: object) -> None:
        """Edit the live run from the next step on. The edit is recorded, marked in the chart, saved and rewound.

        Keyword Args:
            lr: The new rate. A schedule goes on, scaled to it. The first parameter group gets it, and the others stay
                in proportion. A dict gives rates by submodule or by optimizer, and leaves all others as they are.
            weight_decay: With several optimizers, one value, a list, or a dict by name.
            grad_clip: The same; 0 turns clipping off.
            batch_size: The epoch goes on with its next sample. It also applies to a DataLoader.
            grad_accum_steps: How many batches make a step.
            train_data: Other data. Files do not hold it, so after a restart build the trainer with it, or set it again.
            exclude: The whole list of training rows to leave out; [] takes all back in.

        Any knob can be set by its name too.

        Examples:
            >>> trainer.set(lr={"trunk": 1e-5, "head": 1e-3}, exclude=[412, 1077])
        """
        self._controller.submit(Edit(values))

    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Record a number of your own in `history`, from a hook, a recipe or a cell. It is plotted, saved and rewound.

        The key is `name`, or "eval/<name>" during an evaluation. Values from the batches of one step or one
        evaluation are averaged. Otherwise a second value at the same step replaces the first.

        Examples:
            >>> trainer.log("weight_norm", trainer.model.weight.norm())
        """
        self._controller.log(name, value)

    def skip_batch(self) -> None:
        """Pass over the batch that a failed step would try again; with accumulation, its whole window."""
        self._controller.submit(SkipBatch())

    def eval(self, data: arguments.Data | None = None) -> dict[str, float]:
        """The loss and metrics on `data`, by default `eval_data` and `extra_eval`. Training is not affected."""
        return self._controller.evaluate(data)

    def predict(self, data: arguments.Data, seed: int | None = None) -> Any:
        """The model's outputs for `data`: one for each sample, in order, on the CPU. Any targets are ignored.

        Random draws in the model and the data are the same in each call. Another `seed` gives other ones.

        Examples:
            >>> trainer.predict(images).argmax(1)
        """
        seed = None if seed is None else count("seed", seed)
        self._controller.meet("predict")
        with self._controller.between_steps(), self._engine.journal.holding():
            source = self._engine.builder.source_for(data, in_order=True)
            return self._engine.parts.evaluator.predict(source, self._controller.before_batch, seed)

    def test_run(self) -> Any:
        """Run the recipe's or the model's own `test_run`, in eval mode, and return its result."""
        self._controller.meet("test_run")
        with self._controller.between_steps(), self._engine.parts.evaluator.undisturbed():
            return abandonable(self._engine.parts.objective.recipe.test_run)

    def save(self, path: _Path | None = None, *, keep: bool = True) -> Path:
        """Write a checkpoint, by default into the run's folder, and return its path.

        It is never pruned. With `keep=False` it counts as an automatic one, of which `save_n_checkpoints` are kept.
        If `path` names a file, any file there is replaced.
        """
        return self._controller.submit(Save(path, keep))

    def save_best_model(self) -> Path | None:
        """Evaluate, and write the best model's file if no earlier model was better. Otherwise return None."""
        return self._controller.save_best()

    @overload
    def load(self, path: _Path | None = None, missing_ok: Literal[False] = False) -> Path: ...
    @overload
    def load(self, path: _Path | None = None, missing_ok: bool = ...) -> Path | None: ...
    def load(self, path: _Path | None = None, missing_ok: bool = False) -> Path | None:
        """Continue a run from a file or run folder, from its very next batch. A load that fails changes nothing.

        Without a path: the newest of this trainer's own runs under `config.output_path`. A run is its own if it has
        the trainer's `run_name`, model, `hparams` and training data. Runs with the code's settings come first.
        Steps that the trainer has not saved become a branch.

        With `missing_ok`, it returns None if there is no run yet. A damaged run still raises.

        Examples:
            >>> trainer.load(missing_ok=True)
            >>> trainer.fit()  # to where the interrupted fit was going
        """
        return self._controller.load(path, missing_ok=missing_ok)

    def restore_model(self, path: _Path, strict: bool = True) -> Path:
        """Take only the weights of a checkpoint; the run goes on at its own step, with its own optimizer.

        With `strict=False`, take those that fit and name the rest.
        """
        return self._controller.restore_model(path, strict=strict)

    def rewind(self, step: int | Literal["best"]) -> None:
        """Go back to any earlier step, with everything as it was then. The abandoned future joins `branches`.

        `rewind(-10)` goes ten steps back, and `rewind("best")` to the best model.

        Examples:
            >>> trainer.rewind(300)
            >>> trainer.set(lr=1e-4)
            >>> trainer.fit()
        """
        self._controller.submit(Rewind(rewind_target(step)))

    def switch(self, branch: Branch | int) -> None:
        """Go to the end of one of `branches`, given as itself or by index. The present line becomes a branch."""
        self._controller.switch(branch)

    def discard(self, branch: Branch | int) -> None:
        """Delete one of `branches`, given as itself or by index, and its files apart from those that you saved."""
        self._controller.discard(branch)

    @contextlib.contextmanager
    def at(self, step: int | Literal["best"]) -> Iterator[nn.Module]:
        """Lend the model as an evaluation after that step saw it: in eval mode, with any averaged weights.

        It takes what `rewind` takes. `eval`, `predict` and `worst` work inside; training, edits and saves are refused.
        On leaving, by an error too, all is as before, and no file has changed.

        Examples:
            >>> with trainer.at("best") as model:
            ...     torch.save(model.state_dict(), "best.pt")
        """
        with lending.at(self._controller, rewind_target(step)):
            yield self.model

    def trace(self, fn: Callable[[Any], Any], every: int | None = None, name: str | None = None) -> History:
        """A curve that was never logged: `fn(model)` at each multiple of `every`, by default at about 50 steps.

        The model is as `at` gives it, without gradients. `fn` returns a number or a dict of numbers. `name` names the
        number, by default after `fn`; a dict's keys become "<name>/<key>". The result shows as a plot, and the panel's
        chart gains the curves too. The run is left as it is.

        Examples:
            >>> trainer.trace(lambda model: trainer.eval(test), every=100)
        """
        return trace(self._controller, fn, None if every is None else count("every", every), name)

    def suspects(self, k: int = 10, decode: Decode | None = None) -> list[Sample]:
        """The `k` training rows most likely to be mislabelled: those with the highest mean loss over the whole run.

        The result is as `worst`'s. Each `output` is from before the model had learnt the label by heart.

        Examples:
            >>> rows = [sample.index for sample in trainer.suspects(50)]
            >>> trainer.rewind(0)
            >>> trainer.set(exclude=rows)
        """
        with self._controller.looking("suspects"):
            decode = self._inspector.take_decode(decode)
            return Samples(self._inspector.of_training(suspects.suspects(self._controller, count("k", k))), decode)

    def check(self) -> list[Finding]:
        """Look for mistakes in the model, the loss and the data, by a few seconds of experiments that are undone.

        Call it before training or at any point in it. The result shows each finding with its evidence and remedy,
        and says what could not be checked.

        Examples:
            >>> for finding in trainer.check():
            ...     print(finding.kind, finding.text)
        """
        with self._controller.looking("check"):
            findings = check(self._engine, self._controller.timeline.visits, self._controller.before_batch)
            findings[:] = self._inspector.with_origins(list(findings), self.total_steps_done)
            return findings

    def inspect(self, step: int | None = None, *, decode: Decode | None = None) -> Inspection:
        """Make a step again under instruments: its samples' losses, its layers, and why it spiked or failed.

        By default that is the step that failed, else the newest. The run is left as it is. `decode` is as in `worst`.

        Examples:
            >>> trainer.inspect(412).samples[:3]
        """
        with self._controller.looking("inspect"):
            self._inspector.take_decode(decode)
            return self._inspector.inspect(None if step is None else count("step", step))

    def worst(self, k: int = 10, data: arguments.Data | None = None, *, decode: Decode | None = None) -> list[Sample]:
        """The `k` evaluation samples with the highest loss, each with `index`, `loss`, `input`, `output`, `target`.

        A notebook shows them as images or as a table. `decode` turns a list of token ids into text for that, and is
        kept for later calls and for the panel. Of the evaluation data, and of any stream, it reads `eval_batches`.

        Examples:
            >>> trainer.worst(5, decode=tokenizer.decode)
        """
        controller = self._controller
        controller.meet("worst")
        with controller.between_steps(), self._engine.journal.holding():
            source, decode = controller.evaluation_source(data), self._inspector.take_decode(decode)
            is_limited = data is None or data is self._engine.builder.given.eval_data or source.length is None
            most = self.config.eval_batches if is_limited else None
            found = worst(
                self._engine.parts, source, count("k", k), most, controller.before_batch, self._engine.notices
            )
            return Samples(
                with_frame_index(found, self._engine.builder.given.eval_data if data is None else data), decode
            )

    def find_lr(self, low: float = 1e-6, high: float = 10.0, *, steps: int = 100) -> RangeTest:
        """Train briefly at a rising rate, and undo it all. The result shows a plot and has a `suggestion`.

        Examples:
            >>> trainer.set(lr=trainer.find_lr().suggestion or 1e-3)
        """
        self._controller.take_over("find_lr")
        with self._controller.between_steps():
            return range_test(self._engine, low, high, count("steps", steps))

    def dashboard(self) -> None:
        """Show the live panel in this cell. A bare `trainer` at the end of a cell does the same."""
        self._display.dashboard()

    def plot(self, *, log: bool = False, rates: bool = False) -> Any:
        """The curves as a matplotlib `Figure`. `log`: a log scale for losses. `rates`: add rate and gradient norm."""
        return figure_of(self._display.read(), log=log, rates=rates)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if not name.startswith("_") and "_controller" in vars(self):
            parts = self._engine.parts
            if text := assignment_notice(name, value, parts.settings, vars(self._engine.builder.given), parts.knobs):
                self._engine.notices.once(text)

    def __repr__(self) -> str:
        return f"Trainer({type(self.model).__name__}, step={self.total_steps_done}, epochs_done={self.epochs_done})"

    def _ipython_display_(self) -> None:
        if self.config.display in ("auto", "dashboard"):
            self.dashboard()
        else:
            print(self)

    def _as_entry(self) -> Entry:
        history = self.history._cut(self.history._lengths())
        summary = self._files.exporter.summary(history, self._engine.loop.progress)
        return Entry(self.config.run_name, summary, lambda: history, self.output_path)

    @property
    def model(self) -> nn.Module:
        """The model being trained, on its device."""
        return self._engine.parts.objective.model

    @property
    def device(self) -> torch.device:
        """Where the model is. Make the tensors that you give it there: `torch.randn(16, 2, device=trainer.device)`."""
        return self._engine.parts.hardware.device

    @property
    def criterion(self) -> Any:
        """The `loss` argument, or what the recipe or model supplied."""
        return self._engine.parts.objective.criterion

    @property
    def optimizer(self) -> Any:
        """The optimizer, or a list when there are several."""
        return _one_or_list([group.optimizer for group in self._engine.parts.groups])

    @property
    def scheduler(self) -> Any:
        """The scheduler or None; with several optimizers, a list with one entry for each."""
        return _one_or_list([group.scheduler for group in self._engine.parts.groups])

    @property
    def config(self) -> TrainerConfig:
        """This run's own settings. A value assigned here takes effect at the next call, or after the running hook."""
        return self._engine.builder.draft.config

    @property
    def args(self) -> TrainingArgs:
        """Where this run started from."""
        return self._args

    @property
    def rank(self) -> int:
        """This process's number among those that train together; 0 when it trains alone."""
        return self._engine.ranks.rank

    @property
    def total_steps_done(self) -> int:
        """The number of finished updates."""
        return self._engine.loop.progress.step

    @property
    def epochs_done(self) -> int:
        """The number of finished epochs."""
        return self._engine.loop.progress.epoch

    @property
    def target(self) -> Target:
        """The score that picks the best model: its `name`, and its `mode`, "min" or "max"."""
        return self._engine.parts.target

    @property
    def best_loss(self) -> float:
        """The best value of `config.target_loss` so far; infinite before the first."""
        best = self._engine.loop.progress.best
        return self._engine.parts.target.sign * math.inf if best is None else best

    @property
    def output_path(self) -> Path:
        """This run's folder. It is made at the first write."""
        return self._files.path

    @property
    def last(self) -> StepResult | None:
        """The newest step's result. Just after a load or a rewind, it may lack the batch and the outputs."""
        return self._engine.loop.last or recorded_result(self.history, self.total_steps_done)

    @property
    def history(self) -> History:
        """Every recorded loss, metric, rate and event."""
        return self._engine.journal.history

    @property
    def branches(self) -> list[Branch]:
        """The futures that `rewind` and `switch` have left, oldest first."""
        branches = list(self._controller.timeline.rewinder.branches)
        for number, branch in enumerate(branches, 1):
            branch._name = functools.partial(_name_of_branch, self.history, number)
        return branches

    @property
    def replaying(self) -> bool:
        """True while the hooks of earlier steps run again, as in `rewind`, `at` and `inspect`.

        A callback that writes files or prints should then do nothing.
        """
        return self._engine.activity.is_replaying

    @property
    def status(self) -> str:
        """One of "ready", "running", "finished", "paused", "stopped", "interrupted" and "failed"."""
        return self._engine.activity.status

    @property
    def error(self) -> BaseException | None:
        """The exception that ended the last background run, if one did."""
        return self._engine.activity.error


def _name_of_branch(present: History, count: int, branch: History) -> str:
    return branch_names([branch], present, count)[0]


def _one_or_list(items: list[Any]) -> Any:
    return items if len(items) > 1 else next(iter(items), None)
