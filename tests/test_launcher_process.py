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

ROOT = Path(__file__).parents[1]
LAUNCHER = [sys.executable, "-m", "paddle_opt_ext", "run", "--"]
TRAIN = "import paddle; paddle.optimizer.AdamW(parameters=paddle.nn.Linear(1, 1).parameters())"


def launch(*words, cwd, **environment):
    environment = {key: value for key, value in {**os.environ, **environment}.items() if value}
    options = {"capture_output": True, "text": True, "env": environment, "timeout": 200}
    return subprocess.run([*LAUNCHER, *map(str, words)], cwd=cwd, **options)


# The launcher passes signals on in order, so SIGUSR2 comes after any second copy.
COUNTS_SIGNALS = """
import os, signal, sys
if sys.argv[2] == "True":
    os.setpgid(0, 0)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which ends the test, also under nohup
awaited = [int(sys.argv[1]), signal.SIGUSR2]
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
while True:
    print(int(signal.sigwait(awaited)), flush=True)
"""


@pytest.mark.parametrize(
    ("number", "to_group", "has_own_group"),
    [
        (signal.SIGINT, True, False),
        (signal.SIGTERM, True, False),
        (signal.SIGUSR1, True, False),
        (signal.SIGINT, True, True),
        (signal.SIGINT, False, False),
    ],
)
def test_a_signal_arrives_once(number, to_group, has_own_group, tmp_path):
    words = [sys.executable, "-c", COUNTS_SIGNALS, str(int(number)), str(has_own_group)]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([*LAUNCHER, *words], cwd=tmp_path, **options) as launcher:

        def next_signal():
            return int(launcher.stdout.readline())

        try:
            launcher.stdout.readline()
            launcher.send_signal(signal.SIGUSR2)
            assert next_signal() == signal.SIGUSR2
            # Held up, the launcher is sure to act after the command has taken its own copy.
            launcher.send_signal(signal.SIGSTOP)
            os.waitpid(launcher.pid, os.WUNTRACED)
            (os.killpg if to_group else os.kill)(launcher.pid, number)
            arrives_directly = to_group and not has_own_group
            received = [next_signal()] if arrives_directly else []
            launcher.send_signal(signal.SIGCONT)
            for _ in range(2):
                launcher.send_signal(signal.SIGUSR2)
                received += iter(next_signal, signal.SIGUSR2)
            assert received == [number]
        finally:
            launcher.send_signal(signal.SIGCONT)
            launcher.send_signal(signal.SIGHUP)
    assert launcher.returncode == -signal.SIGHUP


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
    [([""], "needs a command"), (["", "train.py"], "needs a command"), (["./"], "cannot run ./")],
)
def test_what_is_no_command_gets_a_message(words, message, tmp_path):
    done = launch(*words, cwd=tmp_path)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


def test_an_option_that_is_not_served_fails_the_command(tmp_path):
    code = TRAIN.replace("AdamW", "Adam") + ".step()"
    command = [*LAUNCHER[:-1], "--muon", "--", sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "muon replaces only AdamW" in done.stderr


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--mini"], 1)])
def test_an_interpreter_without_the_package_fails_only_with_options(options, status, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "paddle.py").touch()
    command = [*LAUNCHER[:-1], *options, "--", tmp_path / "bare/bin/python", "-c", "import paddle"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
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
