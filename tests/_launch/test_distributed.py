"""Two real CPU processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from nbtrain import ConfigError, NbtrainError, Trainer, TrainingInterrupted, datasets, launch
from support import ROOT, TESTS, at_step, environment, is_alive, make, plain_net, run_python, side_python, wait_until

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "examples/train_digits.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run_together(commands, **more):
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, c)],
            env=environment(**more),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for c in commands
    ]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(commands), "\n".join(
        output[-4000:] for output in outputs
    )
    return outputs


@pytest.mark.parametrize(("script", "checks"), [("two_ranks.py", 9), ("two_ranks_apart.py", 13)])
def test_numbers_decisions_and_resumes_with_a_launcher_of_coquis_kind(script, checks):
    commands = [[TESTS / "support" / script, f"--rank={rank}", "--group_id=test", "--use_ddp=true"] for rank in (0, 1)]
    first, second = run_together(commands, WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    assert "Loaded" in first and "Loaded" not in second
    passed = [json.loads(Path(f"passed-{rank}.json").read_text()) for rank in (0, 1)]
    assert passed[0] == passed[1] and len(passed[0]) == checks


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.thorough)])
def test_a_sharded_model_trains_as_a_whole_one_does(size):
    commands = [[TESTS / "support/two_ranks_sharded.py", f"--rank={rank}", "--group_id=test"] for rank in range(size)]
    run_together(commands, WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    assert [len(json.loads(Path(f"passed-{rank}.json").read_text())) for rank in range(size)] == [17] * size


def test_a_sharded_launch_ends_when_one_rank_fails_inside_a_pass_and_goes_on_from_its_checkpoint():
    def make_trainer():
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        model = plain_net()
        fully_shard(model[2])
        trainer = make(fully_shard(model), save_step=2)
        if not trainer.load(missing_ok=True) and trainer.rank == 1:
            model[1].register_forward_hook(lambda *_: {}["the cause"] if trainer.total_steps_done == 5 else None)
        return trainer

    with pytest.raises(KeyError, match="the cause"):
        launch(make_trainer, nprocs=2, epochs=3)
    assert [path.name for path in sorted(Path("runs").glob("*/checkpoint*"))][-1] == "checkpoint_4.pth.tar"
    torch.manual_seed(0)
    resumed, straight = make(plain_net()), make(plain_net, batch_size=16, run_name="straight")
    resumed.load(launch(make_trainer, nprocs=2, steps=5).checkpoint)
    torch.manual_seed(0)
    straight.model.load_state_dict(plain_net().state_dict())
    straight.fit(3)
    assert resumed.history["train/loss"][:] == pytest.approx(straight.history["train/loss"][:], rel=1e-4)


def test_a_sharded_run_obeys_its_panel():
    def make_trainer():
        from torch.distributed.fsdp import fully_shard

        return make(lambda _: fully_shard(plain_net()))

    run = launch(make_trainer, nprocs=2, epochs=10**6, detach=True)
    try:
        run.pause()
        wait_until(lambda: run.status == "paused")
        run.set(lr=0.003)
        path = run.save()
        run.play()
        wait_until(lambda: run.history["lr"][-1] == 0.003)
    finally:
        run.stop()
    whole = make(plain_net)
    whole.load(run.wait().checkpoint)
    assert whole.history["lr"][-1] == 0.003 and torch.load(path)["step"] < whole.total_steps_done


def test_two_torchrun_nodes_match_one_process_and_resume_on_it():
    meeting = ["--nnodes=2", "--nproc_per_node=1", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    nodes = [
        ["-m", "torch.distributed.run", *meeting, f"--node_rank={n}", SCRIPT, "--epochs=2", "--lr=0.01"] for n in (0, 1)
    ]
    first, second = run_together(nodes, GLOO_SOCKET_IFNAME="lo")
    assert "Finished at step 46, epoch 2" in first and "Finished" not in second
    (folder,) = Path("runs").iterdir()
    assert torch.load(folder / "checkpoint_46.pth.tar")["nbtrain"]["progress"]["metrics"]["accuracy"] > 0.85
    alone = run_python(SCRIPT, "--continue_path", folder, "--epochs=3")
    assert "saved with 2 ranks and goes on with 1" in alone and "Finished at step 91" in alone


THREE_RANKS = """
import torch, torch.nn as nn
from support import assert_same_run, data, make
def build(**options):
    wide = lambda _: nn.Sequential(nn.Linear(4, 701), nn.Tanh(), nn.Linear(701, 701), nn.Tanh(), nn.Linear(701, 3))
    return make(wide, data(96), **options)
straight, resumed = build(), build()
middle = straight.fit(steps=2).checkpoint
straight.step(4)
resumed.load(middle)
resumed.step(4)
assert_same_run(resumed, straight)
torch.distributed.destroy_process_group()
"""


def test_three_ranks_resume_bit_for_bit_though_the_order_of_their_sums_matters():
    Path("three.py").write_text(THREE_RANKS)
    meeting = ["--nproc_per_node=3", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    (output,) = run_together([["-m", "torch.distributed.run", *meeting, "three.py"]], GLOO_SOCKET_IFNAME="lo")
    assert "Loaded" in output


def failing(action):
    def make_trainer():
        Path(f"pid-{os.getpid()}").touch()
        listening = {
            c.laddr.ip
            for c in psutil.Process().net_connections() + psutil.Process().parent().net_connections()
            if c.status == "LISTEN"
        }
        Path(f"listens-{os.getpid()}").write_text(" ".join(listening))
        act = at_step(3, lambda trainer: trainer.rank == 1 and (Path("failed").touch(), action()))
        return make(plain_net, save_step=2, callbacks=act)

    return make_trainer


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda: {}["the cause"], KeyError, "the cause"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), NbtrainError, "Rank 1 was killed by SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), TrainingInterrupted, "at step 3 by SIGTERM. Saved"),
    ],
    ids=["raises", "is killed", "is evicted"],
)
def test_when_a_rank_ends_the_launch_does_and_leaves_no_process(action, kind, message):
    with pytest.raises(kind, match=message):
        launch(failing(action), nprocs=2, epochs=10**6)
    assert time.time() - Path("failed").stat().st_mtime < 30
    assert [is_alive(int(path.name[4:])) for path in Path().glob("pid-*")] == [False, False]
    assert {address for path in Path().glob("listens-*") for address in path.read_text().split()} <= {
        "127.0.0.1",
        "::1",
    }
    trainer = make(plain_net)
    trainer.load()
    assert trainer.total_steps_done == 3


LAUNCHING = """
import os, pathlib, nbtrain, support
note = support.at_step(3, lambda _: pathlib.Path(f"pid-{os.getpid()}").touch())
nbtrain.launch(lambda: support.make(support.plain_net, callbacks=note), nprocs=2, epochs=10**6)
"""


def test_when_the_launching_process_dies_the_ranks_save_and_exit():
    with subprocess.Popen([sys.executable, "-c", LAUNCHING], env=environment()) as launcher:
        try:
            wait_until(lambda: len(list(Path().glob("pid-*"))) == 2)
        finally:
            launcher.kill()
    wait_until(lambda: not any(is_alive(int(path.name[4:])) for path in Path().glob("pid-*")), 30)
    (checkpoint,) = Path().glob("runs/*/checkpoint_*")
    assert torch.load(checkpoint)["step"] >= 3


def test_what_cannot_be_sent_is_named():
    handle = socket.socket()
    with handle, pytest.raises(ConfigError, match="cannot be sent.*socket"):
        launch(lambda: handle)


def test_the_readmes_example_survives_an_exception_timed_saves_and_a_kill():
    assert "The same weights at step 900" in run_python(TESTS / "support/surviving.py", "readme")


@pytest.mark.thorough
@pytest.mark.timeout(1800)
def test_so_does_a_fine_tune_of_distilbert_on_two_ranks():
    printed = run_python(TESTS / "support/surviving.py", "distilbert", python=side_python("pretrained"))
    assert "The same weights at step 20" in printed


@pytest.mark.thorough
def test_two_ranks_with_slow_steps_and_every_default_go_on_for_minutes():
    def make_trainer():
        model = torch.nn.Sequential(torch.nn.Linear(64, 1500), torch.nn.Linear(1500, 1500), torch.nn.Linear(1500, 10))
        slowly = {"on_train_step_end": lambda trainer: time.sleep(0.6 + 0.1 * trainer.rank)}
        return Trainer(model, *datasets.digits(), loss=torch.nn.CrossEntropyLoss(), callbacks=slowly)

    events = torch.load(launch(make_trainer, nprocs=2, steps=250).checkpoint)["nbtrain"]["history"]["events"]
    assert [kind for _, kind, _ in events].count("save") > 3


def test_data_that_hugging_faces_datasets_has_split_by_node():
    meeting = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    command = ["-m", "torch.distributed.run", *meeting, TESTS / "support/two_ranks_datasets.py"]
    assert run_python(*command, python=side_python("pretrained"), GLOO_SOCKET_IFNAME="lo").count("Every row") == 2
