"""The launcher's command: how it starts, which signals it gets, and which processes are reached."""

import os
import signal
import site
import subprocess
import sys
from pathlib import Path

import pytest

import paddle_opt_ext
from paddle_opt_ext.backends import threads

ROOT = Path(__file__).parents[2]
LAUNCHER = [sys.executable, "-m", "paddle_opt_ext", "run", "--"]
TRAIN = "import paddle; paddle.optimizer.AdamW(parameters=paddle.nn.Linear(1, 1).parameters())"


def launch(*words, cwd, flags=(), **environment):
    environment = {key: value for key, value in {**os.environ, **environment}.items() if value}
    options = {"capture_output": True, "text": True, "env": environment, "timeout": 200}
    return subprocess.run([*LAUNCHER[:-1], *flags, "--", *map(str, words)], cwd=cwd, **options)


@pytest.mark.parametrize(("trap", "status"), [("trap 'exit 3' TERM", 3), (":", -signal.SIGTERM)])
def test_the_command_takes_the_launchers_place_and_so_gets_its_signals(trap, status, tmp_path):
    script = f"{trap}; echo $$ $PPID; while :; do sleep 0.01; done"
    with subprocess.Popen([*LAUNCHER, "sh", "-c", script], stdout=subprocess.PIPE) as launcher:
        ids = launcher.stdout.readline().split()
        launcher.terminate()
    assert list(map(int, ids)) == [launcher.pid, os.getpid()]
    assert launcher.returncode == status


def test_the_command_does_not_ignore_the_signals_that_python_does(tmp_path):
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        done = launch("sh", "-c", f"ulimit -c 0; kill -{int(number)} $$", cwd=tmp_path)
        assert done.returncode == -number


STARTS = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)"
FORKS = "import os, sys; os.fork() or sys.exit(); os.wait(); exec(sys.argv[1])"
BECOMES = "import os, sys; os.execv(sys.executable, [sys.executable, '-c', sys.argv[1]])"


@pytest.mark.parametrize(
    ("words", "warnings"),
    [
        ([sys.executable, "-c", "raise SystemExit(4)"], 1),
        ([sys.executable, "-c", STARTS, "import paddle"], 1),
        ([sys.executable, "-c", BECOMES, "pass"], 1),
        ([sys.executable, "-c", FORKS, TRAIN], 0),
        (["sh", "-c", '"$0" -c pass; "$0" -c "import paddle"; true', sys.executable], 1),
    ],
    ids=["alone", "parent", "exec", "fork", "shell"],
)
def test_one_process_warns_if_no_optimizer_was_replaced(words, warnings, tmp_path):
    done = launch(*words, cwd=tmp_path, TMPDIR=str(tmp_path))
    assert done.stderr.count("no optimizer was replaced") == warnings, done.stderr
    assert not list(tmp_path.glob("paddle_opt_ext*"))


@pytest.mark.parametrize("by_path", [True, False])
def test_a_script_without_an_interpreter_line_runs_as_in_a_shell(by_path, tmp_path):
    script = tmp_path / "-my train"
    script.write_text('printf "%s|" "$@"; exit 5')
    script.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    done = launch(script if by_path else script.name, "$HOME; *", "", cwd=tmp_path, PATH=path)
    assert (done.stdout, done.returncode) == ("$HOME; *||", 5), done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a command"),
        ([""], "needs a command"),
        (["", "train.py"], "needs a command"),
        (["./"], "cannot run ./"),
    ],
)
def test_what_is_no_command_gets_a_message(words, message, tmp_path):
    done = launch(*words, cwd=tmp_path)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


def test_an_option_that_is_not_served_fails_the_command(tmp_path):
    code = TRAIN.replace("AdamW", "Adam") + ".step()"
    done = launch(sys.executable, "-c", code, cwd=tmp_path, flags=["--muon"])
    assert done.returncode == 1 and "muon replaces only AdamW" in done.stderr


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--mini"], 1)])
def test_an_interpreter_without_the_package_fails_only_with_options(options, status, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "paddle.py").touch()
    done = launch(tmp_path / "bare/bin/python", "-c", "import paddle", cwd=tmp_path, flags=options)
    assert done.returncode == status and "paddle_opt_ext is not installed" in done.stderr


@pytest.fixture(scope="module")
def installed_python(tmp_path_factory):
    """An environment with the files that setup.py puts beside the package, and this one's paths."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    build = [sys.executable, "setup.py", "-q", "build_py", "--build-lib", folder / "built"]
    subprocess.run(build, cwd=ROOT, check=True, env={**os.environ, "PADDLE_OPT_EXT_CUDA": "0"})
    packages = next(folder.glob("lib/python*/site-packages"))
    for file in filter(Path.is_file, (folder / "built").iterdir()):
        file.rename(packages / file.name)
    paths = [str(Path(paddle_opt_ext.__file__).parents[1]), *site.getsitepackages()]
    (packages / "rest.pth").write_text("\n".join(paths))
    return folder / "bin/python"


def test_a_command_with_its_own_sitecustomize_path_and_finder_is_reached(
    installed_python, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "class Old:\n"
        "    def find_module(self, name, path=None): return None\n"
        "sys.meta_path.insert(1, Old())\n"
        "print('mine')\n"
    )
    done = launch("env", f"PYTHONPATH={tmp_path}", installed_python, "-c", TRAIN, cwd=tmp_path)
    assert done.stdout == "mine\n" and "paddle_opt_ext: AdamW runs as" in done.stderr, done.stderr


def test_a_process_gets_one_hook_under_the_launcher_and_none_without(installed_python, tmp_path):
    code = "import sys; print(str(sys.meta_path).count('AfterImport'))"
    for flags in ([], ["-E"], ["-I"]):
        assert launch(installed_python, *flags, "-c", code, cwd=tmp_path).stdout == "1\n"
    assert subprocess.check_output([installed_python, "-c", code], cwd=tmp_path) == b"0\n"


@pytest.mark.parametrize(
    ("users", "as_rank", "expected"),
    [("1", False, 1), ("1", True, 1), ("", True, None)],
)
def test_only_the_users_own_omp_num_threads_counts(users, as_rank, expected, tmp_path):
    """A rank inherits the 1 that Paddle sets in paddle.distributed.launch."""
    rank = ["env", "PADDLE_TRAINER_ID=0", "OMP_NUM_THREADS=1"] if as_rank else []
    code = "import paddle_opt_ext; print(paddle_opt_ext.get_num_threads())"
    done = launch(*rank, sys.executable, "-c", code, cwd=tmp_path, OMP_NUM_THREADS=users)
    assert int(done.stdout) == (expected or threads._usable_cores()), done.stderr


def test_a_command_that_does_not_exist_ends_as_in_a_shell(tmp_path):
    done = launch("no such command", cwd=tmp_path)
    assert done.returncode == 127 and "cannot run no such command" in done.stderr


def test_the_environment_is_passed_on(tmp_path):
    clean = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
    found = subprocess.check_output([*LAUNCHER, "env"], env=clean, cwd=tmp_path, text=True)
    names = {line.partition("=")[0] for line in found.splitlines()} - {"LC_CTYPE"}
    assert names == {"PATH", "PYTHONPATH", "PADDLE_OPT_EXT_RUN"}


def test_options_reach_a_grandchild_that_imports_paddle_through_one_of_our_names(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'loaded'")
    (tmp_path / "train.py").write_text(
        "from paddle_opt_ext import Lamb\n"
        "import paddle\n"
        "optimizer = paddle.optimizer.AdamW(parameters=paddle.nn.Linear(64, 1).parameters())\n"
        "optimizer.state_dict()\n"
        "print(type(optimizer).__name__, optimizer.memory_summary()['moment1'])\n"
    )
    child = (
        "import subprocess, sys, sitecustomize;"
        "print(sitecustomize.MINE, 'paddle' in sys.modules, sys.argv[1:], flush=True);"
        "sys.exit(7 + subprocess.run([sys.executable, 'train.py']).returncode)"
    )
    flags = ["--moment-format", "int8", "--grad-format", "bfloat16"]
    words = [sys.executable, "-c", child, "$HOME; *", "--", "--mini"]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    # On the host, since on the simulated device the child would also warn that it has no kernels.
    done = launch(*words, cwd=tmp_path, flags=flags, PYTHONPATH=path, CUSTOM_DEVICE_ROOT="")
    assert done.stdout == "loaded False ['$HOME; *', '--', '--mini']\nAdamW 65\n", done.stderr
    assert done.returncode == 7 and done.stderr.count("paddle_opt_ext") == 1
