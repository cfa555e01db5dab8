"""Train an unchanged LightningModule."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from nbtrain._adapters.lightning import modules, steps
from nbtrain._adapters.lightning.logbook import Logbook
from nbtrain._adapters.lightning.memory import ModuleMemory
from nbtrain._adapters.lightning.modules import written
from nbtrain._adapters.lightning.optimizers import Counted, clip_gradients, optimizers_and_schedules
from nbtrain._adapters.lightning.schedules import Schedule, due, scheduler_for, schedules_in
from nbtrain._adapters.lightning.trainer import LightningTrainer
from nbtrain._compat.conventions import BEFORE_EPOCH_END, Conventions, Pace
from nbtrain._errors import ConfigError
from nbtrain._nested import unwrap
from nbtrain.recipes._base import Context, Recipe

_MOMENTS = ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
_TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_METHODS = (
    *(f"on_{phase}_{moment}" for phase in ("train", "validation", "predict") for moment in _MOMENTS),
    *("training_step", "validation_step", "predict_step", "configure_optimizers", "lr_scheduler_step", *_TRANSFERS),
    *("prepare_data", "setup", "configure_model", "train_dataloader", "val_dataloader", "on_fit_start", "on_fit_end"),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    "configure_gradient_clipping",
)


class LightningModel(Recipe, Conventions):
    """Calls the module's methods at the moments at which Lightning's trainer does."""

    memory: ModuleMemory

    @staticmethod
    def is_for(model: Any) -> bool:
        return modules.is_module(unwrap(model))

    def _study_model(self) -> None:
        super()._study_model()
        self._module: Any = unwrap(self.model)
        modules.refuse_unsupported(self._module)
        self._methods = {name: method for name in _METHODS if (method := written(self._module, name))}
        self._users_step = self._methods.get("training_step")
        self.steps_own_optimizers = not self._module.automatic_optimization
        self.memory, self._stand_in = ModuleMemory(self._module), LightningTrainer(self)
        self.phase, self.loaders = "train", dict[str, Any]()
        self.optimizers: list[Any] = []
        self.schedules: list[Schedule] = []
        self._logbook = Logbook(self._module, self.memory)
        self._to_finish: tuple[Any, ...] = ()  # the arguments of an `on_train_batch_end` that is due
        self._backed: list[torch.Tensor] = []  # the losses of this step's `manual_backward`

    @property
    def context(self) -> Context:
        return self._context

    @property
    def data_module(self) -> Any:
        return self._context.data_module

    @property
    def batch_index(self) -> int:
        return self.batch_number + self.first_batch * (self.phase == "train")

    @property
    def batches_in_epoch(self) -> float:
        return -(-(self._context.batches or 0) // self._context.ranks.size) or math.inf

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """One of the module's methods, if it has it."""
        if (method := self._methods.get(name)) is None:
            return None
        with self._attached():
            return method(*arguments, **keywords)

    def _call_with_batch(self, name: str, *arguments: Any) -> Any:
        """The batch's index follows, if the method takes it."""
        if name not in self._methods:
            return None
        takes_index = steps.most_arguments(self._methods[name]) > len(arguments)
        return self._call(name, *arguments, *[self.batch_index] * takes_index)

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        """The stand-ins for Lightning's methods are there only meanwhile, so that the module can still be pickled."""
        ours = {"log": functools.partial(self._logbook.log, self), "optimizers": self._optimizers}
        ours |= {"manual_backward": self._manual_backward, "clip_gradients": clip_gradients, "print": self._print}
        holders = [vars(one) for one in self._lightning_modules if "log" not in vars(one)]
        for holder in holders:
            holder.update(ours, _trainer=self._stand_in)
        try:
            yield
        finally:
            for holder in holders:
                for name in ours:
                    holder.pop(name, None)

    @functools.cached_property
    def _lightning_modules(self) -> list[Any]:
        return list(filter(modules.is_module, self._module.modules()))

    # Building

    def listeners(self) -> Mapping[str, Callable[[Any], object]]:
        self.memory.list_metrics()  # listeners are listed anew whenever the model has changed
        vars(self).pop("_lightning_modules", None)
        return {
            "on_init_start": lambda _: self._set_up(),
            "on_train_epoch_start": lambda _: self._call("on_train_epoch_start"),
            "on_train_step_end": lambda _: self._finish_batch(),
            BEFORE_EPOCH_END: lambda _: self._end_epoch(),
            "on_fit_end": lambda _: (self._call("on_train_end"), self._call("on_fit_end")),
        }

    def _set_up(self) -> None:
        modules.set_up(self.data_module, self._context.ranks)
        with modules.same_draws():
            modules.prepare(self._module, lambda: self._call("prepare_data"), self._context.ranks)
            self._call("setup", "fit")
        self._call("configure_model")
        self._module.to(self.trainer.device)

    def start(self) -> None:
        self.optimizers = _listed(self.trainer.optimizer)
        self._call("on_fit_start")
        self._call("on_train_start")

    def hparams(self) -> Mapping[str, Any]:
        return {**getattr(self.data_module, "hparams", {}), **self._module.hparams}

    def get_optimizer(self) -> Any:
        self.makes_own_optimizers = "configure_optimizers" in self._methods and self.config.optimizer == "adam"
        if not self.makes_own_optimizers:
            return super().get_optimizer()
        made = self._call("configure_optimizers")
        self.optimizers, self.schedules = optimizers_and_schedules(made, is_automatic=not self.steps_own_optimizers)
        return self.optimizers

    def get_scheduler(self, optimizer: Any) -> Any:
        if self.config.lr_scheduler is not None or not self.schedules:
            self.schedules = []
            return super().get_scheduler(optimizer)
        return [scheduler_for(each, self.schedules) for each in _listed(optimizer)]

    def pace_of(self, scheduler: Any) -> Pace | None:
        if not (own := schedules_in(scheduler, self.schedules)):
            return None
        per_update = any(one.interval == "step" for one in own)
        return Pace(None if self.steps_own_optimizers else functools.partial(self._step_schedules, own), per_update)

    def _step_schedules(self, schedules: list[Schedule], per_update: bool) -> None:
        interval, done = ("step", self.batch_index + 1) if per_update else ("epoch", self.trainer.epochs_done)
        for scheduler, own_score in due(schedules, interval, done, self.memory.latest):
            score = None if own_score is None else self._context.ranks.gather(own_score)[0]
            if "lr_scheduler_step" in self._methods:
                self._call("lr_scheduler_step", scheduler, score)
            else:
                scheduler.step(*([] if score is None else [score]))

    def get_train_dataloader(self, data: Any) -> Any:
        with self._attached():
            self.loaders["train"] = modules.loader_of(self._module, "train_dataloader") if data is None else data
        return self.loaders["train"]

    def get_eval_dataloader(self, data: Any) -> Any:
        if data is None and self._context.train_data is None:
            with self._attached():
                data = modules.loader_of(self._module, "val_dataloader")
        if data is not None and self.steps_own_optimizers and "validation_step" not in self._methods:
            raise ConfigError(
                "The module has no validation_step, and its training_step updates it. Leave out the evaluation data."
            )
        self.loaders.setdefault("val", data)
        return data

    # Steps

    def format_batch(self, batch: Any) -> Any:
        batch = self._transfer("on_before_batch_transfer", batch, 0)
        return self._transfer("transfer_batch_to_device", batch, self.trainer.device, 0)

    def on_device(self, batch: Any) -> Any:
        return self._transfer("on_after_batch_transfer", batch, 0)

    def _transfer(self, name: str, batch: Any, *more: Any) -> Any:
        if own := written(self.data_module, name):
            vars(self.data_module)["trainer"] = self._stand_in
            return own(batch, *more)
        return self._call(name, batch, *more) if name in self._methods else batch

    def train_step(self, batch: Any, criterion: Any, optimizer_idx: int | None = None) -> tuple[Any, dict[str, Any]]:
        if self.batch_number and self._to_finish:  # an earlier batch of this step
            self._finish_batch()
        self._begin_batch(batch)
        if criterion is not None or self._users_step is None:
            outputs, losses = super().train_step(batch, criterion)
            result = losses["loss"]
        else:
            result = self._call_with_batch("training_step", batch)
            outputs, losses = steps.outputs_in(result), steps.losses_in(result, is_needed=not self.steps_own_optimizers)
        given = {"loss": result} if isinstance(result, torch.Tensor) else result or {}
        detached = {key: value.detach() if torch.is_tensor(value) else value for key, value in given.items()}
        self._to_finish = (detached, batch, self.batch_index)
        if not self.batch_number and not self.steps_own_optimizers and self.optimizers:
            self._call("on_before_zero_grad", self.optimizers[0])
        return outputs, losses

    def _begin_batch(self, batch: Any) -> None:
        self._logbook.begin_batch(batch)
        if self._call_with_batch(f"on_{self.phase}_batch_start", batch) == -1:
            raise ConfigError("on_train_batch_start returned -1 to end the epoch, which nbtrain does not support.")

    def _finish_batch(self) -> None:
        arguments, self._to_finish = self._to_finish, ()
        try:
            if arguments:
                self._call("on_train_batch_end", *arguments)
        finally:
            self._logbook.leave_batch()

    def before_backward(self, losses: dict[str, Any]) -> None:
        self._call("on_before_backward", losses["loss"])

    def after_backward(self) -> None:
        self._call("on_after_backward")

    def before_clipping(self) -> None:
        if self.optimizers:
            self._call("on_before_optimizer_step", self.optimizers[0])
            options = {"gradient_clip_val": self.config.grad_clip, "gradient_clip_algorithm": None}
            self._call("configure_gradient_clipping", self.optimizers[0], **options)

    def optimize(self, batch: Any, scaler: Any) -> tuple[Any, dict[str, Any]]:
        if scaler is not None:
            raise ConfigError(
                "A module with automatic_optimization = False cannot use fp16 here. Use precision='bf16'."
            )
        named, self._backed = dict(self._module.named_parameters()), []
        flags = {parameter: parameter.requires_grad for parameter in named.values()}
        for name, gradient in self.memory.gradients.items():
            if name in named and named[name].shape == gradient.shape:
                named[name].grad = gradient.to(named[name])
        try:
            outputs, losses = self.train_step(batch, None)
        except BaseException:
            for parameter, flag in flags.items():  # `toggle_optimizer` freezes the other optimizers' parameters
                parameter.requires_grad = flag
            raise
        self.memory.gradients = {name: p.grad for name, p in named.items() if p.grad is not None}
        return outputs, losses or {"loss": sum(self._backed) if self._backed else 0.0}

    def _manual_backward(self, loss: torch.Tensor, *arguments: Any, **keywords: Any) -> None:
        self._call("on_before_backward", loss)
        loss.backward(*arguments, **keywords)
        self._backed.append(loss.detach())
        self._call("on_after_backward")

    def _optimizers(self, use_pl_optimizer: bool = True) -> Any:
        def count() -> None:
            self.memory.optimizer_steps += 1

        before = functools.partial(self._call, "on_before_optimizer_step")
        listed = [Counted(one, before, count) if use_pl_optimizer else one for one in self.optimizers]
        return listed[0] if len(listed) == 1 else listed

    def _print(self, *values: Any, **options: Any) -> None:
        if not (self.trainer.rank or self.trainer.replaying):
            print(*values, **options)

    def _end_epoch(self) -> None:
        hook = functools.partial(self._call, "on_train_epoch_end")
        self._logbook.end_epoch(self.trainer, self._context.ranks.gather, hook)

    # Evaluation and prediction

    def mark(self) -> Callable[[], None]:
        return self.memory.mark(self._logbook)

    def begin_pass(self, phase: str) -> None:
        self.phase = phase
        self._logbook.begin_pass()
        self._call(f"on_{phase}_start")
        self._call(f"on_{phase}_epoch_start")

    def end_pass(self) -> dict[str, float]:
        hook = functools.partial(self._call, f"on_{self.phase}_epoch_end")
        scores = self._logbook.end_pass(self._context.ranks.gather, hook)
        self._call(f"on_{self.phase}_end")
        return scores

    def leave_pass(self) -> None:
        self.phase = "train"
        self._logbook.leave_batch()

    def eval_step(self, batch: Any, criterion: Any, optimizer_idx: int | None = None) -> tuple[Any, dict[str, Any]]:
        phase, self.phase = self.phase, "validation"
        try:
            self._begin_batch(batch)
            result, losses = None, dict[str, Any]()
            if criterion is None and "validation_step" in self._methods:
                result = self._call_with_batch("validation_step", batch)
                outputs, losses = steps.outputs_in(result), steps.validation_loss(result, self._logbook.of_batch)
            elif criterion is not None or self._users_step is None:
                outputs, losses = super().train_step(batch, criterion)
            if not losses:
                outputs, losses = steps.outputs_in(result), self._training_loss(batch)
            self._call_with_batch("on_validation_batch_end", result, batch)
            return outputs, losses
        finally:
            self.phase = phase

    def _training_loss(self, batch: Any) -> dict[str, Any]:
        """For a module whose validation tells of no loss. All else that its training step does is undone."""
        if self.steps_own_optimizers or self._users_step is None:
            return {"loss": math.nan}
        with self._logbook.forgetting():
            return steps.losses_in(self._call_with_batch("training_step", batch), is_needed=True)

    def predict_step(self, batch: Any) -> Any:
        self._begin_batch(batch)
        if "predict_step" in self._methods:
            outputs = self._call_with_batch("predict_step", batch)
        else:
            with self._attached():
                outputs = super().predict_step(batch)
        self._call_with_batch("on_predict_batch_end", outputs, batch)
        return outputs

    def metric_inputs(self, batch: Any, outputs: Any) -> tuple[Any, Any]:
        if outputs is None:
            raise ConfigError(
                "metrics= needs the model's outputs. Return them from the steps under 'logits', or use self.log."
            )
        return super().metric_inputs(batch, outputs)


def _listed(optimizer: Any) -> list[Any]:
    return optimizer if isinstance(optimizer, list) else [] if optimizer is None else [optimizer]
