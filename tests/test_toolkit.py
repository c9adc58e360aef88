"""The build's choice of compilers and cards, with scripts in place of nvcc and nvidia-smi."""

import shutil

import cuda_toolkit
import cxx_compiler
import pytest

GCC = cxx_compiler.Compiler(["g++"], "linux", [])
KNOWN = {
    "11.4": [35, 50, 60, 70, 75, 80, 86],
    "12.0": [50, 60, 61, 70, 72, 75, 80, 86, 87, 89, 90],
    "13.0": [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121],
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def script(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def set_up(nvcc=None, gpu=None, rejects_gcc=False, **settings):
        if nvcc:
            listing = "".join(rf"compute_{n}\n" for n in KNOWN[nvcc])
            refusal = "echo '#error -- unsupported GNU version!' >&2; exit 1"
            answers = f"--version) echo 'release {nvcc},';; --list-gpu-arch) printf '{listing}';;"
            script("nvcc", f"case $1 in {answers} *) {refusal if rejects_gcc else ':'};; esac")
        if gpu:
            script("nvidia-smi", f"echo '{gpu}'")
        for name in ("CUDA", "CUDA_ARCHS"):
            monkeypatch.setenv(f"PADDLE_OPT_EXT_{name}", settings.get(name, ""))

    which = shutil.which  # a real toolkit must stay unseen
    monkeypatch.setattr(shutil, "which", lambda name, path: which(name, path=str(tmp_path)))
    monkeypatch.setenv("PATH", str(tmp_path))
    return set_up


@pytest.mark.parametrize(
    ("nvcc", "gpu", "asked", "machine_code"),
    [
        ("12.0", "8.6, 535.104.05", "", [86]),
        ("12.0", "12.0, 580.65.06", "", [90]),
        ("12.0", "8.6, 535.104.05", "all", [70, 80, 90]),
        ("13.0", None, "", [75, 80, 90, 100, 110, 120]),
        ("13.0", "7.0, 535.104.05", "8.0;9.0", [80, 90]),
    ],
)
def test_architectures(machine, nvcc, gpu, asked, machine_code):
    machine(nvcc, gpu, CUDA="1", CUDA_ARCHS=asked)
    codes = [flag.rpartition("=")[2] for flag in cuda_toolkit.find_nvcc(GCC).architecture_flags()]
    assert codes == [*(f"sm_{n}" for n in machine_code), f"compute_{machine_code[-1]}"]
    assert cuda_toolkit.build_requirements() == []


@pytest.mark.parametrize(("asked", "named"), [("70;80", "sm_70"), ("hopper", "that")])
def test_an_architecture_that_nvcc_lacks_gets_a_plain_message(machine, asked, named):
    machine("13.0", CUDA="1", CUDA_ARCHS=asked)
    with pytest.raises(SystemExit, match=f"nvcc 13.0 .* cannot build for {named}. It knows 75;80"):
        cuda_toolkit.find_nvcc(GCC).architecture_flags()


@pytest.mark.parametrize("nvcc", [None, "11.4"])
def test_a_new_driver_gets_the_compiler_from_pypi(machine, nvcc):
    machine(nvcc, "9.0, 580.65.06")
    assert cuda_toolkit.build_requirements() == [cuda_toolkit.PYPI_TOOLKIT]
    machine(nvcc, "9.0, 580.65.06", CUDA="0")
    assert cuda_toolkit.build_requirements() == []


@pytest.mark.parametrize(
    ("nvcc", "gpu", "message"),
    [
        (None, "8.0, 535.104.05", "neither on PATH.*\n  conda create"),
        ("13.0", "8.0, 535.104.05", "too new for the driver.*\n  conda create"),
        ("13.0", "7.0, 580.65.06", "no longer builds for this machine's sm_70.*\n  conda create"),
        ("11.4", "7.0, 470.57.02", "older than CUDA 11.8. Update the driver"),
    ],
)
def test_otherwise_the_cause_and_a_remedy_are_given(machine, nvcc, gpu, message, capsys):
    machine(nvcc, gpu)
    assert cuda_toolkit.build_requirements() == []
    assert cuda_toolkit.find_nvcc(GCC) is None
    said = capsys.readouterr().err
    machine(nvcc, gpu, CUDA="1")
    with pytest.raises(SystemExit, match=message) as error:
        cuda_toolkit.find_nvcc(GCC)
    assert str(error.value) == said.strip()


def test_without_a_gpu_there_are_no_cuda_kernels(machine):
    machine("13.0")
    assert cuda_toolkit.find_nvcc(GCC) is None


def test_an_nvcc_that_rejects_the_hosts_gcc_stops_the_build_only_if_cuda_was_asked_for(
    machine, capsys
):
    machine("12.0", "8.6, 535.104.05", rejects_gcc=True)
    assert cuda_toolkit.find_nvcc(GCC) is None
    assert "unsupported GNU version" in capsys.readouterr().err
    machine("12.0", "8.6, 535.104.05", rejects_gcc=True, CUDA="1")
    with pytest.raises(SystemExit, match="unsupported GNU version"):
        cuda_toolkit.find_nvcc(GCC)


@pytest.mark.parametrize(
    ("target", "cause"),
    [("x86_64-linux-gnu", "nvcc needs g[+][+]"), ("x86_64-windows-gnu", "none for Windows")],
)
def test_the_compiler_from_pypi_builds_without_cuda_and_says_why(machine, target, cause, capsys):
    machine("13.0", "9.0, 580.65.06")
    assert cuda_toolkit.find_nvcc(cxx_compiler.zig(target)) is None
    assert "The CUDA kernels cannot be built" in capsys.readouterr().err
    machine("13.0", "9.0, 580.65.06", CUDA="1")
    with pytest.raises(SystemExit, match=cause):
        cuda_toolkit.find_nvcc(cxx_compiler.zig(target))


@pytest.mark.parametrize(
    ("setting", "is_taken"), [("g++", True), ("no-such-c++", False), ("g++ -nostdinc++", False)]
)
def test_pypi_serves_only_where_the_machines_compiler_does_not(setting, is_taken, monkeypatch):
    monkeypatch.setenv("CXX", setting)
    compiler = cxx_compiler.choose_compiler()
    assert compiler.is_zig != is_taken
    assert ("-fschedule-insns" in compiler.compile_command()) == is_taken
