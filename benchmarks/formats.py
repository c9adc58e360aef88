"""Times the options and every format on GPT-2's shapes, with AVX2 and with the widest set.

Figures are medians of the ratio to torch's fused AdamW in the same round.
"""

import gc
import statistics

import timing  # isort: skip
import paddle
import torch
from workloads import gpt2

from paddle_opt_ext import AdamWCustom, AdamWMini, Lamb, _kernels

SETS = dict.fromkeys(_kernels.instruction_sets()[1:] or _kernels.instruction_sets())
DATA = timing.random_data(gpt2())
YARDSTICK = torch.optim.AdamW(timing.torch_parameters(DATA), fused=True).step
OPTIONS = {
    "AdamWCustom": (AdamWCustom, {}, {}),
    "L2 regularizer": (AdamWCustom, {}, {"regularizer": paddle.regularizer.L2Decay(0.01)}),
    "amsgrad": (AdamWCustom, {"amsgrad": True}, {}),
    "caution": (AdamWCustom, {"caution": True}, {}),
    "Lamb": (Lamb, {}, {}),
    "Adam-mini": (AdamWMini, {}, {}),
}
# The weights' dtype, the master's format, and the bytes of the two.
WEIGHTS = [
    ("float16", "float32", 6),
    ("bfloat16", "float32", 6),
    ("bfloat16", "split32", 4),
    ("bfloat16", "split24", 3),
    ("bfloat16", "stochastic", 2),
]
MOMENT_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1.0625}


def ratios(*steps):
    """For each instruction set, the ratio of each step."""

    def with_set(name, step):
        return lambda: (_kernels.instruction_set(name), step())

    contenders = {(name, step): with_set(name, step) for name in SETS for step in steps}
    times = timing.take_turns({"torch": YARDSTICK, **contenders}, 4)
    found = {
        key: statistics.median(ms / other for ms, other in zip(each, times["torch"]))
        for key, each in times.items()
    }
    gc.collect()
    return {name: [found[name, step] for step in steps] for name in SETS}


print("| | " + " | ".join(SETS) + " |\n" + "|---" * (len(SETS) + 1) + "|")
for name, (cls, keywords, attributes) in OPTIONS.items():
    found = ratios(cls(parameters=timing.paddle_parameters(DATA, **attributes), **keywords).step)
    print(
        f"| {name} | " + " | ".join(f"{each[0]:.2f}" for each in found.values()) + " |", flush=True
    )

for name, cls in {"AdamWCustom": AdamWCustom, "Adam-mini": AdamWMini}.items():
    for grad in ("bfloat16", "float32"):
        named = timing.paddle_parameters(DATA, "bfloat16", grad)
        found = ratios(cls(parameters=named, moment_format="int8", master_format="split24").step)
        cells = " | ".join(f"{each[0]:.2f}" for each in found.values())
        print(f"| {name}, int8, split24, {grad} gradients | {cells} |", flush=True)

print(
    "\nWith half gradients, with float32 ones, and how much of that their bytes do not explain:\n"
)
print(
    "| Weights | Master | Moments | " + " | ".join(SETS) + " |\n" + "|---" * (len(SETS) + 3) + "|"
)
for dtype, master, weight_bytes in WEIGHTS:
    for moments, moment_bytes in MOMENT_BYTES.items():
        formats = {"master_format": master, "moment_format": moments}
        both = (timing.paddle_parameters(DATA, dtype, grad) for grad in (dtype, "float32"))
        found = ratios(*(AdamWCustom(parameters=named, **formats).step for named in both))
        moved = 2 * (weight_bytes + 2 * moment_bytes)
        explained = (moved + 4) / (moved + 2)
        cells = [f"{a:.2f}, {b:.2f} ({b / a / explained - 1:+.0%})" for a, b in found.values()]
        print(f"| {dtype} | {master} | {moments} | " + " | ".join(cells) + " |", flush=True)
