"""Run by two processes at once. Each check compares the pair with one process, or with itself."""

import json
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchmetrics
from recipes.test_recipes import Game
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from nbtrain import NonFiniteError, TrainingArgs, TrainingInterrupted
from nbtrain.callbacks import EarlyStopping
from nbtrain.recipes import Adversarial
from support import assert_same_run, at_step, data, make, plain_net, straight, weights
from support.loaders import Stream

ARGS = TrainingArgs.from_command_line(sys.argv[1:])[0]


def paired(**options):
    return make(args=ARGS, **options)


def alone(**options):
    with (
        mock.patch("torch.distributed.is_initialized", return_value=False),
        mock.patch.dict("os.environ", WORLD_SIZE="1"),
    ):
        return make(save_checkpoints=False, **options)


def assert_close_runs(pair, one):
    for trainer in (pair, one):
        trainer.fit(2)
    torch.testing.assert_close(weights(pair), weights(one), rtol=1e-4, atol=1e-5)
    for key in one.history:
        assert pair.history[key][:] == pytest.approx(one.history[key][:], rel=1e-4), key


def check_two_ranks_match_one_process_at_twice_the_batch():
    def metrics():
        return {"accuracy": "accuracy", "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro")}

    common = {"model": plain_net, "optimizer": "momentum", "grad_clip": 0.5}
    for accumulation in (1, 2):  # five batches: one rank has none in an epoch's last step
        assert_close_runs(
            paired(grad_accum_steps=accumulation, **common), alone(batch_size=16 * accumulation, **common)
        )
    assert paired(metrics=metrics(), eval_batch_size=3).eval() == pytest.approx(alone(metrics=metrics()).eval())
    assert paired(eval_batch_size=50).eval() == pytest.approx(alone().eval())


def check_other_data_is_sharded_once():
    dataset = TensorDataset(*data())
    sharded = DataLoader(dataset, 8, sampler=DistributedSampler(dataset, shuffle=False))
    assert_close_runs(paired(model=plain_net, train=sharded), alone(model=plain_net, batch_size=16, shuffle=False))
    assert_close_runs(
        paired(model=plain_net, train=Stream()), alone(model=plain_net, train=Stream(), grad_accum_steps=2)
    )
    sparse = {
        "model": lambda _: nn.EmbeddingBag(7, 3, sparse=True),
        "train": (torch.arange(76).view(38, 2) % 7, data()[1]),
        "valid": None,
        "optimizer": "sgd",
    }
    assert_close_runs(paired(**sparse), alone(batch_size=16, **sparse))


def check_several_optimizers():
    for order in ("joint", "alternating"):
        options = {"model": Game, "train": data()[0], "valid": data(9)[0], "loss": None, "optimizer": "sgd"}
        assert_close_runs(
            paired(recipe=Adversarial(order=order), **options),
            alone(recipe=Adversarial(order=order), batch_size=16, **options),
        )


def check_accumulation_synchronises_gradients_once():
    trainer = paired(model=plain_net, batch_size=2, grad_accum_steps=4)
    with mock.patch("torch.distributed.all_reduce", side_effect=torch.distributed.all_reduce) as spy:
        trainer.step(2)
    assert sum(call.args[0].is_floating_point() for call in spy.call_args_list) == 2


def on_rank_1(step, action):
    return at_step(step, lambda trainer: trainer.rank == 1 and action(trainer))


def check_one_ranks_request_holds_for_all():
    trainer = paired(
        callbacks=[
            on_rank_1(2, lambda t: t.pause()),
            on_rank_1(3, lambda t: t.set(lr=0.0)),
            on_rank_1(4, lambda t: t.stop()),
        ]
    )
    assert (trainer.fit().status, trainer.total_steps_done) == ("paused", 2)
    assert (trainer.fit().status, trainer.total_steps_done, trainer.last.lr) == ("stopped", 4, 0)
    assert paired(model=plain_net, lr=0, callbacks=EarlyStopping(2)).fit().status == "stopped"


def check_a_non_finite_value_on_one_rank_stops_all():
    x, y = data()
    x[25] = torch.inf
    trainer = paired(train=(x, y), shuffle=False, check_finite_data=False)
    with pytest.raises(NonFiniteError, match="at step 2.*input of row 25 has infinity"):
        trainer.fit()
    inspection = trainer.inspect()
    assert sorted(sample.index for sample in inspection.samples) == list(range(16, 32))
    assert trainer.inspect(1).loss == trainer.last.loss and trainer.check()[0].indices == [25]
    trainer.skip_batch()
    trainer.run_epoch()
    assert all(value.isfinite().all() for value in weights(trainer).values())


def check_an_interrupt_resumes_and_rewinds_bit_for_bit():
    with pytest.raises(TrainingInterrupted, match="at step 4") as caught:
        paired(save_step=2, callbacks=on_rank_1(4, lambda _: signal.raise_signal(signal.SIGINT))).fit(3)
    resumed = paired()
    resumed.load(caught.value.checkpoint)
    resumed.fit()
    assert_same_run(resumed, straight(9, paired))
    resumed.rewind(5)
    assert_same_run(resumed, straight(5, paired))


passed = [name for name, check in list(globals().items()) if name.startswith("check_") and check() is None]
Path(f"passed-{ARGS.rank}.json").write_text(json.dumps(passed))
torch.distributed.destroy_process_group()
