"""Where a step's time goes with the user's own optimizer and DataLoader, by timers around each part."""

import contextlib
from typing import Any
from unittest import mock

import torch

from benchmarks import loops
from benchmarks.limits import timed
from benchmarks.timing import scratch_folder
from nbtrain._folder.best.keeping import BestModel
from nbtrain._folder.saving import Saving
from nbtrain._loop import loop
from nbtrain._state.snapshots import Snapshots
from nbtrain._step.groups import Group
from nbtrain._step.shortcuts import DirectStep
from nbtrain.data import _workers

PARTS: dict[str, list[tuple[Any, str]]] = {
    "loading and collating": [(_workers.Fetcher, "__getitem__")],
    "forward, backward and the optimizer": [
        (torch.nn.Sequential, "forward"),
        (torch.nn.CrossEntropyLoss, "forward"),
        (torch.Tensor, "backward"),
        (DirectStep, "step"),
    ],
    "seeding the fetch": [(_workers, "seed_all")],
    "seeding the step": [(loop, "seed_all")],
    "the gradient norm, for the guard": [(Group, "gradient_norm")],
    "best models and the last checkpoint": [(BestModel, "keep"), (Saving, "save")],
    "snapshots": [(Snapshots, "consider")],
}


def main() -> None:
    torch.set_num_threads(1)
    spent: dict[str, list[float]] = {name: [] for name in PARTS}
    total: list[float] = []
    with scratch_folder(), contextlib.ExitStack() as patches:
        loops.with_own_parts()()  # to warm up
        for name, targets in PARTS.items():
            for owner, attribute in targets:
                patches.enter_context(
                    mock.patch.object(owner, attribute, timed(getattr(owner, attribute), spent[name]))
                )
        for _ in range(5):
            timed(loops.with_own_parts(), total)()
    shares = {name: sum(seconds) / sum(total) for name, seconds in spent.items()}
    shares["loading and collating"] -= shares["seeding the fetch"]
    shares["all else: the loop, the guard and the history"] = 1 - sum(shares.values())
    print("\nA step with the user's own optimizer and DataLoader")
    for name, share in shares.items():
        print(f"  {name:58} {share:5.1%}")


if __name__ == "__main__":
    main()
