"""The panel's budget, in a real kernel driven as the tests drive it."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import loops
from benchmarks.limits import aged
from benchmarks.timing import Job, interleaved, report, scratch_folder
from nbtrain._ui.chart.frames import Frames

ROOT = Path(__file__).parents[1]
EPOCHS = 600
SET_UP = f"""
import sys, time, torch
sys.path.insert(0, {str(ROOT)!r})
from benchmarks import limits, loops
from nbtrain._ui.display import Display
from nbtrain._ui.panel.panel import Panel
torch.set_num_threads(1)
spent = []
for name in ("begin", "poll", "end", "_end_cell"):
    setattr(Display, name, limits.timed(getattr(Display, name), spent))
Panel._keep_still = limits.timed(Panel._keep_still, stills := [])
"""


def frames() -> None:
    def drawing(steps: int) -> Any:
        trainer, frames = aged(steps), Frames()
        list(frames.news(trainer._display.read()))

        def job() -> None:
            last = trainer.history.steps("train/loss")[-1]
            for step in range(last + 1, last + 26):
                trainer.history._record(step, "", {"train/loss": 0.5})
            list(frames.news(trainer._display.read()))

        return lambda: job

    report(
        "A frame of 25 new steps", interleaved({"1,000 points": drawing(1000), "1,000,000 points": drawing(10**6)}, 31)
    )


def throughput(kernel: Any) -> None:
    shares, ends, rates, sizes = [], [], [], []

    def cell(build: str) -> Job:
        kernel.run(f"job = {build}; spent.clear(); stills.clear()")

        def job() -> Any:
            request = kernel.send("job();")
            if "display" in build:
                kernel.show_chart()
            assert kernel.finish(request) == "ok"
            return request

        return job

    def with_panel() -> Job:
        start = cell(f"loops.fit(epochs={EPOCHS}, display='auto')")

        def job() -> None:
            kernel.messages.clear()
            began = time.perf_counter()
            request = start()
            seconds = time.perf_counter() - began
            rates.append(len(kernel.messages) / seconds)
            sizes.append(len(json.dumps(kernel.outputs(request))))
            running, fixed = kernel.value("sum(spent[1:-2]) - stills[0], spent[0] + stills[0] + sum(spent[-2:])")
            shares.append(running / (seconds - fixed))
            ends.append(fixed)

        return job

    cases = {
        "hand-written": lambda: cell(f"loops.by_hand(epochs={EPOCHS})"),
        "nbtrain with the live panel": with_panel,
        "nbtrain with no display": lambda: cell(f"loops.fit(epochs={EPOCHS})"),
    }
    report(f"{EPOCHS} epochs of digits in a kernel", interleaved(cases, 3), loops.STEPS * EPOCHS // loops.EPOCHS)
    print(f"  the panel takes {statistics.median(shares[1:]):.1%} of the time while it runs")
    print(f"  opening it and the first and last pictures take {statistics.median(ends[1:]) * 1000:.0f} ms in all")
    print(f"  {max(rates[1:]):.0f} messages a second; {max(sizes) / 1000:.0f} KB of saved output")


def clicks(kernel: Any) -> None:
    print("\nFrom a click on Pause until the status says so")
    for call in ("fit", "start"):
        kernel.run("trainer = loops.Trainer(loops.mlp(), loops.TRAIN, loss=loops.LOSS, device='cpu')")
        request, delays = kernel.send(f"trainer.{call}(10**6)"), []
        for number in range(30):
            kernel.wait_for_text("Running")
            time.sleep(0.3 + number * 0.007)
            kernel.pump()
            began = time.perf_counter()
            kernel.click("pause")
            kernel.wait_for_text("Paused")
            delays.append((time.perf_counter() - began) * 1000)
            kernel.click("play")
        kernel.wait_for_text("Running")
        kernel.click("stop")
        kernel.wait_for_text("Interrupted")
        kernel.finish(request)
        print(f"  during {call}(): median {statistics.median(delays):.0f} ms, longest of 30 {max(delays):.0f} ms")


def main() -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    from support.kernel import Kernel

    with scratch_folder() as folder:
        frames()
        kernel = Kernel(Path(folder))
        try:
            kernel.run(SET_UP)
            throughput(kernel)
            clicks(kernel)
        finally:
            kernel.close()


if __name__ == "__main__":
    main()
