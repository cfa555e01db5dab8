import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, run_python, side_python

DISPLAY_PACKAGES = {"ipywidgets", "matplotlib", "PIL", "tqdm", "IPython"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_documented_layers():
    table = (ROOT / "docs/architecture.md").read_text().split("## Ideas")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.M)
    depth = {name: number for number, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    for path in set(ROOT.glob("nbtrain/**/*.py")) - {ROOT / "nbtrain/__init__.py"}:
        layer = path.relative_to(ROOT / "nbtrain").parts[0].removesuffix(".py")
        for name in imports_of(path):
            package, *rest = name.split(".")
            assert layer == "_ui" or package not in DISPLAY_PACKAGES, f"{path} imports {name}"
            assert package != "nbtrain" or depth[rest[0]] >= depth[layer], f"{path} imports {name}"


def test_importing_starts_no_cuda_and_loads_no_display_package():
    script = f"""
import sys, torch
calls = []
for owner, name in [(torch.cuda, n) for n in ("_lazy_init", "init", "is_available", "device_count", "current_device")]:
    setattr(owner, name, lambda *args, name=name: calls.append(name))
before = set(sys.modules)
import nbtrain
print(calls, sorted({DISPLAY_PACKAGES} & (set(sys.modules) - before)))
"""
    assert run_python("-c", script) == "[] []\n"


def copy_source():
    shutil.copytree(ROOT / "nbtrain", "source/nbtrain")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")


@pytest.mark.slow
def test_the_wheel_runs_the_readme_outside_the_checkout():
    copy_source()
    run_python("-m", "pip", "wheel", "--quiet", "--no-deps", "./source")
    run_python("-m", "pip", "install", "--quiet", "--no-deps", "--target", "installed", *Path().glob("*.whl"))
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    script = f"import sys; sys.path.insert(0, 'installed')\n{example}\nprint(sys.modules['nbtrain'].__file__)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "Finished at step 900" in printed and "installed/nbtrain/__init__.py" in printed
    assert all(
        Path("installed/nbtrain", name).exists() for name in ("py.typed", "nbval.cfg", "datasets/digits.LICENSE.txt")
    )


@pytest.mark.slow
def test_installing_on_colabs_versions_upgrades_nothing():
    copy_source()
    run_python("-m", "pip", "install", "--dry-run", "--report", "report.json", "./source", python=side_python("colab"))
    assert [one["metadata"]["name"] for one in json.loads(Path("report.json").read_text())["install"]] == ["nbtrain"]
