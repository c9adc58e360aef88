"""What a user is told of the installation: by `info`, and when a part of it is missing."""

import pytest
from helpers import run_python

from paddle_opt_ext import _kernels, backends
from paddle_opt_ext.paddle_api import compat


def test_info_names_the_backend_and_instruction_set():
    output = run_python("from paddle_opt_ext.__main__ import main; main()", "info").stdout
    assert "native" in output and _kernels.instruction_set() in output


def test_a_missing_paddle_is_explained():
    done = run_python(
        "import sys; sys.modules['paddle'] = None; import paddle_opt_ext",
        check=False,
        on_device=False,
    )
    assert "pip install paddlepaddle" in done.stderr


def test_kernels_built_from_other_sources_are_not_used():
    code = """
        import importlib
        from paddle_opt_ext import _kernels, backends
        _kernels.interface = "of another request.h"
        importlib.reload(backends.native)
        backends.choose("native", [])
    """
    assert "built from other sources" in run_python(code, check=False).stderr


def test_gpu_parameters_without_kernels_get_the_command_that_fixes_it(monkeypatch):
    monkeypatch.setattr(_kernels, "cuda_obstacle", lambda _: "this build has no CUDA kernels")
    backends._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="PADDLE_OPT_EXT_CUDA=1 pip install"):
        assert isinstance(backends.choose("auto", [(compat.CUDA, 0)]), backends.Composite)
