"""The public face: typed arguments, docstrings, and delegation."""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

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
from nbtrain._control import starting
from nbtrain._control.commands import Edit, End, Rewind, Save, SkipBatch
from nbtrain._control.controller import Controller
from nbtrain._control.goals import count, rewind_target
from nbtrain._control.link import Link
from nbtrain._debug.checks import check
from nbtrain._debug.findings import Finding
from nbtrain._debug.inspecting import Inspector
from nbtrain._debug.inspection import Inspection
from nbtrain._debug.range_test import RangeTest, range_test
from nbtrain._debug.samples import Decode, Sample, Samples
from nbtrain._debug.worst import worst
from nbtrain._errors import ConfigError
from nbtrain._history import History
from nbtrain._loop.dispatcher import Dispatcher
from nbtrain._loop.journal import Journal
from nbtrain._loop.loop import Loop
from nbtrain._notices import Notices
from nbtrain._results import RunResult, StepResult
from nbtrain._signals import signals
from nbtrain._step.metrics import Metrics
from nbtrain._store.branches import Branch, Entry
from nbtrain._store.exporting import Exporter
from nbtrain._store.files import Files
from nbtrain._ui import Display, figure_of
from nbtrain._ui.remote.feed import Feed
from nbtrain.callbacks import Checkpoint

_Path = str | os.PathLike[str]
_Options = dict[str, Any] | list[dict[str, Any]]
_T = TypeVar("_T")


class _Attribute(Generic[_T]):
    """As `property`, but an attribute of the user's own with the same name hides it, where a property would raise."""

    def __init__(self, read: Callable[[Any], _T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, trainer: Any, kind: type | None = None) -> _T:
        return self if trainer is None else self._read(trainer)  # type: ignore[return-value]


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
            them.
        optimizer: A name, an instance, a function that makes one, or a list of those. By default, Adam.
        scheduler: The same, for the schedule of the learning rate.
        recipe: How the loss is computed. A function `(model, batch) -> loss`, which may also return a dict with "loss"
            or `(outputs, that dict)`; or a `Recipe` or its name, for models such as GANs and VAEs.
        callbacks: Objects with hook methods (see `Callback`), or a `{hook: function}` dict.
        knobs: Live settings of your own, as `{name: (value, (low, high), function)}`.
        collate_fn: Makes a batch from a list of samples.
        extra_eval: More evaluation sets by name. Their scores are recorded as "eval/<name>/<metric>".
        config: A `TrainerConfig`, which is copied; or a dict, or a config of Coqui's.
        args: A `TrainingArgs`, to continue a run or to start from saved weights.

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

        self._display = Display()
        self._feed = Feed(self._display)
        self._notices = notices = Notices(self._feed.notice)
        self._builder = builder = Builder(
            model, given, draft, args, Metrics(metrics), checked_knobs(knobs), trainer, notices
        )
        dispatcher = Dispatcher(trainer)
        self._loop = loop = Loop(builder, Journal(), dispatcher, notices)
        self._files = files = Files(Exporter(builder), builder.parts.hardware.ranks, notices)
        self._controller = controller = Controller(builder, loop, dispatcher, files, notices)
        self._display.link = self._feed.link = Link(self, controller, builder, loop, files)
        self._inspector = Inspector(builder, loop, controller.visits)
        controller.driver.view, controller.inspect_for_view = self._feed, self._inspector.report
        controller.saving.has_own_cadence = any(isinstance(listener, Checkpoint) for listener in listeners)
        weakref.finalize(self, self._display.close).atexit = False
        starting.start(
            builder, controller, dispatcher, listeners, loop.journal.history, files.exporter.base, args, notices
        )

    def step(self, n: int = 1) -> StepResult | None:
        """Make `n` updates, across epoch ends, and return the last. Its gradients stay on the parameters.

        Examples:
            >>> result = trainer.step()
            >>> result.loss, result.batch, result.layers
        """
        self._controller.step(count("n", n))
        return self._loop.last

    def run_epoch(self) -> RunResult:
        """Train to the next end of an epoch."""
        return self._controller.run_epoch()

    def fit(self, epochs: int | None = None, *, steps: int | None = None) -> RunResult:
        """Train for that many more epochs or steps, then save.

        With neither, it finishes the last `fit`, even after a `load`. Otherwise it trains up to `config.epochs`.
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
        self._loop.log(name, value)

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
        with self._controller.between_steps(), self._loop.journal.holding():
            source = self._builder.source_for(data, in_order=True)
            return self._builder.parts.evaluator.predict(source, self._controller.before_batch, seed)

    def test_run(self) -> Any:
        """Run the recipe's or the model's own `test_run`, in eval mode, and return its result."""
        with self._controller.between_steps(), self._builder.parts.evaluator.undisturbed():
            signals.abandonable = True
            return self._builder.parts.objective.recipe.test_run()

    def save(self, path: _Path | None = None, *, keep: bool = True) -> Path:
        """Write a checkpoint, by default into the run's folder, and return its path.

        It is never pruned. With `keep=False` it counts as an automatic one, of which `save_n_checkpoints` are kept.
        """
        return self._controller.submit(Save(path, keep))

    def save_best_model(self) -> Path | None:
        """Evaluate, and write the best model's file if no earlier model was better. Otherwise return None."""
        return self._controller.save_best()

    def load(self, path: _Path | None = None) -> Path:
        """Continue a run from a file or run folder, from its very next batch. A load that fails changes nothing.

        Without a path: the newest run of this `run_name` under `config.output_path` that fits the model.

        Examples:
            >>> trainer.load()
            >>> trainer.fit()  # to where the interrupted fit was going
        """
        return self._controller.load(path)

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

    def check(self) -> list[Finding]:
        """Look for mistakes in the model, the loss and the data, by a few seconds of experiments that are undone.

        Call it before training or at any point in it. The result shows each finding with its evidence and remedy,
        and says what could not be checked.

        Examples:
            >>> for finding in trainer.check():
            ...     print(finding.kind, finding.text)
        """
        with self._controller.looking("check"):
            return check(self._builder, self._loop, self._controller.visits, self._controller.before_batch)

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
        kept for later calls and for the panel.

        Examples:
            >>> trainer.worst(5, decode=tokenizer.decode)
        """
        controller = self._controller
        with controller.between_steps(), self._loop.journal.holding():
            source, decode = controller.evaluation_source(data), self._inspector.take_decode(decode)
            found = worst(self._builder.parts, source, count("k", k), controller.before_batch, self._notices)
            return Samples(found, decode)

    def find_lr(self, low: float = 1e-6, high: float = 10.0, *, steps: int = 100) -> RangeTest:
        """Train briefly at a rising rate, and undo it all. The result shows a plot and has a `suggestion`.

        Examples:
            >>> trainer.set(lr=trainer.find_lr().suggestion or 1e-3)
        """
        self._controller.take_over("find_lr")
        with self._controller.between_steps():
            driver = self._controller.driver
            return range_test(self._builder, self._loop, driver, self._notices, low, high, count("steps", steps))

    def dashboard(self) -> None:
        """Show the live panel in this cell. A bare `trainer` at the end of a cell does the same."""
        self._display.dashboard()

    def plot(self, *, log: bool = False, rates: bool = False) -> Any:
        """The curves as a matplotlib `Figure`. `log`: a log scale for losses. `rates`: add rate and gradient norm."""
        return figure_of(self._display.read(), log=log, rates=rates)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if not name.startswith("_") and "_controller" in vars(self):
            parts = self._builder.parts
            is_true = name == "device" and str(value) == str(parts.hardware.device)
            if not is_true and (
                text := assignment_notice(name, value, parts.settings, vars(self._builder.given), parts.knobs)
            ):
                self._notices.once(text)

    def __repr__(self) -> str:
        return f"Trainer({type(self.model).__name__}, step={self.total_steps_done}, epochs_done={self.epochs_done})"

    def _ipython_display_(self) -> None:
        if self.config.display in ("auto", "dashboard"):
            self.dashboard()
        else:
            print(self)

    def _as_entry(self) -> Entry:
        history = self.history._cut(self.history._lengths())
        summary = self._files.exporter.summary(history, self._loop.progress)
        return Entry(self.config.run_name, summary, lambda: history, self.output_path)

    @property
    def model(self) -> nn.Module:
        """The model being trained, on its device."""
        return self._builder.parts.objective.model

    @_Attribute
    def device(self) -> torch.device:
        """Where the model is. Make the tensors that you give it there: `torch.randn(16, 2, device=trainer.device)`."""
        return self._builder.parts.hardware.device

    @property
    def criterion(self) -> Any:
        """The `loss` argument, or what the recipe or model supplied."""
        return self._builder.parts.objective.criterion

    @property
    def optimizer(self) -> Any:
        """The optimizer, or a list when there are several."""
        return _one_or_list([group.optimizer for group in self._builder.parts.groups])

    @property
    def scheduler(self) -> Any:
        """The scheduler or None; with several optimizers, a list with one entry for each."""
        return _one_or_list([group.scheduler for group in self._builder.parts.groups])

    @property
    def config(self) -> TrainerConfig:
        """This run's own settings. A value assigned here takes effect at the next call, or after the running hook."""
        return self._builder.draft.config

    @property
    def args(self) -> TrainingArgs:
        """Where this run started from."""
        return self._args

    @property
    def rank(self) -> int:
        """This process's number among those that train together; 0 when it trains alone."""
        return self._builder.parts.hardware.ranks.rank

    @property
    def total_steps_done(self) -> int:
        """The number of finished updates."""
        return self._loop.progress.step

    @property
    def epochs_done(self) -> int:
        """The number of finished epochs."""
        return self._loop.progress.epoch

    @_Attribute
    def target(self) -> Target:
        """The score that picks the best model: its `name`, and its `mode`, "min" or "max"."""
        return self._builder.parts.target

    @property
    def best_loss(self) -> float:
        """The best value of `config.target_loss` so far; infinite before the first."""
        best = self._loop.progress.best
        return self._builder.parts.target.sign * math.inf if best is None else best

    @property
    def output_path(self) -> Path:
        """This run's folder. It is made at the first write."""
        return self._files.path

    @property
    def last(self) -> StepResult | None:
        """The newest step's result."""
        return self._loop.last

    @property
    def history(self) -> History:
        """Every recorded loss, metric, rate and event."""
        return self._loop.journal.history

    @property
    def branches(self) -> list[Branch]:
        """The futures that `rewind` and `switch` have left, oldest first."""
        return list(self._controller.rewinder.branches)

    @property
    def replaying(self) -> bool:
        """True while a rewind runs the hooks again. A callback that writes files or prints should then do nothing."""
        return self._controller.activity.is_replaying

    @property
    def status(self) -> str:
        """One of "ready", "running", "finished", "paused", "stopped", "interrupted" and "failed"."""
        return self._controller.activity.status

    @property
    def error(self) -> BaseException | None:
        """The exception that ended the last background run, if one did."""
        return self._controller.activity.error


def _one_or_list(items: list[Any]) -> Any:
    return items if len(items) > 1 else next(iter(items), None)
