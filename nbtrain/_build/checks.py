"""Refuse the few combinations that cannot be made right, and name what will not work as the user may expect."""

from collections import Counter
from collections.abc import Sequence

import torch

from nbtrain._build.arguments import Arguments
from nbtrain._build.parts import Parts
from nbtrain._compat import coqui
from nbtrain._errors import ConfigError, some
from nbtrain._hardware.devices import refuse_offloaded
from nbtrain._nested import unwrap
from nbtrain._notices import Notices
from nbtrain._shards import is_shard, refusal, units_of
from nbtrain._step.groups import Group, alternate
from nbtrain._step.objective import Objective
from nbtrain.optim._submodules import submodules_of

_INTO_THE_MODEL = "Make its parameters part of the model, and compute the loss in the model's forward."
# Each keeps a state of its parameter's shape, so the state can be cut as the weights are.
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")


def check_update(parts: Parts) -> None:
    objective, groups = parts.objective, parts.groups
    refuse_for_shards(parts)
    if parts.data.train is not None:
        refuse_offloaded(objective.model)
    if any(group.needs_closure for group in groups):
        if objective.precision.scaler is not None:
            raise ConfigError(
                "An optimizer that takes a closure, such as LBFGS, cannot use fp16. Use precision='bf16'."
            )
        if len(groups) > 1 and not alternate(objective.recipe, groups):
            raise ConfigError("An optimizer that takes a closure must be the only one, or alternate with the others.")
    if objective.conventions.steps_own_optimizers and parts.settings.grad_accum_steps * parts.hardware.ranks.size > 1:
        raise ConfigError(
            "The model steps its own optimizers, in optimize() or with automatic_optimization = False, so nbtrain "
            "cannot accumulate its gradients or sum them over ranks. Use one process and grad_accum_steps=1."
        )


def refuse_for_shards(parts: Parts) -> None:
    objective, groups, settings = parts.objective, parts.groups, parts.settings
    if units_of(objective.criteria()):
        raise ConfigError(f"nbtrain cannot train with a loss that is under fully_shard. {_INTO_THE_MODEL}")
    if parts.hardware.lockstep is None:
        return
    trained = {parameter for group in groups for parameter in group.parameters if parameter.requires_grad}
    if any(p in trained and not is_shard(p) for loss in objective.criteria() for p in loss.parameters()):
        raise refusal("Training the parameters of a loss", _INTO_THE_MODEL)
    if objective.precision.scaler is not None:
        raise refusal("precision='fp16'", "Use precision='bf16', or fully_shard's own mp_policy.")
    if objective.conventions.steps_own_optimizers or (len(groups) > 1 and not parts.has_one_loss):
        raise refusal("An optimizer with a loss or a pass of its own", "Give all optimizers one loss.")
    for group in groups:
        kind = type(group.optimizer)
        if kind.__name__ not in _ELEMENTWISE or getattr(torch.optim, kind.__name__) is not kind:
            raise refusal(f"The optimizer {kind.__name__}", f"Use one of torch's {', '.join(_ELEMENTWISE)}.")
        if whole := {p for p in group.parameters if p.requires_grad and not is_shard(p)}:
            names = [name for root in objective.modules() for name, p in root.named_parameters() if p in whole]
            raise refusal(
                f"Training {some(names, 3) or 'a parameter'}, which fully_shard has not covered,",
                "Call fully_shard on the whole model last, and build any optimizer of yours after that.",
            )
    if parts.averages:
        raise refusal("A callback that averages weights, such as EMA,", "Leave it out.")
    if drawn := [type(callback).__name__ for callback in parts.callbacks if hasattr(callback, "_draw")]:
        raise refusal(f"{drawn[0]}, which rank 0 draws alone,", "Leave that callback out.")
    if not settings.save_frozen:
        raise refusal("save_frozen=False", "Leave that setting out.")
    if settings.keep_past_mb:
        raise refusal("keep_past_mb", "After a restart, the run reaches back to its oldest checkpoint.")


def refuse_foreign_optimizer(objective: Objective, groups: Sequence[Group]) -> None:
    trainable = {p for p in objective.model.parameters() if p.requires_grad}
    if trainable and trainable.isdisjoint(p for group in groups for p in group.parameters):
        raise ConfigError("The optimizer has none of this model's parameters. Was it built for an earlier model?")


def report_ownership(objective: Objective, groups: Sequence[Group], notices: Notices) -> None:
    """Name the trainable parameters that no optimizer has, or that two have."""
    owners = Counter(p for group in groups for p in group.parameters)
    named = [(name, p) for name, p in unwrap(objective.model).named_parameters() if p.requires_grad]
    if unowned := [name for name, p in named if not owners[p]]:
        notices.once(
            f"These parameters are in no optimizer, so they will not train: {some(unowned)}. To train them, add them "
            "with optimizer.add_param_group()."
        )
    if doubled := [name for name, p in named if owners[p] > 1]:
        notices.once(f"These parameters are in two optimizers, so both update them: {some(doubled)}.")
    of_model = set(objective.model.parameters())
    of_loss = [
        (f"{type(one).__name__}.{name}", p) for one in objective.criteria() for name, p in one.named_parameters()
    ]
    if idle := [name for name, p in of_loss if p.requires_grad and not owners[p] and p not in of_model]:
        notices.once(
            f"The loss has parameters that are in no optimizer, so they will not train: {some(idle, 4)}. Pass an "
            "optimizer that has them and the model's; or, if they are fixed, call requires_grad_(False) on them."
        )


def report_unused_settings(parts: Parts, given: Arguments, asked: set[str], notices: Notices) -> None:
    is_made_elsewhere = given.optimizer is not None or coqui.config_in(unwrap(parts.objective.model)) is not None
    is_made_elsewhere |= parts.objective.conventions.makes_own_optimizers
    for name in sorted({"lr", "weight_decay"} & asked) if is_made_elsewhere else ():
        if name == "lr" and any(submodules_of(group.optimizer) for group in parts.groups):
            continue
        value, own = getattr(parts.settings, name), [group.built.defaults.get(name) for group in parts.groups]
        if value is not None and own != (value if isinstance(value, list) else [value] * len(own)):
            notices.say(
                f"{name}={value} is not used, since the optimizer has its own. Change that with set({name}=...)."
            )
    train = parts.data.train
    if parts.settings.drop_last and "drop_last" in asked and getattr(given.train_data, "drop_last", None) is False:
        notices.say("drop_last is not used, since your DataLoader makes the batches. Give it drop_last=True.")
    if parts.settings.group_by_length and "group_by_length" in asked and train and not train.is_grouped:
        notices.say("group_by_length is not used. It needs shuffle=True, and a Dataset or a list of samples to batch.")
    if "batch_size" in asked and isinstance(given.train_data, list) and train and not train.batch_size:
        notices.say(
            "batch_size is not used: the items of a list are taken for batches. If they are samples, pass "
            "collate_fn=torch.utils.data.default_collate."
        )
