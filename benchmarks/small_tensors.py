"""Times 1,000 small tensors beside stock AdamW. It needs no torch, and so runs on any Paddle."""

import statistics

import timing  # isort: skip
import paddle
from workloads import WORKLOADS

from paddle_opt_ext import AdamWCustom

data = timing.random_data(WORKLOADS["1,000 small"])
steps = {
    cls: cls(parameters=[param for _, param in timing.paddle_parameters(data)]).step
    for cls in (AdamWCustom, paddle.optimizer.AdamW)
}
ours, stock = map(statistics.median, timing.take_turns(steps, 8).values())
print(f"Paddle {paddle.__version__}: {ours:.1f} ms to stock's {stock:.1f} ({ours / stock:.2f})")
