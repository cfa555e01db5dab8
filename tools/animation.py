"""Film the README's animation in a real JupyterLab: a spike is selected, inspected, rewound and mended."""

import io
import re
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from support.browser import serving

CELL = """import time, torch
from torch import nn
from nbtrain import Trainer, datasets

torch.manual_seed(0)
(x, y), valid = datasets.digits()
x, y, valid = x.repeat(6, 1).view(-1, 1, 8, 8), y.repeat(6), (valid[0].view(-1, 1, 8, 8), valid[1])
x[4711] = torch.rand(8, 8) * 255
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
slowly = {"on_train_step_end": lambda trainer: trainer.replaying or time.sleep(0.02)}
options = {"optimizer": "momentum", "lr": 0.05, "shuffle": False, "run_eval_steps": 15, "epochs": 1}
trainer = Trainer(model, (x, y), valid, loss=nn.CrossEntropyLoss(), metrics=["accuracy"], callbacks=slowly, **options)
trainer.dashboard()"""
CAPTION, HEIGHT = 40, 490  # in pixels


class Film:
    def __init__(self, lab: Any) -> None:
        self._lab = lab
        self._frames: list[tuple[Image.Image, int]] = []

    def shoot(self, caption: str, milliseconds: int, pointer: tuple[float, float] | None = None) -> None:
        box = self._lab.part("panel").bounding_box()
        box |= {"y": box["y"] + max(0, box["height"] - HEIGHT), "height": min(box["height"], HEIGHT)}  # as if scrolled
        shot = Image.open(io.BytesIO(self._lab.page.screenshot(clip=box)))
        frame = Image.new("RGB", (shot.width, HEIGHT + CAPTION), "white")
        frame.paste(shot, (0, CAPTION))
        draw = ImageDraw.Draw(frame)
        draw.rectangle((0, 0, frame.width, CAPTION - 6), fill="#1f2937")
        draw.text((10, 6), caption, fill="white", font=ImageFont.load_default(19))
        if pointer is not None:
            x, y = pointer[0] - box["x"], pointer[1] - box["y"] + CAPTION
            draw.ellipse((x - 16, y - 16, x + 16, y + 16), outline="#f59e0b", width=4)
        self._frames.append((frame, milliseconds))

    def click(self, name: str, caption: str, milliseconds: int, height: float = 0.5) -> None:
        box = self._lab.part(name).bounding_box()
        point = (box["x"] + box["width"] / 2, box["y"] + box["height"] * height)
        self.shoot(caption, milliseconds, point)
        self._lab.page.mouse.click(*point)
        self._lab.page.mouse.move(0, 0)

    def train(self, caption: str) -> None:
        self._lab.wait_for("Running")
        while "Finished" not in self._lab.part("status").inner_text():
            self.shoot(caption, 160)
            self._lab.page.wait_for_timeout(250)
        self._lab.page.wait_for_timeout(1500)

    def save(self, path: Path) -> None:
        (first, *others), durations = zip(*self._frames, strict=True)
        first.save(path, save_all=True, append_images=others, duration=list(durations), loop=0, optimize=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as lab:
        lab.page.set_viewport_size({"width": 1100, "height": 1500})
        lab.open("spike.ipynb", [CELL])
        lab.run(0)
        lab.wait_for("Ready")
        lab.part("chart").wait_for()
        film = Film(lab)
        lab.click("play")
        film.train("A run goes well, and then the loss spikes.")
        film.click("spike", "1. Select the spike.", 1800, height=1)
        lab.wait_for("148", "timeline-value")
        film.click("inspect", "2. Inspect it: nbtrain makes that step again.", 1800)
        lab.wait_for("row 4711", "report")
        film.shoot("One corrupt row caused it.", 3000)
        film.click("exclude", "3. Rewind, and leave that row out.", 1800)
        lab.wait_for(re.compile(r"step 147\b"))
        lab.part("report-box").wait_for(state="hidden")
        film.click("play", "4. Play.", 1200)
        film.train("4. Play.")
        film.shoot("Mended. The old run stays as a branch.", 3500)
        film.save(Path(__file__).parents[1] / "docs/spike.gif")


if __name__ == "__main__":
    main()
