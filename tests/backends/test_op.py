"""The registered op, beyond the table of cases."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    accepted,
    decay,
    every_optimizer_with,
    make_clip,
    needs_paddle,
    run_python,
    train,
)

from paddle_opt_ext.backends import op_library

STATIC = """
    import paddle, paddle_opt_ext
    paddle.enable_static()
    loss = paddle.nn.Linear(2, 1)(paddle.static.data("x", [1, 2])).mean()
    paddle_opt_ext.AdamWCustom().minimize(loss)
"""


@needs_paddle(3, 0)
def test_static_mode_without_the_op_says_what_to_run(tmp_path):
    (tmp_path / "op-of-another-version.so").touch()
    error = run_python(STATIC, check=False, PADDLE_OPT_EXT_CACHE=str(tmp_path)).stderr
    assert "builds for other versions. Run `python -m paddle_opt_ext build-op`" in error


def test_an_unloadable_build_and_a_missing_compiler_get_plain_messages(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_OPT_EXT_CACHE", str(tmp_path))
    op_library.library_path().write_text("not a library")
    with pytest.raises(RuntimeError, match="does not load.*build-op --force"):
        op_library.load.__wrapped__()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler|CUDA's headers"):
        op_library.build(force=True)


@pytest.mark.op
def test_ranks_that_build_at_once_compile_once(tmp_path, monkeypatch):
    compiler = tmp_path / "logging-compiler"
    compiler.write_text(f'#!/bin/sh\necho ran >> "{tmp_path}/log"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("PADDLE_OPT_EXT_CACHE", str(tmp_path / "cache"))
    command = [sys.executable, "-m", "paddle_opt_ext", "build-op"]
    ranks = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
    assert [rank.wait(timeout=280) for rank in ranks] == [0, 0]
    assert (tmp_path / "log").read_text() == "ran\n"


@pytest.mark.op
@needs_paddle(3, 0)
@every_optimizer_with("capturable")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_static_graph_trains_to_the_dygraph_result(cls, dtype):
    def optimizer_for(named):
        rate = paddle.optimizer.lr.StepDecay(2**-6, 2, 0.5)
        groups = [{"params": named[:2], "learning_rate": 0.5}, {"params": named[2:]}]
        options = decay(cls, 0.1) | accepted(cls, epsilon=1e-4)
        return cls(rate, parameters=groups, grad_clip=make_clip("global", 0.1), **options), rate

    eager = Net(dtype)
    start = [(name, param.numpy()) for name, param in eager.named_parameters()]
    train(eager, optimizer_for(list(eager.named_parameters()))[0], range(6))

    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with (
            paddle.static.program_guard(main, startup),
            paddle.static.scope_guard(paddle.static.Scope()),
        ):
            assign = paddle.nn.initializer.Assign
            params = [
                paddle.create_parameter(v.shape, dtype, default_initializer=assign(v))
                for _, v in start
            ]
            x = paddle.static.data("x", [8, 6])
            for weight, bias in zip(params[::2], params[1::2]):
                x = paddle.tanh(x @ weight.astype("float32") + bias.astype("float32"))
            loss = (x - 0.5).square().mean()
            optimizer, rate = optimizer_for([(name, p) for (name, _), p in zip(start, params)])
            optimizer.minimize(loss)
            executor = paddle.static.Executor(paddle.CPUPlace())
            executor.run(startup)
            for step in range(6):
                batch = np.random.default_rng(step).standard_normal((8, 6)).astype("float32")
                executor.run(main, {"x": batch}, [loss])
                rate.step()
            trained = [
                np.array(paddle.static.global_scope().find_var(p.name).get_tensor()) for p in params
            ]
    finally:
        paddle.disable_static()
    for found, param, (_, old) in zip(trained, eager.parameters(), start):
        np.testing.assert_allclose(found, param.numpy(), rtol=0, atol=1e-6)
        assert (found != old).any()


@pytest.mark.op
@needs_paddle(3, 3)
def test_a_static_checkpoint_of_a_release_resumes(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    script = (fixtures / "static_run.py").read_text()
    unbroken = run_python(script, "save", tmp_path / "new").stdout
    assert run_python(script, "resume", fixtures / "0.3.0/static").stdout == unbroken


@needs_paddle(3, 0)
@every_optimizer_with("corrected_weight_decay")
def test_a_static_graph_refuses_rates_that_could_pass_the_peak_of_corrected_decay(cls):
    rising = paddle.optimizer.lr.LambdaDecay(1e-7, lambda epoch: 1 + epoch)
    paddle.enable_static()
    try:
        with pytest.raises(ValueError, match="needs max_learning_rate under LambdaDecay"):
            cls(rising, corrected_weight_decay=True)
        cls(rising, corrected_weight_decay=True, max_learning_rate=1e-3)
        with pytest.raises(ValueError, match="above the peak"):
            cls(1e-7, corrected_weight_decay=True).set_lr(1e-3)
    finally:
        paddle.disable_static()
