"""`python -m paddle_opt_ext check` passes on a sound build, and fails on each kind of fault."""

import pytest
from helpers import run_python

from paddle_opt_ext import AdamWCustom, backends
from paddle_opt_ext.commands import self_check

MAIN = "from paddle_opt_ext.__main__ import main; main()"


def test_it_passes_and_times_a_step():
    output = run_python(MAIN, "check").stdout
    passed, total = output.splitlines()[-1].split()[0:3:2]
    assert passed == total and "stock AdamW" in output


def test_a_failure_is_named_and_sets_the_exit_status():
    code = f"""
        from paddle_opt_ext import backends
        from paddle_opt_ext.commands import self_check
        backends.native.kernels, self_check._FORMATS, self_check._time_steps = None, (), str
        {MAIN}
    """
    done = run_python(code, "check", check=False)
    assert done.returncode == 1 and "FAILED the fused kernels run here" in done.stdout


@pytest.mark.parametrize("weights", self_check._FORMATS, ids=lambda f: "-".join(f[:2]))
def test_it_notices_a_wrong_rate(weights, monkeypatch):
    run = backends.Backend.run

    def run_too_far(self, batch, place):
        batch.rate *= 1.05 if weights.master_format == "stochastic" else 1.002
        return run(self, batch, place)

    monkeypatch.setattr(backends.Backend, "run", run_too_far)
    with pytest.raises(ValueError, match="the weight is off"):
        self_check._check_format(AdamWCustom, weights, "int8")


def test_it_notices_a_lost_checkpoint(monkeypatch):
    monkeypatch.setattr(AdamWCustom, "set_state_dict", lambda *_: None)
    with pytest.raises(ValueError, match="a resumed run differs"):
        self_check._check_format(AdamWCustom, self_check._FORMATS[0], "float32")
