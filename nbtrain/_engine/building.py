"""Build the parts of a run from the constructor's arguments and the settings."""

import math
from collections import Counter
from typing import Any

import torch
from torch import nn

from nbtrain._compat import huggingface
from nbtrain._engine import switching
from nbtrain._engine.devices import accelerators_of, choose_device, place, refuse_sharded
from nbtrain._engine.groups import Group
from nbtrain._engine.hooks import Hooks, for_trainer
from nbtrain._engine.metrics import target_sign
from nbtrain._engine.modules import Modes, in_eval_mode, start_pretrained_parts
from nbtrain._engine.optimizers import listed, make_optimizers, make_schedulers
from nbtrain._engine.placing import Placer
from nbtrain._engine.precision import Precision
from nbtrain._engine.ranks import join, local_rank
from nbtrain._engine.run import Run
from nbtrain._engine.state import has_state
from nbtrain._engine.undo import Undo
from nbtrain._errors import ConfigError, some
from nbtrain._nested import sketch, unwrap
from nbtrain._seeding import CPU, KeptRandomState, derive, seed_all
from nbtrain.data._arrays import is_array
from nbtrain.data._choosing import make_source, probe
from nbtrain.data._frames import column_labels, in_column_order
from nbtrain.data._sources import Source
from nbtrain.optim._configured import cadence_notice, counts_updates, pick
from nbtrain.recipes import Recipe
from nbtrain.recipes._choosing import asked_for, for_model


def build_model(run: Run, model: Any) -> None:
    """The ranks, the seed, the recipe, and the model on its device."""
    config = run.config
    built, notes = model if isinstance(model, nn.Module) else None, list[str]()
    if built is not None:
        refuse_sharded(built)
    run.device = choose_device(config.device, built, local_rank(run.args), notes.append)
    run.accelerators = () if run.device is CPU else (run.device,)
    run.ranks = join(run.args, run.device)
    for note in notes:
        run.notice(note)
    seed = int(torch.randint(2**31, (), device="cpu")) if config.training_seed is None else config.training_seed
    vars(config)["training_seed"] = run.seed = run.ranks.gather(seed)[0]
    asked = asked_for(run.given.recipe, config)
    recipe = asked or Recipe()
    recipe._bind(run.trainer, config)
    with KeptRandomState(run.accelerators):
        seed_all(derive(run.seed, "model"), 0, run.accelerators)
        model = recipe.get_model(model)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model is {sketch(model)}; expected a torch module, or a function config -> module.")
    if isinstance(model, nn.parallel.DistributedDataParallel):  # the updater sums gradients itself, once a step
        model = model.module
    refuse_sharded(model)
    place(model, run.device, may_be_spread=config.device == "auto")
    start_pretrained_parts(unwrap(model))
    run.model, run.accelerators = model, accelerators_of(model, run.device)
    run.modes, run.recipe = Modes(model), asked or for_model(model, config)
    run.recipe._bind(run.trainer, config, model)
    run.recipe._data = run.given.train_data, run.given.eval_data


def build_recipe(run: Run) -> None:
    run.recipe = asked_for(run.given.recipe, run.config) or for_model(run.model, run.config)
    run.recipe._bind(run.trainer, run.config, run.model)
    run.recipe._data = run.given.train_data, run.given.eval_data


def build_parts(run: Run) -> None:
    """All that depends on the model."""
    criterion = run.recipe.get_criterion() if run.given.loss is None else run.given.loss
    run.criterion = list(criterion) if isinstance(criterion, list | tuple) else criterion
    if isinstance(run.given.loss, type | str):
        raise ConfigError(f"loss is {run.given.loss!r}; expected an instance or a function, as in nn.MSELoss().")
    for part in (*listed(run.criterion), *run.metrics.objects.values()):
        if isinstance(part, nn.Module):
            part.to(run.device)
    for metric in run.metrics.objects.values() if run.ranks.size > 1 else ():
        for part in metric.modules() if isinstance(metric, nn.Module) else ():
            vars(part).update(sync_on_compute=False, _to_sync=False)  # torchmetrics; the evaluation gathers for it
    run.placer, run.precision = Placer(run.device, run.model), precision_for(run)
    _materialise(run, build_data(run))
    run.ranks.follow_first([*run.model.parameters(), *run.model.buffers()])
    build_target(run)
    build_groups(run)


def precision_for(run: Run) -> Precision:
    return Precision(run.config, run.device, run.model, run.notice_once)


def source_for(run: Run, data: Any, name: str, **options: Any) -> Source:
    """A source of batches for evaluating or predicting, unless `options` say otherwise."""
    config = run.config
    options = {"batch_size": config.eval_batch_size or config.batch_size, "sharded": run.ranks.size > 1, **options}
    # A collate function made for (x, y) samples would fail on the bare inputs that predict() may be given.
    collate_fn = None if is_array(data) and not is_array(run.given.train_data) else run.given.collate_fn
    return make_source(
        in_column_order(data, run.columns, name),
        name,
        collate_fn=collate_fn,
        adapt_collate=lambda dataset, given: huggingface.collate_for(dataset, run.model, given),
        check_finite=config.check_finite_data,
        **options,
    )


def build_data(run: Run) -> Any:
    """The training and evaluation sources. Returns a batch of the first, if one could be had for free."""
    config, recipe = run.config, run.recipe
    with KeptRandomState():
        seed_all(derive(run.seed, "loaders"))
        train, valid = (
            recipe.get_train_dataloader(run.given.train_data),
            recipe.get_eval_dataloader(run.given.eval_data),
        )
    run.columns = column_labels(train) or column_labels(valid)
    recipe._labels.columns = []
    for_training = {"batch_size": config.batch_size, "shuffle": config.shuffle, "drop_last": config.drop_last}
    sources = {
        "eval_data": None if valid is None else source_for(run, valid, "eval_data"),
        "train_data": None if train is None else source_for(run, train, "train_data", **for_training),
    }
    batch = None
    for name, source in sources.items():
        if source is not None:
            source.seed, source.stride = run.seed, run.ranks.size
            if (batch := probe(source, name)) is not None:
                recipe._check_batch(batch, run.criterion, source.whole)
    run.train, run.valid = sources["train_data"], sources["eval_data"]
    recipe._steps_per_epoch, recipe._samples = run.steps_per_epoch, run.train and run.train.samples  # type: ignore[assignment]
    return batch


def _materialise(run: Run, batch: Any) -> None:
    """Give lazy modules their shapes now, since optimizers, snapshots and `load` need them."""
    if run.train is None or not any(map(nn.parameter.is_lazy, (*run.model.parameters(), *run.model.buffers()))):
        return
    with KeptRandomState(run.accelerators), in_eval_mode([run.model, *run.criteria()]), torch.no_grad():
        batch = run.train.get(0, 0)[0] if batch is None else batch
        seed_all(derive(run.seed, "lazy"), 0, run.accelerators)
        batch = run.prepare(batch)
        with run.computing():
            run.recipe.eval_step(batch, run.criterion)


def build_target(run: Run) -> None:
    target = (run.config.target_loss or run.recipe._target).removeprefix("eval/")
    run.target, run.sign = target, target_sign(target, run.config.target_mode)
    for group in run.groups:
        _aim_plateau(run, group)


def _aim_plateau(run: Run, group: Group) -> None:
    mode = "min" if run.sign > 0 else "max"
    if group.is_plateau and group.scheduler.mode != mode:
        if run.config.lr_scheduler is None:
            run.notice(
                f"The plateau schedule watches {run.target}, so its mode is now {mode!r}. target_loss= picks another."
            )
        vars(group.scheduler).update(mode=mode, mode_worse=run.sign * math.inf, best=run.sign * math.inf)


def build_groups(run: Run) -> None:
    """The optimizers with their schedules, and the hooks, which they may have too."""
    config, recipe = run.config, run.recipe
    if recipe.order not in ("joint", "alternating"):
        raise ConfigError(f"A recipe's order must be 'joint' or 'alternating'; got {recipe.order!r}.")
    named = recipe.get_parameter_groups()
    optimizers = make_optimizers(run, named)
    if len(named) > 1 and len(optimizers) != len(named):
        raise ConfigError(f"The recipe has the groups {list(named)}, but there are {len(optimizers)} optimizers.")
    names = list(named) if len(named) == len(optimizers) else [str(index) for index in range(len(optimizers))]
    run.groups = []
    for index, (name, optimizer, scheduler) in enumerate(
        zip(names, optimizers, make_schedulers(run, optimizers, names), strict=True)
    ):
        by_name = pick(config.lr_scheduler, index, len(names), "lr_scheduler") is not None
        by_name |= isinstance(run.given.scheduler, type)
        group = Group(name, optimizer, scheduler, per_update=counts_updates(config, scheduler), holds=by_name)
        _aim_plateau(run, group)
        run.groups.append(group)
        if guess := cadence_notice(config, scheduler):
            run.notice_once(guess)
    build_clipping(run)
    run.alternates = len(run.groups) > 1 and recipe.order == "alternating"
    run.changes_part_way = run.alternates or recipe._steps_itself or any(g.needs_closure for g in run.groups)
    refresh(run)
    check_update(run)
    _report_ownership(run)
    run.hooks = Hooks([recipe, unwrap(run.model), *listed(run.criterion), *optimizers, *run.callbacks], recipe)
    listeners = run.hooks.listeners["on_train_step_start"]
    early = [part for part in (recipe, *run.callbacks) if getattr(part, "on_train_step_start", None) in listeners]
    run.early_parts = [for_trainer(part, run.trainer) for part in early if has_state(part)]
    switching.for_training(optimizers)


def build_clipping(run: Run) -> None:
    for index, group in enumerate(run.groups):
        group.configured_clip = pick(run.config.grad_clip, index, len(run.groups), "grad_clip")


def refresh(run: Run) -> None:
    """Look at the model again, since the user may have changed it between calls."""
    for group in run.groups:
        group.refresh()
    run.modules = list(unwrap(run.model).named_modules())
    everything = [p for _, module in run.modules for p in module._parameters.values() if p is not None]
    run.parameters = list({id(p): p for p in everything + [p for g in run.groups for p in g.parameters]}.values())
    run.undo = Undo([run.model, *run.criteria()], filter(has_state, [run.recipe]))


def reposition(run: Run) -> str:
    """After a change of batch size, go on from the same sample, or as near before it as the new batches allow."""
    progress, size = run.progress, run.train.batch_size if run.train else None
    old, progress.batch_size = progress.batch_size, size or progress.batch_size
    if not size or not old or size == old or not progress.batch:
        return ""
    is_used_up = run.train is not None and progress.samples == run.train.samples
    progress.batch, again = (-(-progress.samples // size), 0) if is_used_up else divmod(progress.samples, size)
    progress.samples -= again
    return f"The batch size changed from {old} to {size}" + (f"; {again} samples repeat." if again else ".")


def check_update(run: Run) -> None:
    """Refuse the few combinations that cannot be made right."""
    if any(group.needs_closure for group in run.groups):
        if run.precision.scaler is not None:
            raise ConfigError(
                "An optimizer that takes a closure, such as LBFGS, cannot use fp16. Use precision='bf16'."
            )
        if len(run.groups) > 1 and not run.alternates:
            raise ConfigError("An optimizer that takes a closure must be the only one, or alternate with the others.")
    if run.recipe._steps_itself and (run.config.grad_accum_steps > 1 or run.ranks.size > 1):
        raise ConfigError(
            "The model's optimize() steps its own optimizers, so nbtrain cannot accumulate its gradients or sum them "
            "over ranks. Use one process and grad_accum_steps=1, or give the model a train_step instead."
        )


def _report_ownership(run: Run) -> None:
    counts = Counter(id(p) for group in run.groups for p in group.parameters)
    named = [(name, counts[id(p)]) for name, p in unwrap(run.model).named_parameters() if p.requires_grad]
    if named and not any(count for _, count in named):
        raise ConfigError("The optimizer has none of this model's parameters. Was it built for an earlier model?")
    if unowned := [name for name, count in named if count == 0]:
        run.notice(f"These parameters are in no optimizer, so they will not train: {some(unowned)}.", once=True)
    of_model = set(map(id, run.model.parameters()))
    of_loss = [(f"{type(one).__name__}.{name}", p) for one in run.criteria() for name, p in one.named_parameters()]
    if idle := [name for name, p in of_loss if p.requires_grad and not counts[id(p)] and id(p) not in of_model]:
        run.notice_once(
            f"The loss has parameters that are in no optimizer, so they will not train: {some(idle, 4)}. Pass an "
            "optimizer that has them and the model's; or, if they are fixed, call requires_grad_(False) on them."
        )
    if doubled := [name for name, count in named if count > 1]:
        run.notice(f"These parameters are in two optimizers, so both update them: {some(doubled)}.", once=True)
