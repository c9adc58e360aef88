"""The code samples and the examples run."""

import doctest
import inspect
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import ALL_CLASSES, step_with, values

from paddle_opt_ext import EMA, WeightAverage, functional, step_in_backward
from paddle_opt_ext.optimizers.base import core_of

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
# Python code, and the block of text right after it, which is what it prints.
SAMPLE = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.S)


def assert_prints(found, shown):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, found, flags), found


def assert_trains(optimizer):
    """For a sample that prints nothing: its optimizer is ours, and moves every parameter."""
    slots = core_of(optimizer).inventory.registry.slots
    params = [slot.param for slot in slots if not slot.param.stop_gradient]
    before = [values(param) for param in params]
    step_with(optimizer, params, [np.ones(param.shape) for param in params])
    assert params and all((values(param) != old).any() for param, old in zip(params, before))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLE.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_each_sample_does_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in SAMPLE.findall(page.read_text("utf-8")):
        goes_on = page.name in ("tutorial.md", "fine-tuning.md")  # whose blocks make one script
        names = names if goes_on else {}
        paddle.seed(0)
        exec(code, names)
        printed = capsys.readouterr().out
        if shown:
            assert_prints(printed, shown)
        elif not goes_on:
            assert_trains(names["optimizer"])


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_functional_signatures_are_those_of_the_code():
    rows = re.findall(
        r"^\| `(\w+_)\((.*?)\)` \| (.*) \|$", (ROOT / "docs/api.md").read_text(), re.M
    )
    shared = "learning_rate weight_decay masters grad_clip maximize skip_nonfinite backend"
    assert {name for name, _, _ in rows} == set(functional.__all__) - {"average_"}
    for name, positional, own in rows:
        arguments = list(inspect.signature(getattr(functional, name)).parameters)
        leading = positional.split(", ")
        assert arguments[: len(leading)] == leading
        assert set(arguments[len(leading) :]) == {*re.findall(r"\w+", own), *shared.split()}


@pytest.mark.parametrize("target", [*ALL_CLASSES.values(), EMA, WeightAverage, step_in_backward])
def test_a_docstring_runs(target):
    names = {"paddle": paddle, target.__name__: target}
    examples = doctest.DocTestParser().get_doctest(target.__doc__, names, target.__name__, None, 0)
    failed, tried = doctest.DocTestRunner().run(examples)
    assert tried and not failed


def run_example(name, monkeypatch, *arguments):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_demo_trains_on_a_users_text(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text").write_text("飞桨 says hello.\r\n" * 400, "utf-16")
    chart = tmp_path / "new folder/chart.svg"
    run_example("demo.py", monkeypatch, "--text", text, "--steps", 5, "--chart", chart)
    # Each optimizer has a line of losses, and each but stock's two lines of norms.
    lines = re.findall(r"\nL [^>]*clip-path[^>]*stroke: #", chart.read_text("utf-8"))
    assert len(lines) == 6 + 2 * 5
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-9:-3]]
    losses = [float(row[-6]) for row in rows]
    assert [float(row[-1]) for row in rows] == pytest.approx([8, 8, 2.1, 4, 8, 4.6], abs=0.06)
    assert losses[0] == pytest.approx(losses[1], abs=0.002) and max(losses) < 5.5
    text.write_text("short")
    with pytest.raises(SystemExit):
        run_example("demo.py", monkeypatch, "--text", text)
    assert "at least 10,240" in capsys.readouterr().err
