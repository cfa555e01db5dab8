"""The public face: wiring and delegation only."""

import math
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nbtrain._compat import coqui
from nbtrain._config import TrainerConfig, TrainingArgs
from nbtrain._debug import range_test, rewinding, worst
from nbtrain._engine import calls, edits, evaluation, goals, loading, requests, settings, starting
from nbtrain._engine.background import Background, event_loop
from nbtrain._engine.hooks import checked_callbacks
from nbtrain._engine.metrics import Metrics
from nbtrain._engine.progress import Call
from nbtrain._engine.run import Given, Run
from nbtrain._errors import ConfigError
from nbtrain._history import History
from nbtrain._results import RunResult, StepResult
from nbtrain._signals import signals
from nbtrain._ui import Display, figure_of

_settle = settings.settle  # the constructor's own `settings` hides the module
_Path = str | os.PathLike[str]


class Trainer:
    """A training run that you can step, watch, pause, change, rewind and resume.

    model: a module, or a function `config -> module`.
    train_data, eval_data: an array, tensor or frame, a tuple or dict of them, a Dataset, a DataLoader, or any
        re-iterable of batches.
    loss: `loss(model(x), y)` on `(x, y)` batches. Without it the model brings its own, as Coqui, Hugging Face and
        pythae models do.
    metrics: "accuracy", "mae", "mse", functions `(outputs, targets) -> value` or torchmetrics; a dict names them.
    optimizer, scheduler: a name, an instance, a function that makes one, or a list of those.
    recipe: a `Recipe` or its name, for models such as GANs and VAEs.
    callbacks: objects with hook methods (see `Callback`), or a `{hook: function}` dict.
    knobs: live settings of your own, as `{name: (value, (low, high), function)}`.
    collate_fn: makes a batch from a list of samples.
    config, settings: a `TrainerConfig`, which is copied, and any of its fields as keywords.
    args: a `TrainingArgs`, to continue a run or to start from saved weights.

    >>> trainer = Trainer(model, train, valid, loss=nn.CrossEntropyLoss(), metrics=["accuracy"], lr=3e-3)
    >>> trainer.fit(20)
    """

    def __init__(
        self,
        model: nn.Module | Callable[[Any], nn.Module],
        train_data: Any = None,
        eval_data: Any = None,
        *,
        loss: Any = None,
        metrics: Any = (),
        optimizer: Any = None,
        scheduler: Any = None,
        recipe: Any = None,
        callbacks: Any = (),
        knobs: Mapping[str, Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        config: TrainerConfig | None = None,
        args: TrainingArgs | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(args, TrainingArgs | None):
            raise ConfigError(f"args must be an nbtrain.TrainingArgs; got {args!r}.")
        args = TrainingArgs() if args is None else args.copy()
        given = Given(train_data, eval_data, loss, optimizer, scheduler, recipe, collate_fn)
        config, in_code = _settle(coqui.config_in(model) if config is None else config, args, given, settings)
        self._display = Display()
        self._run = run = Run(self, config, args, given, self._display)
        run.in_code, run.metrics = in_code, Metrics(metrics)
        run.callbacks, run.knobs = checked_callbacks(callbacks), edits.checked_knobs(knobs)
        weakref.finalize(self, self._display.close).atexit = False
        starting.start(run, model)

    def step(self, n: int = 1) -> StepResult | None:
        """Make `n` updates, across epoch ends, and return the last. Its gradients stay on the parameters."""
        calls.take_over(self._run, "step")
        calls.blocking(self._run, Call("step", "steps", self.total_steps_done + goals.count("n", n), is_single=n == 1))
        return self._run.last

    def run_epoch(self) -> RunResult:
        """Train to the next end of an epoch."""
        calls.take_over(self._run, "run_epoch")
        return calls.blocking(self._run, Call("epoch", "epochs", self.epochs_done + 1))

    def fit(self, epochs: int | None = None, *, steps: int | None = None) -> RunResult:
        """Train for that many more epochs or steps, then save.

        With neither: to the unfinished target of the last `fit`, even after `load`; else to `config.epochs` in all.
        An interrupt lets the step finish, saves, and raises `TrainingInterrupted`.
        """
        calls.take_over(self._run, "fit")
        return calls.blocking(self._run, goals.fit_call(self._run, epochs, steps))

    def start(self, epochs: int | None = None, *, steps: int | None = None) -> None:
        """As `fit`, in the background: the cell returns, and other cells see only whole steps.

        With no target left it trains until paused. See `status` and `error` for how it goes.
        """
        event_loop()
        calls.take_over(self._run, "start")
        Background(self._run, goals.fit_call(self._run, epochs, steps, background=True))

    def pause(self, reason: str = "") -> None:
        """End the running call after this step, without saving."""
        requests.end(self._run, "paused", reason)

    def stop(self, reason: str = "") -> None:
        """End the running call after this step, and save."""
        requests.end(self._run, "stopped", reason)

    def set(self, **values: Any) -> None:
        """Edit the live run: `lr`, `weight_decay`, `grad_clip` or a knob. The edit is recorded and saved.

        A schedule goes on, scaled to the new rate. With several optimizers give one value, a list, or a dict by name.

        >>> trainer.set(lr=1e-4)
        """
        requests.edit(self._run, values)

    def skip_batch(self) -> None:
        """Pass over the batch that a failed step would try again; with accumulation, its whole window."""
        calls.take_over(self._run, "skip_batch")
        with calls.looking(self._run):
            edits.skip_batch(self._run)
        self._run.failure = None
        self._display.changed(self._run)

    def eval(self, data: Any = None) -> dict[str, float]:
        """The loss and metrics on `data`, by default `eval_data`. Training is not affected."""
        return requests.evaluate(self._run, data)

    def predict(self, data: Any) -> Any:
        """The model's outputs for `data`, in order, on the CPU. Targets in the data are ignored."""
        return requests.predict(self._run, data)

    def test_run(self) -> Any:
        """Run the recipe's or the model's own `test_run`, in eval mode, and return its result."""
        with calls.looking(self._run), evaluation.undisturbed(self._run):
            signals.abandonable = True
            return self._run.recipe.test_run()

    def save(self, path: _Path | None = None) -> Path:
        """Write a checkpoint, by default into the run's folder, and return its path. It is never pruned."""
        return requests.save(self._run, path)

    def save_best_model(self) -> Path | None:
        """Evaluate, and write the best model's file if no earlier model was better. Otherwise return None."""
        return requests.save_best(self._run)

    def load(self, path: _Path | None = None) -> Path:
        """Continue a run from a file or run folder, from its very next batch. A load that fails changes nothing.

        Without a path: the newest run of this `run_name` under `config.output_path` that fits the model.
        """
        calls.take_over(self._run, "load")
        with calls.looking(self._run):
            loaded = loading.load(self._run, path)
        self._display.changed(self._run)
        return loaded

    def restore_model(self, path: _Path, strict: bool = True) -> Path:
        """Take only the weights of a checkpoint. With `strict=False`, take those that fit and name the rest."""
        calls.take_over(self._run, "restore_model")
        with calls.looking(self._run):
            return loading.restore_model(self._run, path, strict=strict)

    def rewind(self, step: int) -> None:
        """Go back to any earlier step, with everything as it was then. The abandoned future joins `branches`."""
        calls.take_over(self._run, "rewind")
        rewinding.rewind(self._run, goals.count("step", step))

    def switch(self, branch: "rewinding.Branch | int") -> None:
        """Go to the end of one of `branches`, given as itself or by index. The present line becomes a branch."""
        calls.take_over(self._run, "switch")
        rewinding.switch(self._run, branch)

    def worst(self, k: int = 10, data: Any = None) -> list[worst.Sample]:
        """The `k` evaluation samples with the highest loss, each with `index`, `loss`, `input`, `output`, `target`."""
        with calls.looking(self._run):
            return worst.worst(self._run, requests.evaluation_source(self._run, data), goals.count("k", k))

    def find_lr(self, low: float = 1e-6, high: float = 10.0, *, steps: int = 100) -> range_test.RangeTest:
        """Train briefly at a rising rate, and undo it all. The result shows a plot and has a `suggestion`."""
        calls.take_over(self._run, "find_lr")
        with calls.looking(self._run):
            return range_test.range_test(self._run, low, high, goals.count("steps", steps))

    def dashboard(self) -> None:
        """Show the live panel in this cell. A bare `trainer` at the end of a cell does the same."""
        self._display.dashboard(self._run)

    def plot(self, *, log: bool = False, rates: bool = False) -> Any:
        """The curves as a matplotlib `Figure`. `log`: a log scale for losses. `rates`: add rate and gradient norm."""
        return figure_of(self._run, log=log, rates=rates)

    def __repr__(self) -> str:
        return f"Trainer({type(self.model).__name__}, step={self.total_steps_done}, epochs_done={self.epochs_done})"

    def _ipython_display_(self) -> None:
        if self.config.display in ("auto", "dashboard"):
            self.dashboard()
        else:
            print(self)

    @property
    def model(self) -> nn.Module:
        """The model being trained, on its device."""
        return self._run.model

    @property
    def device(self) -> torch.device:
        """Where the model is. Make the tensors that you give it there: `torch.randn(16, 2, device=trainer.device)`."""
        return self._run.device

    @property
    def criterion(self) -> Any:
        """The `loss` argument, or what the recipe or model supplied."""
        return self._run.criterion

    @property
    def optimizer(self) -> Any:
        """The optimizer, or a list when there are several."""
        return _one_or_list([group.optimizer for group in self._run.groups])

    @property
    def scheduler(self) -> Any:
        """The scheduler or None; with several optimizers, a list with one entry for each."""
        return _one_or_list([group.scheduler for group in self._run.groups])

    @property
    def config(self) -> TrainerConfig:
        """This run's own settings. A value assigned here takes effect at the next call."""
        return self._run.config

    @property
    def args(self) -> TrainingArgs:
        """Where this run started from."""
        return self._run.args

    @property
    def rank(self) -> int:
        """This process's number among those that train together; 0 when it trains alone."""
        return self._run.ranks.rank

    @property
    def total_steps_done(self) -> int:
        """The number of finished updates."""
        return self._run.progress.step

    @property
    def epochs_done(self) -> int:
        """The number of finished epochs."""
        return self._run.progress.epoch

    @property
    def best_loss(self) -> float:
        """The best value of `config.target_loss` so far; infinite before the first."""
        best = self._run.progress.best
        return self._run.sign * math.inf if best is None else best

    @property
    def output_path(self) -> Path:
        """This run's folder. It is made at the first write."""
        return self._run.saver.folder.path

    @property
    def last(self) -> StepResult | None:
        """The newest step's result."""
        return self._run.last

    @property
    def history(self) -> History:
        """Every recorded loss, metric, rate and event."""
        return self._run.history

    @property
    def branches(self) -> "list[rewinding.Branch]":
        """The futures that `rewind` and `switch` have left, oldest first."""
        return list(self._run.timeline.branches)

    @property
    def replaying(self) -> bool:
        """True while a rewind runs the hooks again. A callback that writes or logs should then do nothing."""
        return self._run.replaying

    @property
    def status(self) -> str:
        """One of "ready", "running", "finished", "paused", "stopped", "interrupted" and "failed"."""
        return self._run.status

    @property
    def error(self) -> BaseException | None:
        """The exception that ended the last background run, if one did."""
        return self._run.error


def _one_or_list(items: list[Any]) -> Any:
    return items if len(items) > 1 else next(iter(items), None)
