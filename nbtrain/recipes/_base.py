"""`Recipe`: the supervised recipe, and the base of all others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from nbtrain._compat import coqui, huggingface
from nbtrain._config import TrainerConfig
from nbtrain._errors import ConfigError
from nbtrain._hardware.ranks import Ranks
from nbtrain._nested import unwrap
from nbtrain.optim._configured import configured_optimizer, configured_scheduler
from nbtrain.recipes._calling import Forward, entries, logits_of, losses_in, split
from nbtrain.recipes._labels import LabelCheck
from nbtrain.recipes._weighing import BroadcastGuard, class_weight


class Context(NamedTuple):
    """What a recipe is told of the run that it serves."""

    trainer: Callable[[], Any]  # a weak reference
    config: TrainerConfig
    model: nn.Module | None  # None until `get_model` has made it
    train_data: Any
    eval_data: Any
    steps_per_epoch: int | None = None
    samples: int | None = None
    batches: int | None = None  # in an epoch, on all ranks together
    ranks: Ranks = Ranks()
    data_module: Any = None


class Recipe:
    """Builds the parts of a run and computes its losses. Override what differs for your model.

    As it stands it computes `loss(model(x), y)`; without a loss, it takes the one in the model's result. The
    trainer does the rest: backward, precision, accumulation, clipping and the update. Methods can use
    `self.model`, `self.config` and `self.trainer`. A recipe may also have hooks and a `state_dict`, as a callback.

    Examples:
        >>> class Denoising(Recipe):
        ...     def train_step(self, batch, criterion, optimizer_idx=None):
        ...         outputs = self.model(batch + 0.1 * torch.randn_like(batch))
        ...         return outputs, {"loss": criterion(outputs, batch)}
    """

    order: Literal["joint", "alternating"] = "joint"
    """With several optimizers: one forward pass and then all updates, or a pass and an update for each in turn."""

    model: nn.Module
    config: TrainerConfig

    _context = Context(lambda: None, TrainerConfig(), None, None, None)
    _users_step: Any = None  # the user's function that `train_step` hands each batch to
    _inputs = 0  # how many of a supervised batch's items are the model's inputs, once that is known

    @property
    def trainer(self) -> Any:
        """The trainer that is using this recipe."""
        return self._context.trainer()

    def get_model(self, model: Any) -> nn.Module:
        """The module to train, from the trainer's `model` argument: a module, or a function of the config."""
        is_built = isinstance(model, nn.Module) or not callable(model)
        return model if is_built else model(coqui.in_own_class(self.config))

    def get_criterion(self) -> Any:
        """The criterion, or a list of them, when the trainer is given no `loss`."""
        return None

    def get_parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """The parameters of each optimizer, by name. With several, `<name>_loss` trains the group `<name>`."""
        return {"model": list(self.model.parameters())}

    def get_optimizer(self) -> Any:
        """An optimizer for each parameter group, when the trainer is given none: one, or a list."""
        groups = list(self.get_parameter_groups().values())
        made = [configured_optimizer(self.config, self.model, p, i, len(groups)) for i, p in enumerate(groups)]
        return made if len(made) > 1 else made[0]

    def get_scheduler(self, optimizer: Any) -> Any:
        """A scheduler or None for the optimizer, or a list for a list, when the trainer is given none."""
        several = optimizer if isinstance(optimizer, list) else [optimizer]
        made = [
            configured_scheduler(self.config, one, index, len(several), self._context.steps_per_epoch)
            for index, one in enumerate(several)
        ]
        return made if isinstance(optimizer, list) else made[0]

    def get_train_dataloader(self, data: Any) -> Any:
        """The training data, in any form that `Trainer` takes, from its `train_data` argument."""
        return data

    def get_eval_dataloader(self, data: Any) -> Any:
        """The evaluation data, from the trainer's `eval_data` argument or the one given to `eval`."""
        return data

    def format_batch(self, batch: Any) -> Any:
        """Rearrange a batch before it is moved to the device."""
        return batch

    def train_step(self, batch: Any, criterion: Any, optimizer_idx: int | None = None) -> tuple[Any, dict[str, Any]]:
        """Compute `(outputs, losses)` for one batch, without calling `backward`.

        `losses["loss"]` is minimised, and every entry is recorded. Two entries are special: "weight" is what the
        batch counts for in means (default: its samples), and a false `update_<group>` skips that group's update.
        `optimizer_idx` is given only when optimizers alternate. To pass over a corrupt batch, return None.
        """
        if criterion is None:
            return self._with_own_loss(self._forward.with_labels(batch), optimizer_idx)
        if type(batch) in (tuple, list) and len(batch) == 2 and type(batch[0]) is torch.Tensor:
            outputs, targets = self.model(batch[0]), batch[1]
        else:
            inputs, targets = split(batch)
            named = type(inputs) is tuple and len(inputs) == 1 and isinstance(inputs[0], Mapping)
            outputs = self._call_model(inputs[0] if named else inputs, whole_batch=False)
        self._inputs = len(batch) - 1 if isinstance(batch, tuple | list) else 0
        logits = logits_of(outputs)
        self._labels.check(criterion, logits, targets)
        loss = self._guard.call(criterion, logits, targets)
        losses = dict(loss) if isinstance(loss, dict) else {"loss": loss}
        weight = class_weight(criterion, targets)
        if weight is not None:
            losses["weight"] = weight
        return outputs, losses

    def eval_step(self, batch: Any, criterion: Any, optimizer_idx: int | None = None) -> tuple[Any, dict[str, Any]]:
        """As `train_step`, in evaluation mode and without gradients.

        By default it calls `train_step`, so override it if that augments the batch. Whatever it changes in the
        recipe's `state_dict` is undone after the evaluation.
        """
        if optimizer_idx is None:
            return self.train_step(batch, criterion)
        return self.train_step(batch, criterion, optimizer_idx)

    def predict_step(self, batch: Any) -> Any:
        """The model's outputs for a batch, which may or may not have targets."""
        if type(batch) in (tuple, list) and isinstance(batch[0], Mapping):
            return self._call_model(batch[0])
        if type(batch) in (tuple, list) and self._inputs:
            return self._call_model(batch[: self._inputs], whole_batch=False)
        return self._call_model(batch)

    def metric_inputs(self, batch: Any, outputs: Any) -> tuple[Any, Any]:
        """The `(outputs, targets)` that metrics are given."""
        targets = batch[1] if type(batch) in (tuple, list) and len(batch) == 2 else split(batch)[1]
        logits = logits_of(outputs)
        if logits is not outputs and self.trainer.criterion is None:
            self._tokens.observe(entries(outputs).get("loss"), logits, targets)
            return self._tokens.paired(logits, targets)
        return logits, targets

    def test_run(self) -> Any:
        """A sample run of your own, for `trainer.test_run()`. By default, the model's `test_run(trainer)`."""
        own = getattr(unwrap(self.model), "test_run", None)
        if own is None:
            raise ConfigError("Neither the model nor the recipe has a test_run method.")
        return own(self.trainer)

    def _study_model(self) -> None:
        """Work out what depends on the model, when the recipe is given one that it did not have."""
        self._forward, self._guard = Forward(self.model), BroadcastGuard()
        self._tokens, self._labels = huggingface.Tokens(self.model), LabelCheck()

    def _forget_run(self) -> None:
        """Drop what belongs to an earlier trainer's run."""

    def _with_own_loss(self, batch: Any, optimizer_idx: int | None) -> tuple[Any, dict[str, Any]]:
        return self._losses_of(self._call_model(batch, optimizer_idx), batch)

    def _losses_of(self, outputs: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
        losses, labels = losses_in(outputs), batch.get("labels") if isinstance(batch, Mapping) else None
        if labels is not None:
            self._tokens.observe(losses.get("loss"), logits_of(outputs), labels)
        tokens = self._tokens.weight(labels, batch.get("shift_labels") if isinstance(batch, Mapping) else None)
        return outputs, losses if tokens is None else {"weight": tokens, **losses}

    def _call_model(self, inputs: Any, optimizer_idx: int | None = None, *, whole_batch: bool = True) -> Any:
        args, keywords = self._forward.arguments(inputs, whole_batch=whole_batch)
        if self._forward.pythae:
            keywords = {"epoch": self.trainer.epochs_done + 1, "dataset_size": self._context.samples, "uses_ddp": False}
        elif not args and self._forward.needs_asking_for_loss and self.trainer.criterion is None:
            keywords.setdefault("return_loss", True)
        elif optimizer_idx is not None and "optimizer_idx" in self._forward.names:
            keywords["optimizer_idx"] = optimizer_idx
        try:
            return self.model(*args, **keywords)
        except Exception as error:
            if not args:
                self._forward.explain(error, self.model, keywords)
            raise


def bind(recipe: Recipe, context: Context) -> None:
    """Have a recipe serve this run."""
    if not all(map(_is_same, context, recipe._context)):  # a new object would pass for a change by hand
        recipe._context = context
    recipe.config = context.config
    if context.model is not None and (
        getattr(recipe, "model", None) is not context.model or not hasattr(recipe, "_forward")
    ):
        recipe.model = context.model
        recipe._study_model()


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) is int and one == other)


def has_unclear_targets(recipe: Recipe, batch: Any) -> bool:
    """Whether the user's own step is given several items that are no inputs of the model."""
    if type(batch) not in (tuple, list) or len(batch) < 3 or users_step(recipe) is None:
        return False
    is_default = type(recipe).metric_inputs.__module__.startswith("nbtrain.")
    has_forward = type(unwrap(recipe.model)).forward is not nn.Module.forward
    return is_default and not (has_forward and recipe._forward.can_take(len(batch) - 1))


def start_run(recipe: Recipe) -> None:
    recipe._forget_run()


def has_own_step(recipe: Recipe) -> bool:
    """Whether code of the user's reads the batches, so that we cannot know their form."""
    return users_step(recipe) is not None or type(recipe).format_batch is not Recipe.format_batch


def has_own_passes(recipe: Recipe) -> bool:
    """Whether code of the user's sees the batches of evaluations or predictions."""
    methods = (getattr(type(recipe), name) for name in ("eval_step", "predict_step", "metric_inputs"))
    return has_own_step(recipe) or not all(method.__module__.startswith("nbtrain.") for method in methods)


def users_step(recipe: Recipe) -> Any:
    """The user's own function that computes a step's losses, if there is one."""
    step = type(recipe).train_step
    return recipe._users_step if step.__module__.startswith("nbtrain.") else step


def taken_by_model(recipe: Recipe, inputs: Any) -> Any:
    """A dict of inputs without the entries that the model is not given, as far as that is known."""
    if not isinstance(inputs, Mapping) or has_own_step(recipe):
        return inputs
    return recipe._forward.arguments(inputs, whole_batch=True)[1] or inputs


def check_first_batches(recipe: Recipe, criterion: Any, firsts: Sequence[tuple[Any, Any]]) -> None:
    """Raise now if a step would find a key missing. Only the plain step can be foreseen.

    Each pair is a source's first batch and, where the data is arrays, all of it in a batch's form.
    """
    if has_own_step(recipe):
        return
    forward, recipe._labels = recipe._forward, LabelCheck()
    for batch, whole in firsts:
        forward.arguments(forward.with_labels(batch) if criterion is None else split(batch)[0], whole_batch=True)
        if criterion is None:
            continue
        if whole is not None and isinstance(column := split(whole)[1], torch.Tensor) and not column.is_sparse:
            recipe._labels.columns.append(column)
        if type(batch) in (tuple, list):
            recipe._inputs = len(batch) - 1
            forward.check_features(batch[0])
