"""What constructing a trainer does, in order."""

import weakref
from typing import Any

from torch import nn

from nbtrain._engine import building, edits, loading, settings
from nbtrain._engine.background import Background
from nbtrain._engine.hooks import HOOKS, Hooks
from nbtrain._engine.run import Run
from nbtrain._engine.saving import Saver
from nbtrain._engine.snapshots import Timeline
from nbtrain._errors import ConfigError
from nbtrain._history import History
from nbtrain._nested import unwrap

# Each model's newest history, which tells whether an earlier trainer has trained it.
_HISTORIES: "weakref.WeakKeyDictionary[nn.Module, History]" = weakref.WeakKeyDictionary()


def start(run: Run, model: Any) -> None:
    args = run.args
    if args.continue_path and args.restore_path:
        raise ConfigError("Give continue_path to go on with a run or restore_path to start a new one, not both.")
    building.build_model(run, model)
    inner = unwrap(run.model)
    for background in list(Background.running):
        if unwrap(background.run.model) is inner:
            background.end(("paused", "a new trainer has taken the model"))
    settings.note_applied(run)
    run.saver, run.timeline = Saver(run), Timeline()
    run.hooks = Hooks([run.recipe, inner], run.recipe)
    run.fire("on_init_start")  # a Coqui model may still change itself here
    building.build_parts(run)
    for knob in run.knobs.values():
        knob.apply(knob.initial)
    settings.note_applied(run, built=True)
    _report_unused_settings(run)
    first, listeners = len(Hooks([run.recipe, inner]).listeners[HOOKS[0]]), run.hooks.listeners
    listeners[HOOKS[0]] = listeners[HOOKS[0]][first:]
    run.fire("on_init_start")

    earlier = _HISTORIES.get(inner)
    if args.continue_path:
        loading.load(run, args.continue_path, same_folder=True)
    elif args.restore_path:
        loading.restore_model(run, args.restore_path, strict=True)
    elif earlier:
        run.notice(
            "An earlier trainer has trained this model, so this new run starts from trained weights. Build the "
            "model again for a fresh start, or call load() to go on with the earlier run."
        )
    if args.best_path:
        loading.take_best_loss(run, args.best_path)
    _HISTORIES[inner] = earlier or run.history
    run.fire("on_init_end")
    edits.apply_queued(run)


def _report_unused_settings(run: Run) -> None:
    asked = set() if run.args.continue_path else run.in_code
    for name in sorted({"lr", "weight_decay"} & asked) if run.given.optimizer is not None else ():
        value, own = getattr(run.config, name), [group.defaults.get(name) for group in run.groups]
        if value is not None and own != (value if isinstance(value, list) else [value] * len(own)):
            run.notice(
                f"{name}={value} is not used, since the optimizer has its own. Change that with set({name}=...)."
            )
    if "batch_size" in asked and isinstance(run.given.train_data, list) and run.train and not run.train.batch_size:
        run.notice(
            "batch_size is not used: the items of a list are taken for batches. If they are samples, pass "
            "collate_fn=torch.utils.data.default_collate."
        )
