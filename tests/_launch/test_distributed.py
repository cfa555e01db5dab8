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

from nbtrain import ConfigError, NbtrainError, TrainingInterrupted, launch
from support import ROOT, TESTS, at_step, environment, is_alive, make, plain_net, run_python, wait_until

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


def test_numbers_decisions_and_resumes_with_a_launcher_of_coquis_kind():
    commands = [
        [TESTS / "support/two_ranks.py", f"--rank={rank}", "--group_id=test", "--use_ddp=true"] for rank in (0, 1)
    ]
    first, second = run_together(commands, WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    assert "Loaded" in first and "Loaded" not in second
    passed = [json.loads(Path(f"passed-{rank}.json").read_text()) for rank in (0, 1)]
    assert passed[0] == passed[1] and len(passed[0]) == 9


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
    assert trainer.total_steps_done == (3 if kind is TrainingInterrupted else 2)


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
