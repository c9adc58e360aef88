"""The kernels with the compiler from PyPI: it accepts them without a warning, and Arm gets NEON."""

import re
import subprocess
from pathlib import Path

import cxx_compiler
import pytest

OPS = Path(__file__).parents[2] / "custom_ops"
# Clang finds a missing CPU feature only when it writes code, but it need not optimize that.
UNOPTIMIZED = ["-emit-llvm", "-Xclang", "-disable-llvm-passes"]
# The code of each pass named Apply..., after the letter by which its name says float or double.
UPDATE = re.compile(r"^_Z\w*4task\w*?Apply\w*?EE([fd])N\w+:(.*?)^\.Lfunc_end", re.M | re.S)


def translate(target, source, folder, *flags):
    command = [*cxx_compiler.zig(target).compile_command(), *flags, f"-I{OPS}", "-Werror"]
    command += ["-Wno-unused-command-line-argument", "-S", OPS / source, "-o", folder / "text"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return (folder / "text").read_text()


@pytest.mark.parametrize(
    "source", sorted(path.relative_to(OPS).as_posix() for path in OPS.glob("c[op]*/*.cc"))
)
def test_a_source_is_accepted_for_windows(source, tmp_path):
    assert "define " in translate("x86_64-windows-gnu", source, tmp_path, *UNOPTIMIZED)


def test_each_update_on_arm_is_neon_and_fuses_no_product(tmp_path):
    assembly = translate("aarch64-linux-gnu", "cpu/baseline.cc", tmp_path)
    updates = UPDATE.findall(assembly)
    assert len(updates) >= 12 and any("fsqrt" in code for _, code in updates)
    for real, code in updates:
        lanes = {"f": "4s", "d": "2d"}[real]
        assert re.search(rf"\tfmul\tv\d+\.{lanes}", code)
        assert not re.search(r"\tf(sqrt|div)\t[sd]\d", code)
    assert not re.search(r"\tf(mla|mls|n?madd|n?msub)\t", assembly)
