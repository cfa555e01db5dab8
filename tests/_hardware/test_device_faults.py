"""What accelerators do and a CPU does not: end at a bad index, run out of memory, round and draw in their own way."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nbtrain import ConfigError, DatasetError, Trainer
from nbtrain._hardware.placing import Placer
from nbtrain.callbacks import EMA, EarlyStopping
from nbtrain.recipes import Adversarial
from support import assert_same_run, data, make, plain_net, straight, weights
from support.accelerator import IS_REAL, STATE, accelerator, counting_waits

pytestmark = pytest.mark.accelerator
on_stand_in = pytest.mark.skipif(IS_REAL, reason="it sets the stand-in's traits")
MB = 2**20


@pytest.fixture
def device():
    with accelerator() as chosen:
        yield chosen


class Rows(Dataset):
    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, row):
        return tuple(column[row] for column in self.columns)


class Tokens(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.words, self.places, self.out = nn.Embedding(50, 4), nn.Embedding(9, 4), nn.Linear(4, 21)

    def forward(self, ids):
        return self.out(self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))).movedim(-1, 1)


def own_step(model, batch):
    ids, labels = batch
    is_counted = labels != 255
    return functional.cross_entropy(model(ids).movedim(1, -1)[is_counted], labels[is_counted].clone())


def token_data():
    generator = torch.Generator().manual_seed(0)
    ids, labels = torch.randint(50, (96, 6), generator=generator), torch.randint(21, (96, 6), generator=generator)
    labels[:, 0] = 255
    return ids, labels


@pytest.mark.parametrize("way", ["loss", "own step", "accumulated", "evaluation", "compiled"])
@pytest.mark.parametrize(("column", "value"), [(0, 50), (0, -1), (1, 21), (1, 100), (1, -1)])
@pytest.mark.slow
def test_a_bad_id_or_label_in_a_late_batch_does_not_reach_the_device(device, way, column, value):
    good, bad = token_data(), token_data()
    bad[column][90, 3] = value
    options = (
        {"loss": None, "recipe": own_step} if way == "own step" else {"loss": nn.CrossEntropyLoss(ignore_index=255)}
    )
    sets = (Rows(*good), Rows(*bad)) if way == "evaluation" else (Rows(*bad), None)
    model = Tokens()
    if way == "compiled":  # the stand-in cannot be compiled for
        model._compiled_call_impl = model._call_impl
    trainer = make(model, *sets, shuffle=False, grad_accum_steps=1 + (way == "accumulated"), **options)
    with pytest.raises(DatasetError if column else IndexError, match=f"label {value}" if column else "out of range"):
        trainer.fit(1)
    assert trainer.total_steps_done == {"accumulated": 5, "evaluation": 12}.get(way, 11)
    assert trainer.save().exists()
    if way == "loss":
        assert "device-side" not in repr(trainer.inspect())


@on_stand_in
def test_the_stand_in_is_ended_by_such_an_index(device):
    with pytest.raises(RuntimeError, match="device-side assert"):
        Tokens().to(device)(torch.tensor([[50]]).to(device))
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.ones(1, device=device)


def test_nor_does_a_sequence_that_is_too_long_or_a_columns_unknown_category(device):
    ids, labels = token_data()
    batches = [(ids[:4], labels[:4])] * 5 + [(ids[:4].repeat(1, 2), labels[:4].repeat(1, 2))]
    with pytest.raises(IndexError):
        make(Tokens, batches, None, loss=nn.CrossEntropyLoss(ignore_index=255)).fit(1)

    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.colours = nn.Embedding(50, 3), nn.Embedding(3, 3)

        def forward(self, x):
            return self.users(x[:, 0]) + self.colours(x[:, 1])

    table = torch.stack([ids[:, 0], ids[:, 1] % 3], 1)
    table[90, 1] = 20
    trainer = make(Table(), (table, ids[:, 2] % 3), None, shuffle=False)
    with pytest.raises(IndexError):
        trainer.fit(1)
    with pytest.raises(IndexError):
        trainer.predict(table)
    assert trainer.save().exists()


def test_check_and_a_late_binary_target_leave_the_device_alive(device):
    ids, labels = token_data()
    ids[3, 3] = 77
    trainer = make(Tokens, Rows(ids, labels), None, loss=nn.CrossEntropyLoss(ignore_index=255), shuffle=False)
    with pytest.raises(IndexError):
        trainer.check()
    x, y = data(96)[0], torch.ones(96, 1)
    y[90] = 2
    trainer = make(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), Rows(x, y), None, loss=nn.BCELoss(), shuffle=False)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        trainer.fit(1)
    assert trainer.total_steps_done == 11


def test_sound_tokens_soon_wait_only_once_a_step(device):
    trainer = make(Tokens, Rows(*token_data()), None, loss=nn.CrossEntropyLoss(ignore_index=255), snapshot_budget_mb=0)
    trainer.step(13)
    with counting_waits() as waits:
        trainer.step(5)
    assert len(waits) == 5, waits


def test_what_flash_attention_needs_stays_int32():
    batch = {name: torch.ones(2, dtype=torch.int32) for name in ("labels", "cu_seq_lens_q", "seq_idx")}
    for model in (nn.Linear(1, 1), nn.Linear(1, 1).bfloat16()):
        place = Placer(torch.device("cpu"), model)
        for placed in (place(batch), place((batch, batch["labels"]))[0]):
            assert [value.dtype for value in placed.values()] == [torch.int64, torch.int32, torch.int32]


class Noisy(Dataset):
    def __init__(self, device):
        self.x, self.y = (column.to(device) for column in data())

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + torch.randn(4, device=self.x.device), self.y[row]


class NoisyStream(IterableDataset):
    def __init__(self, device):
        self.rows = Noisy(device)

    def __iter__(self):
        return (self.rows[row] for row in range(len(self.rows)))


@pytest.mark.parametrize("kind", [Noisy, NoisyStream])
def test_data_that_draws_on_the_device_is_rewound_and_resumed(device, kind):
    def build(**options):
        return make(train=kind(device), valid=kind(device), **options)

    module = torch.get_device_module(device)
    before, trainer = module.get_rng_state(device), build()
    trainer.step(17)
    assert torch.equal(module.get_rng_state(device), before)
    torch.rand(3, device=device)
    trainer.rewind(13)
    assert_same_run(trainer, straight(13, build))
    resumed = build()
    resumed.load(trainer.save())
    resumed.step(4)
    assert_same_run(resumed, straight(17, build))


@on_stand_in
@pytest.mark.slow
def test_with_kernels_that_round_differently_a_spike_is_inspected_as_it_was(capsys):
    x, y = data(2400)
    x[2003] *= 50
    y[2003] = 2 - y[2003] if y[2003] != 1 else 0
    with accelerator(noise=1e-7):
        trainer = make(plain_net, (x, y), None, shuffle=False)
        trainer._engine.snapshots.clock = lambda: 0.0
        trainer.step(260)
        inspection = trainer.inspect(251)
        assert inspection.loss == pytest.approx(trainer.history["train/loss"][250], rel=1e-4)
        assert inspection.samples[0].index == 2003 and "changed" not in repr(inspection)
        trainer.rewind(200)
        assert trainer.total_steps_done == 200 and "drifted" in capsys.readouterr().out
        x[800:808] *= 50
        trainer.rewind(150)
        assert "did not reproduce the loss of step 101" in capsys.readouterr().out


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has no such switch")
def test_a_rewind_works_after_torchs_new_switch_for_tf32():
    before, torch.backends.fp32_precision = torch.backends.fp32_precision, "tf32"
    try:
        trainer = straight(6)
        assert trainer.inspect(3).loss == pytest.approx(trainer.history["train/loss"][2])
        trainer.rewind(3)
    finally:
        torch.backends.fp32_precision = before
    assert trainer.total_steps_done == 3


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision_takes_a_binary_loss_of_probabilities(device, precision):
    x, y = data()

    def step(model, batch):
        return functional.binary_cross_entropy(model(batch[0]).sigmoid(), batch[1])

    options = {"model": lambda _: nn.Linear(4, 1), "train": (x, (y > 0).float()[:, None]), "valid": None, "loss": None}
    losses = [
        straight(8, recipe=step, **options, **more).history["train/loss"] for more in ({"precision": precision}, {})
    ]
    assert list(losses[0]) == pytest.approx(list(losses[1]), rel=0.05)


@on_stand_in
def test_a_device_with_mpss_dtypes():
    def with_table(config):
        model = plain_net()
        model.register_buffer("table", torch.ones(3, dtype=torch.float64))
        return model

    x, y = data()
    with accelerator(is_like_mps=True) as device:
        options = {"metrics": ["f1", "accuracy"], "loss": nn.CrossEntropyLoss(torch.ones(3).double())}
        trainer = make(with_table, (x.double().numpy(), y), mixed_precision=True, callbacks=EMA(), **options)
        assert trainer.fit(3).metrics["f1"] > 0.3 and trainer.device == device
        assert trainer.inspect(4).samples and trainer.worst(2) and trainer.suspects(2)
        assert "raised" not in repr(trainer.check())
        assert make(lambda _: plain_net().double()).device.type == "cpu"
        with pytest.raises(ConfigError, match="has no float64"):
            make(lambda _: plain_net().double(), device="meta")
        with mock.patch("torch.amp.GradScaler", side_effect=TypeError), pytest.raises(ConfigError, match="'bf16'"):
            make(precision="fp16")


def test_a_model_that_is_offloaded_or_spread_is_not_moved():
    model = plain_net()
    model[2].to("meta")
    model.hf_device_map = {"0": "cpu", "2": "disk"}
    with pytest.raises(ConfigError, match="2.weight is on the meta device"):
        make(model)
    with accelerator() as device:
        model = plain_net()
        model.hf_device_map = {"0": "cpu", "2": 0}
        with pytest.raises(ConfigError, match="device_map has spread it"):
            make(model, device=device)
        assert model[0].weight.is_cpu


def wide(config=None):
    """8 MB of weights. For 256 samples, its outputs take 8 MB too."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 8192))


def peak_of(work):
    if torch.__version__ < "2.7":
        pytest.skip("On this torch the stand-in's count of memory differs between equal calls")
    gc.collect()
    STATE.peak = before = STATE.used
    work()
    return (STATE.peak - before) / MB


@on_stand_in
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.slow
def test_fit_takes_a_plain_loops_memory(device, accumulation):
    x, y = data(1024)

    def plain():
        model = wide().to(device)
        model.register_buffer("table", torch.ones(2 * MB, device=device))
        optimizer = torch.optim.Adam(model.parameters())
        for number, rows in enumerate(torch.arange(1024).split(256), 1):
            functional.cross_entropy(model(x[rows].to(device)), y[rows].to(device)).backward()
            if number % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()

    def ours():
        model = wide()
        model.register_buffer("table", torch.ones(2 * MB))
        options = {"batch_size": 256, "grad_accum_steps": accumulation, "callbacks": EarlyStopping()}
        make(model, (x, y), (x, y), metrics="accuracy", **options).fit(1)

    assert peak_of(ours) < peak_of(plain) + 1


@on_stand_in
@pytest.mark.slow
def test_the_tools_hold_no_second_copy_of_weights_or_gradients(device):
    trainer = make(wide, data(64), batch_size=2)
    trainer.step(3)
    usual = peak_of(lambda: trainer.fit(steps=1))
    tools = {
        "step": trainer.step,
        "inspect": lambda: trainer.inspect(2),
        "find_lr": lambda: trainer.find_lr(steps=10),
        "trace": lambda: trainer.trace(lambda model: 1.0, 2),
        "check": trainer.check,
    }
    for name, tool in tools.items():
        gradient = trainer.model[2].weight.grad.cpu()
        assert peak_of(tool) < usual + 4, name
        assert name == "step" or torch.equal(trainer.model[2].weight.grad.cpu(), gradient)
    assert peak_of(lambda: trainer.load(trainer.save())) < usual + 4
    assert peak_of(lambda: trainer.rewind(1)) < usual + 4 + 8  # a load has given up the gradients


@on_stand_in
@pytest.mark.slow
def test_alternating_optimizers_keep_their_backup_off_the_device(device):
    class Game(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator, self.discriminator = wide(), wide()

        def forward(self, x):
            return {f"{name}_loss": part(x).square().mean() for name, part in self.named_children()}

    def peak(order):
        return peak_of(lambda: make(Game(), data()[0], None, loss=None, recipe=Adversarial(order=order)).fit(steps=3))

    assert peak("alternating") < peak("joint") + 1


def test_step_writes_no_file_and_keeps_its_large_outputs(monkeypatch):
    trainer = make(
        lambda _: nn.Sequential(wide(), nn.Linear(8192, 512), nn.Linear(512, 8192)), data(512), batch_size=256
    )
    trainer.step()
    before = weights(trainer)["1.weight"]
    monkeypatch.setattr("nbtrain._scratch.spilled", pytest.fail)
    monkeypatch.setattr(trainer._engine.snapshots, "consider", lambda: None)
    monkeypatch.setattr(trainer._controller.saving.best, "keep", lambda **_: None)
    bias, result = trainer.model[1].bias.detach().clone(), trainer.step()
    moved = torch.cat([(trainer.model[1].weight - before).flatten(), trainer.model[1].bias - bias]).double().norm()
    assert result.outputs.shape == (256, 8192) and result.layers["1"]["update_norm"] == pytest.approx(
        moved.item(), 1e-3
    )


@on_stand_in
@pytest.mark.parametrize(("size", "advice"), [(256, (128, 2)), (255, (85, 3))])
@pytest.mark.parametrize("as_loader", [False, True])
@pytest.mark.slow
def test_after_running_out_of_memory_the_advice_makes_the_same_step(device, size, advice, as_loader):
    def build(**options):
        train = DataLoader(Rows(*data(4 * size)), size, shuffle=True) if as_loader else data(4 * size)
        return make(wide, train, None, batch_size=size, optimizer="sgd", **options)

    expected = list(straight(4, build).history["train/loss"])
    gc.collect()
    trainer = build()
    trainer.fit(steps=1)
    STATE.limit = STATE.used + 14 * MB
    with pytest.raises(torch.OutOfMemoryError, match=f"intact.*batch_size={advice[0]}, grad_accum_steps={advice[1]}"):
        trainer.fit(steps=3)
    STATE.limit += 8 * MB  # an accumulated gradient is there beside the new one
    assert trainer._display.read().remedy == dict(zip(("batch_size", "grad_accum_steps"), advice, strict=True))
    trainer.set(**trainer._display.read().remedy)
    trainer.fit()
    assert list(trainer.history["train/loss"]) == pytest.approx(expected, rel=1e-5)
    STATE.limit = float("inf")
    resumed = build()
    resumed.load()
    assert (resumed.config.batch_size, resumed.config.grad_accum_steps) == advice
    trainer.rewind(0)
    assert trainer.config.grad_accum_steps == 1


@on_stand_in
def test_running_out_of_memory_in_the_optimizer_or_an_evaluation_leaves_the_run_whole(device):
    trainer = make(wide, data(32), data(1024), eval_batch_size=1024)
    first = weights(trainer)["0.weight"].cpu()
    STATE.limit = STATE.used + 18 * MB
    with pytest.raises(torch.OutOfMemoryError, match="intact. It was the optimizer"):
        trainer.fit(1)
    assert torch.equal(trainer.model[0].weight.cpu(), first) and not trainer.optimizer.state
    STATE.limit = STATE.used + 48 * MB
    with pytest.raises(torch.OutOfMemoryError, match="eval_batch_size = 512"):
        trainer.fit()
    trainer.config.eval_batch_size = 128
    trainer.fit()
    STATE.limit = float("inf")
    assert_same_run(trainer, straight(4, model=wide, train=data(32), valid=data(1024), eval_batch_size=128))


def test_the_device_can_be_named_in_the_environment(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("NBTRAIN_DEVICE", "cpu")
    assert Trainer(nn.Linear(1, 1)).device.type == "cpu"
