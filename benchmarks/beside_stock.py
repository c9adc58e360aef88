"""Times AdamWCustom and Lamb on GPT-2 124M in direct turns with their stock counterparts."""

import statistics

import step  # first, since it sets the number of threads for Paddle
from workloads import gpt2

data = step.random_data(gpt2())
ours, stock = step.float32_steps(data), step.stock_steps(data)
pairs = {"AdamWCustom": "stock AdamW", "Lamb": "stock Lamb"}
steps = {name: {**ours, **stock}[name] for pair in pairs.items() for name in pair}
ms = {name: statistics.median(times) for name, times in step.take_turns(steps, 0).items()}
for name, other in pairs.items():
    print(f"{name} {ms[name]:.0f} ms, {other} {ms[other]:.0f} ms: {ms[other] / ms[name]:.1f} times")
