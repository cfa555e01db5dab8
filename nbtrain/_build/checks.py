"""Refuse the few combinations that cannot be made right, and name what will not work as the user may expect."""

from collections import Counter
from collections.abc import Sequence

from nbtrain._build.arguments import Arguments
from nbtrain._build.parts import Parts
from nbtrain._compat import coqui
from nbtrain._config import TrainerConfig
from nbtrain._errors import ConfigError, some
from nbtrain._nested import unwrap
from nbtrain._notices import Notices
from nbtrain._step.groups import Group, alternate
from nbtrain._step.objective import Objective
from nbtrain.optim._submodules import submodules_of


def check_update(parts: Parts) -> None:
    objective, groups = parts.objective, parts.groups
    if any(group.needs_closure for group in groups):
        if objective.precision.scaler is not None:
            raise ConfigError(
                "An optimizer that takes a closure, such as LBFGS, cannot use fp16. Use precision='bf16'."
            )
        if len(groups) > 1 and not alternate(objective.recipe, groups):
            raise ConfigError("An optimizer that takes a closure must be the only one, or alternate with the others.")
    if objective.conventions.steps_own_optimizers and parts.batches_per_step > 1:
        raise ConfigError(
            "The model steps its own optimizers, in optimize() or with automatic_optimization = False, so nbtrain "
            "cannot accumulate its gradients or sum them over ranks. Use one process and grad_accum_steps=1."
        )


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
    if "batch_size" in asked and isinstance(given.train_data, list) and train and not train.batch_size:
        notices.say(
            "batch_size is not used: the items of a list are taken for batches. If they are samples, pass "
            "collate_fn=torch.utils.data.default_collate."
        )


def report_redeclared(config: TrainerConfig, notices: Notices) -> None:
    for name in sorted(config._redeclared() - {"hparams"}):
        if config[name]:
            notices.say(
                f"{type(config).__name__} declares {name} itself, so nbtrain leaves it to your code. To have nbtrain "
                f"use it, remove that field and pass {name}= to Trainer."
            )
