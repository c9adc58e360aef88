"""What nvcc makes of the kernels."""

import re
import subprocess

import pytest
from build import OPS


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_no_spills_and_wide_loads(architecture, tmp_path):
    flags = ["-std=c++17", "-O2", "--fmad=false", "-Werror", "all-warnings", "-Xptxas=-v"]
    done = subprocess.run(
        [
            "nvcc",
            *flags,
            f"-arch={architecture}",
            f"-I{OPS}",
            "--keep",
            "-cubin",
            OPS / "cuda/kernels.cu",
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", done.stderr)
    assert len(spills) > 40
    assert set(spills) == {"0"}, done.stderr

    kernels = (tmp_path / "kernels.ptx").read_text().split(".entry ")[1:]
    sweeps = [k for k in kernels if re.match(r"\S*(Apply|Measure|SumLines)\S*EfE", k)]
    assert len(sweeps) == 5
    for kernel in sweeps:
        assert re.search(r"\bld\.(global\.)?(nc\.)?v4\.[fbu]32", kernel), kernel[:200]
        assert "Apply" not in kernel[:200] or re.search(r"\bst\.(global\.)?v4\.[fbu]32", kernel)
    assert not any(re.search(r"\b(atom|red)\.", kernel) for kernel in kernels)
