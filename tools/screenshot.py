"""Take the manual's picture of the panel, in a real JupyterLab: make screenshot."""

import tempfile
from pathlib import Path

from support.browser import serving

CELL = """import torch.nn as nn
from nbtrain import Trainer, datasets

train, valid = datasets.digits()
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
trainer = Trainer(model, train, valid, loss=nn.CrossEntropyLoss(), metrics=["accuracy"], lr=3e-4)
trainer.fit(100)"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as lab:
        lab.open("digits.ipynb", [CELL])
        lab.run(0)
        lab.wait_for("best loss")
        lab.type_into("lr", 0.003)
        lab.click("save")
        while lab.step() < 1500:
            lab.page.wait_for_timeout(50)
        lab.hover(0.6)
        lab.page.locator(".jp-Cell").first.screenshot(path=Path(__file__).parents[1] / "docs/panel.png")


if __name__ == "__main__":
    main()
