"""The kernels' threads: how many there are, forks, and the GIL."""

import os
import threading
import time

import numpy as np
import pytest
from helpers import parameter, run_python, step_with

import paddle_opt_ext
from paddle_opt_ext import AdamWCustom
from paddle_opt_ext.backends import threads


def test_a_forked_worker_can_step():
    code = """
        import numpy as np, paddle, paddle_opt_ext
        from helpers import parameter, step_with

        def one_step():
            param = parameter(np.ones(200_000))
            step_with(paddle_opt_ext.Lamb(0.5, parameters=[param]), [param], [np.ones(200_000)])
            return param.numpy()[-1:]

        class Data(paddle.io.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return one_step()

        paddle.set_device("cpu")
        paddle_opt_ext.set_num_threads(3)
        print(one_step(), *(x.numpy()[0] for x in paddle.io.DataLoader(Data(), num_workers=2)))
    """
    parent, *workers = run_python(code).stdout.split()
    assert parent.startswith("[0.5") and workers == [parent, parent]


def test_the_gil_is_released_during_a_step():
    """Only then can another thread see the first element updated and the last not yet."""
    param = parameter(np.ones(4_000_000))
    optimizer = AdamWCustom(parameters=[param])
    paddle_opt_ext.set_num_threads(1)
    step_with(optimizer, [param], [np.ones(4_000_000)])
    memory = np.ctypeslib.as_array(
        (np.ctypeslib.ctypes.c_float * 4_000_000).from_address(param.data_ptr())
    )
    torn = threading.Event()

    def watch():
        while not finished:
            # tobytes() copies both ends without letting go of the GIL.
            ends = memory[:: len(memory) - 1].tobytes()
            if ends[:4] != ends[4:]:
                torn.set()
            time.sleep(0.001)

    finished, watcher = False, threading.Thread(target=watch)
    watcher.start()
    for _ in range(200):
        if not torn.is_set():
            optimizer.step()
    finished = True
    watcher.join()
    assert torn.is_set()


def test_cores_are_shared_among_local_ranks(monkeypatch):
    monkeypatch.setenv("PADDLE_CURRENT_ENDPOINT", "127.0.0.1:1")
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", "127.0.0.1:1,127.0.0.1:2,127.0.0.2:1")
    assert threads._local_ranks() == 2
    code = "import paddle_opt_ext; print(paddle_opt_ext.get_num_threads())"
    rank = {"PADDLE_LOCAL_SIZE": "2", "PADDLE_TRAINER_ID": "0", "OMP_NUM_THREADS": "1"}
    shared = int(run_python(code, **rank).stdout)
    assert shared == max(1, threads._usable_cores() // 2) <= max(1, os.cpu_count() // 2)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises((ValueError, TypeError), match="number of threads"):
        paddle_opt_ext.set_num_threads(count)
