"""What the CPU benchmarks share. Import it first: it sets the number of threads for Paddle.

Contenders take turns, round after round, so that a slow spell of the machine hits all alike.
"""

import os
import time
import warnings

# Before the imports, or Paddle sets this to 1 and its own optimizers run on one thread.
THREADS = int(os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count())))
# Paddle's OpenMP threads would spin for 200 ms after its turn, and slow the next contender.
os.environ.setdefault("KMP_BLOCKTIME", "10")

import numpy as np  # noqa: E402
import numpy.random  # noqa: E402  # after Paddle 2.6, this import can crash
import paddle  # noqa: E402

import paddle_opt_ext  # noqa: E402

warnings.filterwarnings("ignore", "n_heads has no effect")
paddle.set_device("cpu")
paddle.base.core.set_num_threads(THREADS)
paddle_opt_ext.set_num_threads(THREADS)


def random_data(shapes):
    random = np.random.default_rng(0)
    return {
        name: [0.02 * random.standard_normal(shape, "float32") for _ in range(2)]
        for name, shape in shapes.items()
    }


def paddle_parameters(data, dtype="float32", grad_dtype="float32", **attributes):
    named = []
    for name, (weight, grad) in data.items():
        start = paddle.to_tensor(weight).astype(dtype)
        param = paddle.base.framework.EagerParamBase(start.shape, start.dtype, **attributes)
        param.get_tensor()._share_data_with(start.get_tensor())
        param.grad = paddle.to_tensor(grad).astype(grad_dtype)
        named.append((name, param))
    return named


def torch_parameters(data):
    import torch

    torch.set_num_threads(THREADS)
    params = [torch.tensor(weight, requires_grad=True) for weight, _ in data.values()]
    for param, (_, grad) in zip(params, data.values()):
        param.grad = torch.tensor(grad)
    return params


def take_turns(steps, seconds):
    """Each contender's times in ms."""
    times = {name: [] for name in steps}
    for step in steps.values():
        step()
        step()
    deadline = time.perf_counter() + seconds
    while min(map(len, times.values())) < 7 or time.perf_counter() < deadline:
        for name, step in steps.items():
            time.sleep(0.02)  # lets the last contender's threads stop spinning
            start = time.perf_counter()
            step()
            times[name].append(1e3 * (time.perf_counter() - start))
    return times
