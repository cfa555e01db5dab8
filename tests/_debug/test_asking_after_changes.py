"""The past of a run whose trainer, model or folder has changed since."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from nbtrain import ConfigError
from nbtrain.callbacks import EMA
from support import assert_equal, make, plain_net, weights


@pytest.mark.parametrize("more_epochs", [0, 2])
def test_an_average_that_was_added_at_a_load_is_only_in_the_later_steps(more_epochs):
    make().fit(2)
    (trainer := make(callbacks=[EMA(0.9)])).load()
    if more_epochs:
        trainer.fit(more_epochs)
    traced = trainer.trace(lambda model: trainer.eval(), every=5)["loss"]
    assert traced[1:] == pytest.approx(trainer.history["eval/loss"][:], rel=1e-6)


def test_steps_that_were_scored_with_an_average_are_refused_without_it_unless_a_file_has_them():
    make(callbacks=[EMA(0.9)]).fit(3)
    (trainer := make()).load()
    with pytest.raises(ConfigError, match="scored with EMA, which this trainer lacks"), trainer.at(7):
        pass
    with trainer.at("best"):
        assert trainer.eval()["loss"] == pytest.approx(trainer.best_loss)


def test_steps_of_another_optimizer_can_be_looked_at_and_are_not_made_again():
    make(optimizer="momentum").fit(2)
    (trainer := make(optimizer="adam")).load()
    trainer.step(2)
    with trainer.at("best"):
        assert trainer.eval()["loss"] == pytest.approx(trainer.best_loss)
    with pytest.raises(ConfigError, match="trained with SGD, and this trainer has Adam"), trainer.at(1):
        pass
    with pytest.raises(ConfigError, match="trained with SGD, and this trainer has Adam"):
        trainer.rewind(3)
    trainer.rewind(11)
    trainer.rewind("best")
    assert trainer.eval()["loss"] == pytest.approx(trainer.best_loss) and not trainer.optimizer.state
    trainer.step(3)
    trainer.rewind(-1)


def test_a_replay_across_the_load_that_added_an_average_begins_it_there():
    make(keep_past_mb=0).fit(1)
    (first := make(callbacks=[EMA(0.9)])).load()
    first.fit(2)
    (trainer := make(callbacks=[EMA(0.9)])).load()
    (trainer.output_path / "best_model.pth.tar").unlink()
    with trainer.at(10):
        assert trainer.eval()["loss"] == pytest.approx(first.history["eval/loss"][1])


class OwnAverage:
    count = 0

    def applied(self, trainer):
        return contextlib.nullcontext()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_an_average_of_the_users_can_be_added_at_a_load_and_is_refused_for_earlier_steps():
    make().fit(1)
    (trainer := make(callbacks=[OwnAverage()])).load()
    trainer.fit(1)
    with pytest.raises(ConfigError, match="did not have that callback then"), trainer.at(3):
        pass
    with trainer.at(7):
        assert trainer.total_steps_done == 7


class Remembering(nn.Linear):
    def sample(self):
        self.sampled = torch.rand(3)


def test_a_tensor_that_the_users_own_pass_writes_blocks_no_replay_and_drops_no_waiting_edit():
    first = make(lambda _: Remembering(4, 3))
    first.fit(steps=2), first.step(2), first.set(lr=0.5)
    (trainer := make(lambda _: Remembering(4, 3))).load(first.output_path)
    for _ in range(4):
        trainer.model.sample()
        trainer.step()
    assert trainer.history["lr"][-1] == 0.5
    del trainer._engine.snapshots.kept[1:]
    trainer.rewind(5)
    assert trainer.total_steps_done == 5


@pytest.mark.parametrize("is_normed", [False, True])
def test_weight_norm_that_is_added_or_removed_inside_at_is_undone(is_normed):
    def model(config):
        net = plain_net()
        return nn.Sequential(parametrizations.weight_norm(net[0]), *net[1:]) if is_normed else net

    trainer, straight = make(model), make(model)
    trainer.fit(2), straight.fit(3)
    with trainer.at("best") as then:
        parametrize.remove_parametrizations(then[0], "weight") if is_normed else parametrizations.weight_norm(then[0])
    trainer.fit(1)
    assert_equal(weights(trainer), weights(straight))


def test_an_embedding_of_which_few_rows_train_later_keeps_its_old_values():
    def model(config):
        return nn.Sequential(nn.Embedding(1600, 4).requires_grad_(False), nn.Flatten(), nn.Linear(12, 3))

    tokens = torch.randint(1, 50, (40, 3), generator=torch.Generator().manual_seed(0))
    first, trainer = (make(model, (tokens, tokens[:, 0] % 3), None, save_n_checkpoints=1) for _ in range(2))
    first.step(2)
    early = weights(first)
    first.fit(steps=3)
    first.model.requires_grad_(True)
    first.fit(1), first.fit(1)
    trainer.load(first.output_path)
    with trainer.at(2) as then:
        assert_equal(weights(then), early)


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(4, 3)
        self.scale = scale

    def forward(self, x):
        return super().forward(x) * self.scale


@pytest.mark.parametrize("more_epochs", [0, 1])
def test_at_is_before_a_tensor_that_was_assigned_at_that_step(more_epochs):
    trainer = make(Scaled(torch.ones(3)))
    trainer.fit(2)
    trainer.model.scale = torch.full((3,), 5.0)
    if more_epochs:
        trainer.fit(more_epochs)
    recorded = trainer.history["eval/loss"][1]
    with trainer.at(10):
        assert trainer.eval()["loss"] == recorded


def test_at_is_before_a_knob_that_was_turned_after_an_evaluation_within_an_epoch():
    model = Scaled(1.0)
    trainer = make(model, run_eval_steps=3, knobs={"scale": (1.0, (0.0, 9.0), lambda to: setattr(model, "scale", to))})
    trainer.fit(steps=3)
    trainer.set(scale=5.0)
    recorded = trainer.history["eval/loss"][0]
    with trainer.at(3):
        assert trainer.eval()["loss"] == recorded


def test_a_rewind_to_the_best_model_keeps_the_change_that_made_it_the_best():
    better, trainer = make(plain_net, lr=0.05, save_checkpoints=False), make(plain_net)
    better.fit(4), trainer.fit(1)
    trainer.model.load_state_dict(better.model.state_dict())
    assert trainer.save_best_model()
    best = trainer.best_loss
    trainer.step(2)
    trainer.rewind("best")
    assert_equal(weights(trainer), weights(better))
    assert trainer.best_loss == best


def test_a_trace_finds_the_stored_past_in_a_folder_that_the_run_has_left():
    first, trainer = make(), make()
    first.fit(steps=7)
    first.model[0].weight.data.mul_(0.5)
    first.fit(steps=7)
    trainer.load(first.save("night.pt"))
    assert list(trainer.trace(lambda model: model[0].weight.norm(), every=1).steps("value")) == list(range(15))
