import inspect
import re

import nbformat
import pytest
import torch

import nbtrain
from nbtrain._adapters import choosing
from nbtrain._debug import checks
from nbtrain._state import capturing
from support import ROOT, make, plain_net, run_python, side_python
from support.manual import PAGES, blocks_in, needs_processes, side_for

TRAINED = "\nassert any(one.total_steps_done for one in list(globals().values()) if isinstance(one, Trainer))"


def cases(*, of_sides):
    """A page's code runs here as far as it can, and as a whole in a side environment if it needs one."""
    for page in PAGES:
        blocks = blocks_in(page, with_sides=of_sides)
        code = "\n".join(blocks)
        if code and (side_for(code) is not None) == of_sides:
            is_slow = of_sides or needs_processes(code) or page.name == "README.md"
            yield pytest.param(code, id=page.name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("code", list(cases(of_sides=False)))
def test_the_code_runs_and_trains(code):
    exec(code + TRAINED, {"__name__": "__main__"})


@pytest.mark.parametrize("code", list(cases(of_sides=True)))
def test_the_code_that_needs_other_packages_runs_and_trains(code):
    run_python("-c", code + TRAINED, python=side_python(side_for(code)))


def test_the_examples_for_contributors_work_once_they_are_listed(monkeypatch):
    exec("\n".join(blocks_in(ROOT / "CONTRIBUTING.md")), made := {})
    monkeypatch.setitem(checks._OF_MODEL, "equal units", made["equal_units"])
    monkeypatch.setattr(capturing, "COMPONENTS", (*capturing.COMPONENTS, made["Precision"]()))
    monkeypatch.setattr(choosing, "ADAPTERS", (made["Constrained"],))
    model, calls = plain_net(), []
    model.constrain = lambda: calls.append(1)
    torch.nn.init.ones_(model[0].weight)
    trainer = make(model)
    assert ["0"] in [finding.where for finding in trainer.check() if "are equal" in finding.text]
    calls.clear()
    assert torch.load(trainer.fit(2).checkpoint)["nbtrain"]["matmul"] == "highest" and len(calls) == 2


def test_the_readmes_example_is_what_the_quickstart_runs():
    cells = nbformat.read(ROOT / "notebooks/01_quickstart.ipynb", 4).cells
    run = [line for cell in cells if cell.cell_type == "code" for line in cell.source.splitlines()]
    assert [line for line in blocks_in(ROOT / "README.md")[0].splitlines() if line and line not in run] == []


def test_the_reference_has_each_setting_once():
    lines = re.findall(r"^::: settings (.*)", (ROOT / "docs/reference/settings.md").read_text(), re.M)
    assert sorted(" ".join(lines).split()) == sorted(nbtrain.TrainerConfig().serialize())


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            headings += " ".join(re.findall(r"^::: settings (.*)", target.read_text(), re.M)).split()
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link


@pytest.mark.parametrize("kind", [nbtrain.TrainerConfig, nbtrain.TrainingArgs])
def test_help_explains_every_setting_and_no_other(kind):
    assert set(re.findall(r"^    (\w+): ", inspect.getdoc(kind), re.M)) == set(kind().serialize())


def test_help_explains_every_argument_of_the_trainer():
    explained = re.findall(r"^    (\w+): ", inspect.getdoc(nbtrain.Trainer), re.M)
    unexplained = (
        inspect.signature(nbtrain.Trainer).parameters.keys() - explained - set(nbtrain.TrainerConfig().serialize())
    )
    assert unexplained == {"own_settings"}


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: nbtrain\.(\w+)$", "".join(page.read_text() for page in PAGES), re.M)
    in_modules = {*nbtrain.callbacks.__all__, *nbtrain.recipes.__all__}
    assert set(nbtrain.__all__) - set(listed) - in_modules == set()


def test_every_public_name_has_a_docstring():
    modules = [nbtrain, *filter(inspect.ismodule, (getattr(nbtrain, name) for name in nbtrain.__all__))]
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    for name, kind in list(public.items()):
        for member, value in vars(kind).items() if inspect.isclass(kind) else ():
            if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                public[f"{name}.{member}"] = getattr(kind, member)
    assert len(public) > 100
    assert [name for name, value in public.items() if not inspect.getdoc(value)] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/**/[0-9]*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_committed_run_with_a_picture_and_without_widgets(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert "image/png" in path.read_text() and "vnd.jupyter.widget" not in path.read_text()
    assert "site-packages" not in path.read_text()
    assert any("assert " in cell.source for cell in cells)
