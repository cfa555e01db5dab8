"""Run by two or three processes at once, on models that `fully_shard` has spread over them."""

import functools
import itertools
import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import CheckpointError, ConfigError, NonFiniteError, TrainingInterrupted
from nbtrain._folder.best import keeping
from nbtrain._folder.files import Files
from nbtrain._hardware import lockstep
from nbtrain.callbacks import EMA, EarlyStopping, LayerStats
from support import assert_best_agrees, assert_equal, at_step, data, noisy_net, pairs, plain_net
from support.pairs import ARGS, alone, on_rank_1, run_checks

RANK, SIZE, NAMES = ARGS.rank, int(os.environ["WORLD_SIZE"]), itertools.count()


class Net(nn.Module):
    """Its sizes do not divide evenly, `gain` is empty on all ranks but one, and two layers share their weight."""

    def __init__(self, config=None, way=""):
        super().__init__()
        self.way, self.gain = way, nn.Parameter(torch.ones(1))
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(n, 7), nn.Tanh()) for n in (4, 7)))
        self.one, self.tied, self.head = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 3)
        self.spares = nn.ModuleList(nn.Linear(4, 3) for _ in range(2))
        self.tied.weight = self.one.weight
        self.blocks[0].requires_grad_(way != "frozen")

    def forward(self, x):
        hidden = checkpoint(self.blocks, x, use_reentrant=False) if self.way == "checkpointed" else self.blocks(x)
        outputs = self.head(self.tied(self.one(hidden).tanh())) * self.gain
        for spare, rows in zip(self.spares, (x[:, 0] > 1.2, x[:, 1] > 1.2), strict=True):
            if self.way == "by the data" and rows.any():
                outputs = outputs + spare(x) * rows[:, None]
        return outputs


def shard(build, **options):
    def sharded(config):
        model = build(config)
        for part in (*getattr(model, "blocks", ()), model):
            fully_shard(part, **options)
        return model

    return sharded


def paired(model=Net, **options):
    return pairs.paired(model=shard(model), **{"run_name": f"run{next(NAMES)}", **options})


def weights(trainer):
    state = trainer.model.state_dict()
    return {name: one.full_tensor() if hasattr(one, "full_tensor") else one.clone() for name, one in state.items()}


def assert_alike(pair, one, rtol=2e-4):
    assert pair.total_steps_done == one.total_steps_done and set(pair.history) == set(one.history)
    torch.testing.assert_close(weights(pair), weights(one), rtol=rtol, atol=rtol / 10)
    for key in one.history:
        assert pair.history[key][:] == pytest.approx(one.history[key][:], rel=rtol, abs=0, nan_ok=True), key


def compare(accumulation=1, **options):
    pair = paired(batch_size=6, grad_accum_steps=accumulation, eval_batch_size=3, **options)
    one = alone(**{"model": Net, "batch_size": 6 * SIZE * accumulation, **options})
    pair.fit(2), one.fit(2)
    assert_alike(pair, one)
    return pair, one


def check_the_steps_are_those_of_one_process_at_the_joined_batch_size():
    for accumulation in (1, 2, 3):  # seven batches, the last of two samples; five to evaluate
        compare(accumulation, optimizer="momentum", grad_clip=0.3)
    pair, _ = compare(optimizer="adamw", weight_decay=0.1, lr_scheduler="cosine", lr={"blocks": 0.02, "": 0.01})
    assert all(part["fused"] for part in pair.optimizer.param_groups)
    for way in ("frozen", "checkpointed", "by the data"):
        compare(2, model=functools.partial(Net, way=way), optimizer="sgd", weight_decay=0.1, lr=0.1)
        compare(1, model=functools.partial(Net, way=way), optimizer="sgd", weight_decay=0.1, lr=0.1)
    for name in ("adam", "adamax", "nadam", "radam", "rmsprop", "adagrad", "adadelta"):
        pair, one = compare(optimizer=name, lr=1e-3)
        again = paired(optimizer=name, lr=1e-3, batch_size=6, eval_batch_size=3, run_name=pair.config.run_name)
        again.load()
        again.fit(1), one.fit(1)
        assert_alike(again, one)


def masked_mean(model, batch):
    x, y = batch
    counted = y >= 0
    losses = functional.cross_entropy(model(x), y.clamp(min=0), reduction="none")
    return {"loss": (losses * counted).sum() / counted.sum(), "weight": counted.sum()}


def check_batches_without_targets_and_batches_of_none():
    x, y = data()
    ignored = (x, y.masked_fill((torch.arange(38) // 6 == 1) | (torch.arange(38) % 5 == 0), -100))
    for options in ({}, {"recipe": masked_mean, "loss": None}):
        compare(train=ignored, shuffle=False, optimizer="sgd", lr=0.1, **options)
    batches = [None if number in (1, 2) else one for number, one in enumerate(DataLoader(TensorDataset(x, y), 6))]
    pair = paired(train=batches, optimizer="sgd", batch_size=..., valid=batches)
    one = alone(model=Net, train=batches, optimizer="sgd", batch_size=..., valid=batches, grad_accum_steps=SIZE)
    pair.fit(2), one.fit(2)
    assert_alike(pair, one)


def check_ranks_with_different_amounts_of_data():
    x, y = data()
    share = slice(0, 8) if RANK == 0 else slice(8, 38) if RANK == 1 else slice(0, 4)
    pair = paired(train=DataLoader(TensorDataset(x[share], y[share]), 4), batch_size=..., optimizer="sgd")
    pair.fit(2)
    assert pair.total_steps_done == 16
    one = alone(model=Net)
    one.model.load_state_dict(weights(pair))
    torch.testing.assert_close(pair.predict(x[share]), one.predict(x[share]))


def own_step(model, batch):
    outputs = model(batch[0])
    return outputs, {"loss": functional.cross_entropy(outputs, batch[1])}


def check_metrics_count_each_sample_once():
    def metrics():
        f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        return {"accuracy": "accuracy", "eval/f1": f1, "eval/largest": lambda outputs, _: outputs.max()}

    for size in (3, 50):
        assert paired(metrics=metrics(), eval_batch_size=size).eval() == pytest.approx(
            alone(model=Net, metrics=metrics()).eval()
        )
    compare(metrics=["accuracy", "f1"], optimizer="sgd", train=data(5), valid=data(2))
    compare(recipe=own_step, loss=None, metrics={"mean": lambda outputs, _: outputs.mean()}, optimizer="sgd")
    compare(evaluate=lambda model: {"sum": model(data()[0]).abs().sum()}, optimizer="sgd")


def straight(steps, **options):
    trainer = paired(noisy_net, save_checkpoints=False, **options)
    trainer.fit(steps=steps)
    return trainer


def check_an_interrupt_resumes_and_rewinds_bit_for_bit():
    stop = on_rank_1(4, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(TrainingInterrupted, match="at step 4") as caught:
        paired(noisy_net, run_name="cut", save_step=2, callbacks=stop).fit(steps=9)
    resumed = paired(noisy_net, run_name="cut")
    assert resumed.load() == caught.value.checkpoint
    resumed.fit()
    assert_alike(resumed, straight(9), rtol=0)
    for step in (5, 3):  # from a snapshot, and from a file
        resumed.rewind(step)
        assert_alike(resumed, straight(step), rtol=0)
        assert_best_agrees(resumed)
    resumed.switch(0)
    assert_alike(resumed, straight(9), rtol=0)
    with resumed.at(6):
        assert resumed.eval() == straight(6).eval()
    resumed.model.eval()(data()[0])  # leaves the outermost module's weights whole
    resumed.model.train()
    assert resumed.find_lr(steps=10).rates
    resumed.step(2)
    assert_equal(weights(resumed), weights(straight(11)))
    assert not [edit for edit in resumed._engine.journal.edits if edit.kind == "change"]


def check_an_interrupt_in_an_evaluation():
    def interrupt(outputs, targets):
        if RANK == 1:
            signal.raise_signal(signal.SIGINT)
        return outputs.sum()

    def step(model, batch):
        outputs, losses = own_step(model, batch)
        return outputs, losses if model.training else {**losses, "sum": interrupt(outputs, None)}

    with pytest.raises(TrainingInterrupted, match="Saved"):
        paired(recipe=step, loss=None, eval_batch_size=1).fit(2)


def check_snapshots_hold_only_this_ranks_shards():
    wide = lambda _: nn.Sequential(nn.Linear(4, 1200), nn.Linear(1200, 1200), nn.Linear(1200, 3))  # noqa: E731
    for budget in (1000, 1):  # in memory, and on disk
        trainer = paired(wide, optimizer="sgd", lr=1e-3, snapshot_budget_mb=budget, save_checkpoints=False)
        first = weights(trainer)
        trainer.step(2)
        assert trainer._engine.snapshots.kept[0].size == pytest.approx(4 * 1200**2 / SIZE, rel=0.03)
        trainer.rewind(0)
        assert_equal(weights(trainer), first)


def check_a_checkpoint_is_the_ordinary_file():
    pair, one = compare(run_name="file", optimizer="adamw")
    path, whole_path = pair.save(), one.save(f"whole-{RANK}.pth.tar")
    ours, theirs = torch.load(path, weights_only=True), torch.load(whole_path, weights_only=True)
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=2e-4, atol=2e-5)
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=1e-3, atol=1e-6)
    assert {type(value) for value in ours["model"].values()} == {torch.Tensor}
    assert ours["model"]["one.weight"].data_ptr() == ours["model"]["tied.weight"].data_ptr()
    assert_best_agrees(pair)
    to_one = alone(model=Net, batch_size=6 * SIZE, optimizer="adamw")
    to_pair = paired(batch_size=6, optimizer="adamw", eval_batch_size=3)
    to_one.load(path), to_pair.load(whole_path)
    for trainer in (pair, one, to_one, to_pair):
        trainer.fit(1)
    for trainer in (pair, to_one, to_pair):
        assert_alike(trainer, one)
    to_pair.restore_model(path)
    assert_equal(weights(to_pair), dict(ours["model"]))


def check_edits_and_changes_by_hand():
    pair, one = compare(optimizer="momentum")
    for change in (
        lambda trainer: trainer.set(lr=0.05, grad_clip=0.1),
        lambda trainer: trainer.model.blocks[1].requires_grad_(False),
        lambda trainer: trainer.model.requires_grad_(True),
        lambda trainer: trainer.model.head.weight.data.mul_(0.5),
        lambda trainer: trainer.set(lr={"head": 0.1}),
    ):
        change(pair), change(one)
        pair.fit(1), one.fit(1)
        assert_alike(pair, one)
    pair.rewind(-5), one.rewind(-5)
    assert_alike(pair, one)
    ours, theirs = pair.step().layers, one.step().layers
    assert list(ours) == list(theirs) and all(ours[name] == pytest.approx(theirs[name], rel=1e-3) for name in theirs)
    asking = paired(callbacks=[on_rank_1(2, lambda t: t.pause()), on_rank_1(3, lambda t: t.save())])
    assert (asking.fit().status, asking.total_steps_done) == ("paused", 2)
    asking.step(2)
    assert (asking.output_path / "checkpoint_3.pth.tar").exists()
    assert paired(lr=0, callbacks=EarlyStopping(2)).fit().status == "stopped"


def check_a_failure_on_all_ranks_is_saved_and_the_run_goes_on():
    x, y = data()
    x[8 * SIZE + 9] = torch.inf
    trainer = paired(train=(x, y), shuffle=False, check_finite_data=False)
    for _ in range(2):
        with pytest.raises(NonFiniteError, match="at step 2"):
            trainer.fit()
    assert_equal(dict(torch.load(trainer.output_path / "checkpoint_1.pth.tar")["model"]), weights(trainer))
    trainer.skip_batch()
    trainer.run_epoch()
    assert all(value.isfinite().all() for value in weights(trainer).values())
    fussy = lambda model, batch: own_step(model, batch) if len(batch[0]) > 1 else {}["one sample"]  # noqa: E731
    trainer = paired(recipe=fussy, loss=None, valid=data(3 * SIZE + 1), eval_batch_size=3)
    with pytest.raises(KeyError, match="one sample"):  # also on the ranks that only stand in
        trainer.fit()
    assert list(trainer.output_path.glob("checkpoint*")) and trainer.save().exists()
    failing, sound = paired(), paired()
    failing.step(1), sound.step(3)
    hook = failing.model.blocks[1][0].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        failing.step()
    hook.remove()
    failing.step(2)
    assert_alike(failing, sound, rtol=0)


def check_a_change_by_hand_in_one_ranks_shard_is_every_ranks_edit_and_gets_a_file_of_its_own():
    trainer = paired()
    trainer.step(2)
    base, saved = trainer.save(), {}
    for value in (0.5, 0.25):
        trainer.load(base)
        trainer.model.gain.data.fill_(value)  # its one value lies on rank 0
        saved[value] = trainer.save()
    for value, path in saved.items():
        trainer.load(path)
        assert weights(trainer)["gain"].item() == value
    trainer.step(2)
    then = weights(trainer)
    trainer.step(2)
    assert [edit.kind for edit in trainer._engine.journal.edits] == ["change"]
    trainer.rewind(4)
    assert_equal(weights(trainer), then)


def check_an_evaluation_after_a_pass_that_failed_inside_the_model():
    trainer = paired(save_checkpoints=False)
    trainer.step(2)
    before = trainer.eval()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trainer.predict(torch.zeros(5, 9))
    assert trainer.eval() == before


def improving(**options):
    """Each step is evaluated, and gives a best model."""
    scores = itertools.count()
    return paired(
        run_eval_steps=1, evaluate=lambda _: {"score": next(scores)}, target_loss="score", target_mode="max", **options
    )


def check_a_full_disk_at_the_best_model_ends_the_call_on_all_ranks():
    full = mock.patch("nbtrain.io._writing.synced", side_effect=OSError(28, "No space"))
    with full, pytest.raises(CheckpointError, match="No space"):
        (trainer := paired()).fit(3)
    assert trainer.save("elsewhere.pth.tar").exists()

    def let_it_be_overdue(trainer):
        trainer._controller.saving.best._due = 0.0

    for callbacks in ([], at_step(3, let_it_be_overdue)):  # it waits for the end of the call, or until it is due
        with mock.patch.object(keeping, "_BEST_SECONDS", 1e6):
            (trainer := improving(callbacks=callbacks, batch_size=2)).step(1)
            with full, pytest.raises(CheckpointError, match="No space"):
                trainer.step(4)
        assert trainer.total_steps_done == (3 if callbacks else 5)
        trainer.step(2)
        assert torch.load(trainer.output_path / "best_model.pth.tar")["step"] == trainer.total_steps_done


def check_a_full_disk_between_calls_is_raised_on_all_ranks():
    full = mock.patch("nbtrain.io._writing.synced", side_effect=OSError(28, "No space"))
    with mock.patch.object(keeping, "_BEST_SECONDS", 1e6):
        (trainer := improving(batch_size=2)).step(), trainer.step()  # the second best model waits
        with full, pytest.raises(CheckpointError, match="No space"):
            trainer.fit(1)
    trainer.step(2), trainer.save()
    then = weights(trainer)
    with full, pytest.raises(CheckpointError, match="No space"):
        trainer.rewind(2)
    assert_equal(weights(trainer), then)
    trainer.load()
    with mock.patch.object(Path, "write_bytes", side_effect=OSError(28, "No space")):
        for call in (trainer.save, trainer.step):
            with pytest.raises(CheckpointError, match="No space"):
                call()
    trainer.rewind(2)
    assert trainer.total_steps_done == 2 and trainer.save().exists()


def check_a_nan_is_saved_while_a_best_model_waits_for_a_slow_disk():
    (x, y), write_best = data(), Files.write_best
    x[3 * 2 * SIZE] = torch.inf
    trainer = improving(train=(x, y), batch_size=2, shuffle=False, check_finite_data=False)

    def slowly(files, contents, first_step):
        time.sleep(3 * (contents["step"] == 3))
        write_best(files, contents, first_step)

    with (
        mock.patch.object(keeping, "_BEST_SECONDS", 1e6),
        mock.patch.object(lockstep, "_AFTER_FAILURE", 2.0),
        mock.patch.object(Files, "write_best", slowly),
        pytest.raises(NonFiniteError, match="at step 4"),
    ):
        trainer.fit(1)
    assert (trainer.output_path / "checkpoint_3.pth.tar").exists()


def check_mixed_precision():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    one = alone(model=Net, batch_size=8 * SIZE, optimizer="sgd", lr=0.1)
    one.fit(2)
    for pair in (
        pairs.paired(model=shard(Net, mp_policy=policy), optimizer="sgd", lr=0.1),
        paired(precision="bf16", optimizer="sgd", lr=0.1),
    ):
        pair.fit(2)
        assert pair.history["train/loss"][:] == pytest.approx(one.history["train/loss"][:], rel=0.02)


def check_what_cannot_work_is_refused_by_name():
    def partly(config):
        fully_shard((model := plain_net())[0])
        return model

    for options, name in [
        ({"precision": "fp16"}, "precision='fp16'"),
        ({"optimizer": "lbfgs"}, "The optimizer LBFGS"),
        ({"callbacks": EMA()}, "such as EMA"),
        ({"callbacks": LayerStats()}, "LayerStats"),
        ({"save_frozen": False}, "save_frozen=False"),
        ({"keep_past_mb": 10}, "keep_past_mb"),
    ]:
        with pytest.raises(ConfigError, match=f"{name}.* cannot work on a sharded model"):
            paired(**options)
    with pytest.raises(ConfigError, match="Training 2.weight, 2.bias, which fully_shard has not covered"):
        pairs.paired(model=partly)
    loss = nn.Bilinear(3, 3, 1)
    with pytest.raises(ConfigError, match="parameters of a loss cannot work .* part of the model"):
        paired(loss=loss, optimizer=lambda own: torch.optim.SGD([*own, *loss.parameters()]), lr=...)
    with pytest.raises(ConfigError, match="a loss that is under fully_shard"):
        paired(loss=fully_shard(loss))
    with pytest.raises(ConfigError, match="returns no loss"):
        paired(recipe=lambda model, batch: None, loss=None).step()
    with pytest.raises(ConfigError, match="how metrics= is to read"):
        paired(recipe=own_step, loss=None, metrics=["accuracy"]).step()
    with pytest.raises(ConfigError, match="register_fsdp_forward_method"):
        paired(recipe=lambda model, batch: model.spares[0](batch[0]).sum(), loss=None).step()
    trainer = paired()
    trainer.step(2)
    for name, arguments in {"check": (), "inspect": (), "worst": (), "suspects": (), "trace": (print,)}.items():
        if RANK == 0:  # no other rank is needed for that
            with pytest.raises(ConfigError, match=rf"{name}\(\) cannot work on a sharded model"):
                getattr(trainer, name)(*arguments)
    with pytest.raises(ConfigError, match="all must make the same calls"):
        trainer.save() if RANK == 0 else trainer.fit(1)
    trainer.step()
    with mock.patch.object(lockstep, "PATIENCE", 0.5):  # last, since the ranks cannot meet again after that
        if RANK == 0:
            with pytest.raises(ConfigError, match=r"Rank 0 has called save\(\), and another rank has not"):
                trainer.save()
        dist.barrier()


run_checks(globals())
