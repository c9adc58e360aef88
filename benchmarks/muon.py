"""Times Muon: its two iterations beside torch's, and on GPT-2's shapes all but its matmuls."""

import statistics
import time
from unittest import mock

import timing  # isort: skip
import numpy as np
import paddle
import torch
from workloads import gpt2

from paddle_opt_ext import AdamWCustom, Muon
from paddle_opt_ext.paddle_api import compat

LONGEST_STEP = 1.5  # seconds, for torch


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


def report(times):
    """Prints each one's median, and the median of the first one's times over the second's."""
    ratio = statistics.median(ours / other for ours, other in zip(*times.values()))
    medians = ", ".join(f"{name} {statistics.median(ms):.0f} ms" for name, ms in times.items())
    print(f"{medians}: {ratio:.2f}", flush=True)


def compare_methods(data):
    steps, updates = {}, {}
    for method in ("gram", "plain"):
        named = timing.paddle_parameters(data)
        steps[method] = Muon(parameters=named, weight_decay=0, ns_method=method).step
        steps[method]()
        updates[method] = np.array([param.numpy() - data[name][0] for name, param in named])
    gap = np.linalg.norm(updates["gram"] - updates["plain"]) / np.linalg.norm(updates["plain"])
    print(f"1024 x 4096 in float32. The two methods' updates differ by {gap:.1e} of their norm.")
    report(in_turns(steps, rounds=5))


def time_torch(data):
    """torch always iterates in bfloat16, for which some CPUs need minutes."""
    half = torch.randn(512, 512).bfloat16()
    flops_a_second = max(2 * 512**3 / seconds_of(lambda: half @ half) for _ in range(2))
    shrink = 1
    while 90 * (1024 // shrink) ** 3 / flops_a_second > LONGEST_STEP:
        shrink *= 2
    rows, columns = 1024 // shrink, 4096 // shrink
    data = {name: [x[:rows, :columns].copy() for x in pair] for name, pair in data.items()}
    print(f"{rows} x {columns}, ours in float32 and torch's in bfloat16.")
    ours = Muon(parameters=timing.paddle_parameters(data), weight_decay=0)
    theirs = torch.optim.Muon(timing.torch_parameters(data), weight_decay=0)
    report(in_turns({"Muon": ours.step, "torch.optim.Muon": theirs.step}, rounds=3))


def in_turns(steps, rounds):
    """Each contender's times in ms. A step takes seconds, so there are few rounds."""
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(1e3 * seconds_of(step))
    return times


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare_passes():
    named = timing.paddle_parameters(timing.random_data(gpt2()))
    passes = without_matmuls(Muon(parameters=named, ns_method="plain").step)
    adamw = AdamWCustom(parameters=named).step
    print("GPT-2.")
    report(timing.take_turns({"Muon without matmuls": passes, "AdamWCustom": adamw}, 3))


if __name__ == "__main__":
    matrix = timing.random_data({"up_proj.weight": [1024, 4096]})
    compare_methods(matrix)
    time_torch(matrix)
    compare_passes()
