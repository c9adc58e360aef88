"""The code samples and the examples run."""

import doctest
import re
import runpy
import sys
from pathlib import Path

import pytest

from paddle_opt_ext import adam, adamw, adamw_mini, lamb, momentum, muon

ROOT = Path(__file__).parents[1]
SAMPLES = {
    f"{page.name}-{index}": code
    for page in sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_runs(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(SAMPLES[sample], names := {})
    assert "optimizer" in names or "groups" in names


@pytest.mark.parametrize("module", [adam, adamw, adamw_mini, lamb, momentum, muon])
def test_a_docstring_runs(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed


def run_example(name, monkeypatch, *arguments):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_model_fit_example_learns(monkeypatch, capsys):
    run_example("model_fit.py", monkeypatch)
    assert float(capsys.readouterr().out.split()[-1]) > 0.95


def test_the_demo_trains_on_a_users_text(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text").write_text("飞桨 says hello.\r\n" * 400, "utf-16")
    run_example("demo.py", monkeypatch, "--text", text, "--steps", 4)
    losses = [float(line.split()[-5]) for line in capsys.readouterr().out.splitlines()[-6:-2]]
    assert losses[0] == pytest.approx(losses[1], abs=0.002) and max(losses) < 5.5
    text.write_text("short")
    with pytest.raises(SystemExit):
        run_example("demo.py", monkeypatch, "--text", text)
    assert "at least 10,240" in capsys.readouterr().err
