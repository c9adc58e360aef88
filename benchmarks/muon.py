"""Times Muon on GPT-2's shapes: all but its matmuls, and the whole step beside a plain loop."""

import statistics
from unittest import mock

import timing  # isort: skip
import paddle
from workloads import gpt2

from paddle_opt_ext import AdamWCustom, Muon
from paddle_opt_ext.paddle_api import compat


def without_matmuls(step):
    """Each product is answered by a tensor of its shape that exists already."""
    made = {}

    def matmul(x, y, transpose_x=False, transpose_y=False):
        shape = x.shape[0], x.shape[2 if transpose_x else 1], y.shape[1 if transpose_y else 2]
        if shape not in made:
            made[shape] = paddle.full(shape, 1e-3)
        return made[shape]

    def run():
        with (
            mock.patch.object(paddle, "matmul", matmul),
            mock.patch.object(compat, "add_product", lambda c, *_: c),
        ):
            step()

    return run


def plain_loop(named):
    """The same maths, a matrix at a time, with stock AdamW for the rest."""
    matrices = [param for name, param in named if name.startswith("h.") and param.ndim == 2]
    momenta = list(map(paddle.zeros_like, matrices))
    rest = [param for _, param in named if not any(param is each for each in matrices)]
    adamw = paddle.optimizer.AdamW(0.02, beta2=0.95, epsilon=1e-9, parameters=rest)

    @paddle.no_grad()
    def step():
        adamw.step()
        for param, momentum in zip(matrices, momenta):
            momentum.lerp_(param.grad, 0.05)
            x, is_tall = param.grad.lerp(momentum, 0.95), param.shape[0] > param.shape[1]
            x = (x.T if is_tall else x) / x.norm().clip(min=1e-9)
            for _ in range(5):
                gram = paddle.matmul(x, x, transpose_y=True)
                x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
            scale = 0.02 * 0.2 * max(1, param.shape[1] / param.shape[0]) ** 0.5
            param.scale_(1 - 0.02 * 0.01).subtract_(scale * (x.T if is_tall else x))

    return step


def compare(steps, seconds):
    times = timing.take_turns(steps, seconds)
    ratio = statistics.median(ours / other for ours, other in zip(*times.values()))
    print(
        ", ".join(f"{name} {statistics.median(ms):.0f} ms" for name, ms in times.items())
        + f": {ratio:.2f}",
        flush=True,
    )


named = timing.paddle_parameters(timing.random_data(gpt2()))
passes = without_matmuls(Muon(parameters=named).step)
compare({"Muon without matmuls": passes, "AdamWCustom": AdamWCustom(parameters=named).step}, 6)
two_layers = [pair for pair in named if pair[0].startswith(("h.0.", "h.1."))]
compare(
    {"Muon on two layers": Muon(parameters=two_layers).step, "plain loop": plain_loop(two_layers)},
    0,
)
