"""Peak memory with large models, beside plain loops. Each case has processes of its own. Linux only.

With two ranks the model is sharded, and the time of a step is measured too.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from benchmarks import loops
from benchmarks.timing import Job, interleaved, report, scratch_folder
from benchmarks.turns import watch_memory
from nbtrain import Trainer

BATCH, RESULT = 32, "<result>"
torch.manual_seed(0)  # so that all ranks have the same data
X, Y = torch.randn(1024, 2000), torch.randint(10, (1024,))
OPTIONS: dict[str, Any] = {"loss": loops.LOSS, "optimizer": "adamw", "lr": 1e-4, "display": "none", "device": "cpu"}


def mlp(layers: int, *, is_sharded: bool = False) -> nn.Module:
    """Four million parameters in each layer."""
    blocks = (nn.Sequential(nn.Linear(2000, 2000), nn.ReLU()) for _ in range(layers))
    model = nn.Sequential(*(fully_shard(block) if is_sharded else block for block in blocks), nn.Linear(2000, 10))
    return fully_shard(model) if is_sharded else model


def plain_loop(model: nn.Module) -> Callable[[int], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def train(steps: int) -> None:
        for rows in torch.randint(len(X), (steps, BATCH)):
            optimizer.zero_grad()
            loss = loops.LOSS(model(X[rows]), Y[rows])
            loss.backward()
            optimizer.step()
            loss.item()

    return train


def through_all_calls() -> None:
    trainer = Trainer(mlp(16), (X, Y), **OPTIONS)
    trainer.fit(steps=6)
    trainer.step()
    trainer.rewind(3)
    trainer.load()
    trainer.step(2)


def sharded_trainer() -> Trainer:
    return Trainer(mlp(25, is_sharded=True), (X, Y), save_checkpoints=False, **OPTIONS)


def sharded_steps() -> None:
    by_hand, trainer = plain_loop(mlp(25, is_sharded=True)), sharded_trainer()

    def together(job: Job) -> Callable[[], Job]:
        return lambda: (dist.barrier(), job)[1]

    cases = {"FSDP2 by hand": together(lambda: by_hand(2)), "nbtrain": together(lambda: trainer.fit(steps=2))}
    seconds = interleaved(cases, 7)
    if trainer.rank == 0:
        report("A step of a sharded model", seconds, 2)


CASES: dict[str, Job] = {
    "a plain loop": lambda: plain_loop(mlp(16))(6),
    "fit, step, rewind and load": through_all_calls,
    "FSDP2 by hand": lambda: plain_loop(mlp(25, is_sharded=True))(4),
    "sharded, between saves": lambda: sharded_trainer().fit(steps=4),
    "sharded steps": sharded_steps,
}


def measure(name: str) -> None:
    peaks = dict if "steps" in name else watch_memory()
    with scratch_folder():
        CASES[name]()
    if not int(os.environ.get("RANK", 0)):
        print(RESULT + json.dumps(peaks()))
    if dist.is_initialized():
        dist.destroy_process_group()


def run(name: str, *, ranks: int) -> tuple[str, dict[str, int]]:
    start = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1"] if ranks > 1 else []
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, *start, "-m", __spec__.name, name], text=True, env=environment)
    printed, _, result = output.partition(RESULT)
    return printed, json.loads(result)


def main() -> None:
    for plain, ours, ranks in (
        ("a plain loop", "fit, step, rewind and load", 1),
        ("FSDP2 by hand", "sharded, between saves", 2),
    ):
        base, peaks = run(plain, ranks=ranks)[1], run(ours, ranks=ranks)[1]
        ratios = ", ".join(f"{key} {peaks[key] / base[key]:.2f} ({base[key] / 1e6:,.0f} MB)" for key in base)
        print(f"\nPeak memory, {ours}, over {plain}: {ratios}", flush=True)
    print(run("sharded steps", ranks=2)[0])


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
