"""The launcher and the commands on Windows."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_opt_ext
from paddle_opt_ext.commands.info import info

COMMAND = [sys.executable, "-m", "paddle_opt_ext"]
LAUNCHER = [*COMMAND, "run", "--"]
WORDS = ["两 个", "a&b", "%PATH%", "100%", 'say "hi" & go', "", "back slash\\", "^|<>!()", "x=1,2"]
ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"


def run(*words, cwd=None, **variables):
    options = {"capture_output": True, "encoding": "utf-8", "errors": "replace", "input": ""}
    return subprocess.run(list(map(str, words)), cwd=cwd, env=os.environ | variables, **options)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "我的 模型 & 100%").mkdir()
    return folder


def test_the_launcher_trains_and_resumes_with_stocks_losses(folder):
    script = shutil.copy(Path(__file__).with_name("train.py"), folder / "训练 脚本.py")

    def train(prefix, output, resume=""):
        done = run(*prefix, "python", script, output, resume, *WORDS, cwd=folder)
        assert done.returncode == 0, done.stderr
        assert ("runs as AdamWCustom, native backend" in done.stderr) == bool(prefix), done.stderr
        assert "no optimizer" not in done.stderr
        result = json.loads((folder / output / "result.json").read_text())
        assert result["words"] == WORDS
        return result["losses"]

    stock = train([], "原版 输出")
    assert stock[-1] < 0.8 * stock[0]
    np.testing.assert_allclose(train(LAUNCHER, "融合 输出"), stock, rtol=1e-5)
    np.testing.assert_allclose(train(LAUNCHER, "续 一", "融合 输出"), stock[4:], rtol=1e-5)
    np.testing.assert_allclose(train(LAUNCHER, "续 二", "原版 输出"), stock[4:], rtol=1e-5)


def test_a_batch_file_gets_its_words_as_text_or_does_not_start(tmp_path):
    (script := tmp_path / "开始 & 训练.bat").write_text(f'@python -c "{ECHO}" %*\n')
    words = [word for word in WORDS if "%" not in word]
    done = run(*LAUNCHER, script, *words)
    assert json.loads(done.stdout) == words, done.stderr
    for word in ("%PATH%", "two\nlines"):
        done = run(*LAUNCHER, script, word)
        assert (done.returncode, done.stdout) == (127, "") and "cannot take %" in done.stderr


@pytest.mark.parametrize("status", [0, 3, 0xC0000005])
def test_the_launcher_ends_as_the_command_does_and_warns_once(status):
    code = f"import ctypes; ctypes.windll.kernel32.ExitProcess(ctypes.c_uint32({status}))"
    done = run(*LAUNCHER, "python", "-c", code)
    assert done.returncode == status
    assert done.stderr.count("no optimizer was replaced") == 1


def test_what_is_no_command_gets_a_message():
    done = run(*LAUNCHER, "no such command")
    assert done.returncode == 127 and done.stderr.startswith("error: cannot run no such command")
    assert "no optimizer" not in done.stderr


def test_the_users_omp_num_threads_counts():
    code = "import paddle_opt_ext; print(paddle_opt_ext.get_num_threads())"
    assert run(sys.executable, "-c", code, OMP_NUM_THREADS="7").stdout.split()[-1] == "7"


def test_a_gpu_gets_the_composite_backend_and_the_launcher_leaves_stock(monkeypatch):
    """Paddle's CPU tensors play the GPU's. Only the place that they report is replaced."""
    from paddle_opt_ext.paddle_api import compat

    monkeypatch.setattr(compat, "device_of", lambda _: (compat.CUDA, 0))
    text = info("")
    assert "composite (" in text and "no CUDA kernels for Windows" in text
    assert "leaves Paddle's optimizers in place" in text
    with paddle_opt_ext.install(), pytest.warns(UserWarning, match="no CUDA kernels for Windows"):
        optimizer = paddle.optimizer.AdamW(parameters=paddle.nn.Linear(2, 2).parameters())
    assert not isinstance(optimizer, paddle_opt_ext.AdamWCustom)


def test_the_registered_op_is_refused_plainly():
    done = run(*COMMAND, "build-op")
    assert done.returncode == 1 and "only for Linux" in done.stderr
    assert "Traceback" not in done.stderr
