"""Times whole optimizer steps, Python included, for all contenders in one run."""

import argparse
import ctypes
import gc
import importlib.util
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from timing import THREADS, paddle_parameters, random_data, take_turns, torch_parameters  # isort: skip
import numpy as np
import paddle
import torch
from workloads import SWEEP, WORKLOADS

import paddle_opt_ext
from paddle_opt_ext import SGD, Adam, AdamWCustom, AdamWMini, Momentum, RMSProp
from paddle_opt_ext.commands.equations import RULES

TORCH_ADAM, TORCH_SGD = "torch fused Adam", "torch fused SGD"
TORCH, TORCH_CLIP, FLOOR = "torch fused AdamW", "torch fused AdamW, clip", "floor"
TORCH_PLAIN_SGD, TORCH_RMSPROP = "torch fused SGD, no momentum", "torch RMSprop"
TORCH_RMSPROP_FOREACH = "torch RMSprop, foreach"


def clip():
    return paddle.nn.ClipGradByGlobalNorm(1.0)


def floor(data):
    source = Path(__file__).with_name("floor.cc")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", f"{folder}/floor.so"], check=True)
        move_bytes = ctypes.CDLL(f"{folder}/floor.so").move_bytes
    flat = np.concatenate([grad.reshape(-1) for _, grad in data.values()])
    buffers = [paddle.to_tensor(flat) for _ in range(4)]  # Paddle's allocator, like ours
    size = ctypes.c_int64(flat.size)
    return lambda: move_bytes(*(ctypes.c_void_p(b.data_ptr()) for b in buffers), size, THREADS)


def torch_steps(data):
    params = torch_parameters(data)
    optimizer = torch.optim.AdamW(params, fused=True)

    def clipped_step():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return {TORCH: optimizer.step, TORCH_CLIP: clipped_step}


def float32_steps(data):
    """Every rule with decoupled decay, but for Muon, which has a benchmark of its own."""
    named = paddle_parameters(data)
    tracked = AdamWCustom(parameters=named)
    tracked.track_norms = True
    steps = {
        "AdamWCustom": AdamWCustom(parameters=named).step,
        "AdamWCustom, tracked and read": lambda: (tracked.step(), tracked.last_step),
        "AdamWCustom, clip": AdamWCustom(parameters=named, grad_clip=clip()).step,
        "AdamWMini": AdamWMini(parameters=named, n_heads=4).step,
    }
    for rule in RULES.values():
        if not (rule.title in steps or rule.decay_is_coupled or rule.class_name == "Muon"):
            cls = getattr(paddle_opt_ext, rule.class_name)
            steps[rule.title] = cls(parameters=named, **rule.chosen_by).step
    return steps


def stock_steps(data):
    params = [param for _, param in paddle_parameters(data)]
    stock = paddle.optimizer
    return {
        "stock AdamW": stock.AdamW(parameters=params).step,
        "stock AdamW, clip": stock.AdamW(parameters=params, grad_clip=clip()).step,
        "stock Lamb": stock.Lamb(parameters=params).step,
    }


def coupled_steps(data):
    """With an L2 term, as the suites use them."""
    named, params, decay = paddle_parameters(data), torch_parameters(data), {"weight_decay": 1e-4}
    multi = {"parameters": [param for _, param in named], "use_multi_tensor": True, **decay}
    return {
        TORCH_ADAM: torch.optim.Adam(params, fused=True, **decay).step,
        "Adam": Adam(parameters=named, **decay).step,
        "stock Adam, multi-tensor": paddle.optimizer.Adam(**multi).step,
        TORCH_SGD: torch.optim.SGD(params, momentum=0.9, fused=True, **decay).step,
        "Momentum": Momentum(parameters=named, **decay).step,
        "stock Momentum, multi-tensor": paddle.optimizer.Momentum(**multi).step,
    }


def sgd_and_rmsprop_steps(data):
    """torch has no fused RMSprop, so both of its other forms run."""
    named, params = paddle_parameters(data), torch_parameters(data)
    return {
        TORCH_PLAIN_SGD: torch.optim.SGD(params, fused=True).step,
        "SGD": SGD(parameters=named).step,
        TORCH_RMSPROP: torch.optim.RMSprop(params, foreach=False).step,
        TORCH_RMSPROP_FOREACH: torch.optim.RMSprop(params, foreach=True).step,
        "RMSProp": RMSProp(parameters=named).step,
    }


def deepspeed_steps(data):
    """DeepSpeed compiles its kernel for this CPU on first use, with ninja."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    optimizer = DeepSpeedCPUAdam(torch_parameters(data), weight_decay=0.01)
    return {"DeepSpeed CPUAdam": optimizer.step}


def yardstick_of(name):
    if name in (TORCH_ADAM, "Adam", "stock Adam, multi-tensor"):
        return TORCH_ADAM
    if name == TORCH_SGD or "Momentum" in name:
        return TORCH_SGD
    if name in (TORCH_PLAIN_SGD, "SGD"):
        return TORCH_PLAIN_SGD
    if name in (TORCH_RMSPROP, TORCH_RMSPROP_FOREACH, "RMSProp"):
        return TORCH_RMSPROP
    return TORCH_CLIP if "clip" in name else TORCH


def half_steps(data):
    def step(dtype, grad_dtype, **formats):
        return AdamWCustom(parameters=paddle_parameters(data, dtype, grad_dtype), **formats).step

    return {
        "float16, float32 gradients": step("float16", "float32"),
        "bfloat16, float32 gradients": step("bfloat16", "float32"),
        "bfloat16 moments, split32": step(
            "bfloat16", "bfloat16", moment_format="bfloat16", master_format="split32"
        ),
        "int8 moments, split24": step(
            "bfloat16", "bfloat16", moment_format="int8", master_format="split24"
        ),
    }


def measure(shapes, heats, seconds):
    """A heat is what fits in memory together. torch runs in each, and ratios are within a heat."""
    data = random_data(shapes)
    yardsticks, rows = torch_steps(data), {}
    for heat in heats:
        gc.collect()  # stock's optimizers refer to themselves
        times = take_turns({**yardsticks, **heat(data)}, seconds)
        for name, each in times.items():
            low, median, high = statistics.quantiles(each, n=4)
            yardstick = statistics.median(times[yardstick_of(name)])
            rows.setdefault(
                name, {"ms": median, "spread": (high - low) / 2, "ratio": median / yardstick}
            )
    return rows


def table(results):
    lines = ["| | " + " | ".join(results) + " |", "|---" * (len(results) + 1) + "|"]
    for name in next(iter(results.values())):
        cells = [rows[name] for rows in results.values()]
        texts = [f"{c['ms']:.1f} ± {c['spread']:.1f} ({c['ratio']:.2f})" for c in cells]
        lines.append(f"| {name} | " + " | ".join(texts) + " |")
    return "\n".join(lines)


def chart(results, path):
    import matplotlib.pyplot as plt

    _, axes = plt.subplots(1, 2, figsize=(10, 6), sharey=True, layout="constrained")
    for axis, (workload, rows) in zip(axes, results.items()):
        others = ("torch", "stock", "DeepSpeed", FLOOR)
        colors = ["#aaaaaa" if name.startswith(others) else "#2166ac" for name in rows]
        bars = axis.barh(list(rows), [row["ratio"] for row in rows.values()], color=colors)
        axis.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axis.set(title=workload, xlabel="A step's time over that of torch's counterpart")
        axis.margins(x=0.15)
    axes[0].invert_yaxis()
    plt.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two workloads, no stock AdamW")
    parser.add_argument("--seconds", type=float, default=6, help="for each heat, at least")
    parser.add_argument("--chart", type=Path, help="a PNG to write")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    arguments = parser.parse_args()

    def ours(data):
        return {FLOOR: floor(data), **float32_steps(data)}

    heats = [ours, half_steps, coupled_steps, sgd_and_rmsprop_steps]
    if importlib.util.find_spec("deepspeed"):
        heats.append(deepspeed_steps)
    else:
        print("DeepSpeed is not installed, so its row is left out.")
    if not arguments.quick:
        heats.append(stock_steps)
    workloads = list(WORKLOADS.items())[: 2 if arguments.quick else None]
    print(f"{THREADS} threads. Median ms ± half the interquartile range (ratio to torch).\n")
    results = {name: measure(shapes, heats, arguments.seconds) for name, shapes in workloads}
    print(table(results), flush=True)
    if not arguments.quick:
        heats, seconds = [ours, half_steps], arguments.seconds / 2
        sweep = {name: measure(shapes, heats, seconds) for name, shapes in SWEEP.items()}
        print("\n" + table(sweep))
        results |= sweep
    if arguments.chart:
        chart(results, arguments.chart)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
