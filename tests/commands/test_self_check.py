"""`python -m paddle_opt_ext check` passes on a sound build, and fails on each kind of fault."""

import paddle
import pytest
from helpers import run_python

from paddle_opt_ext import AdamWCustom, backends
from paddle_opt_ext.commands import self_check
from paddle_opt_ext.commands.equations import RULES
from paddle_opt_ext.rules import ALGORITHMS

MAIN = "from paddle_opt_ext.__main__ import main; main()"
FLOAT32 = self_check.WEIGHTS[0]


def test_it_passes_and_times_a_step():
    output = run_python(MAIN, "check").stdout
    passed, total = output.splitlines()[-1].split()[0:3:2]
    assert passed == total and "stock AdamW" in output
    assert f"Paddle          {paddle.__version__} on" in output


def test_it_has_the_equations_of_every_optimizer():
    assert {rule.class_name for rule in RULES.values()} == ALGORITHMS.keys()


def test_a_decay_that_cancels_the_gradient_is_no_failure():
    """That happens to some element for most seeds."""
    for seed in range(10):
        assert self_check.check_format(RULES["adam"], FLOAT32, "float32", seed) is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
def test_it_passes_for_any_seed(seed):
    assert [check() for _, check in self_check.format_checks(seed)].count(None) > 100


def test_it_passes_where_matmuls_round_to_tf32(monkeypatch):
    def in_tf32(product, operands):
        def rounded(tensor):
            bits = tensor.contiguous().view("int32") + paddle.full([], 1 << 12, "int32")
            return (bits & paddle.full([], -(1 << 13), "int32")).view("float32")

        def run(*tensors, **options):
            kept = tensors[: len(tensors) - operands]
            return product(*kept, *map(rounded, tensors[-operands:]), **options)

        return run

    for name in ("matmul", "baddbmm"):
        if hasattr(paddle, name):
            monkeypatch.setattr(paddle, name, in_tf32(getattr(paddle, name), operands=2))
    assert self_check._matmul_error() > 1e-4
    assert self_check.check_format(RULES["muon"], FLOAT32, "float32") is None


def test_a_failure_is_named_and_sets_the_exit_status():
    code = f"""
        from paddle_opt_ext import backends
        from paddle_opt_ext.commands import self_check
        backends.native.kernels, self_check.WEIGHTS, self_check._time_steps = None, (), str
        {MAIN}
    """
    done = run_python(code, "check", check=False)
    assert done.returncode == 1 and "FAILED the fused kernels run here" in done.stdout


def step_too_far(monkeypatch, factor):
    run = backends.Backend.run

    def run_too_far(self, batch, place):
        batch.rate *= factor
        return run(self, batch, place)

    monkeypatch.setattr(backends.Backend, "run", run_too_far)


@pytest.mark.parametrize("weights", self_check.WEIGHTS, ids=lambda each: "-".join(each[:2]))
def test_it_notices_a_wrong_rate_in_every_format(weights, monkeypatch):
    step_too_far(monkeypatch, 1.05 if weights.master_format == "stochastic" else 1.002)
    with pytest.raises(ValueError, match="the weight is off"):
        self_check.check_format(RULES["adamw"], weights, "int8")


@pytest.mark.parametrize("rule", RULES)
def test_it_notices_a_wrong_rate_in_every_rule(rule, monkeypatch):
    step_too_far(monkeypatch, 1.005)
    with pytest.raises(ValueError, match="is off"):
        self_check.check_format(RULES[rule], FLOAT32, "float32")


def test_it_notices_a_lost_checkpoint(monkeypatch):
    monkeypatch.setattr(AdamWCustom, "set_state_dict", lambda *_: None)
    with pytest.raises(ValueError, match="a resumed run differs"):
        self_check.check_format(RULES["adamw"], FLOAT32, "float32")
