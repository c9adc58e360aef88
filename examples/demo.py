"""Trains one small language model with each optimizer, and compares them."""

import argparse
import contextlib
import math
import statistics
import time

import numpy as np
import paddle
from language_model import LanguageModel, read_text, schedule
from tqdm import trange

from paddle_opt_ext import AdamWCustom, AdamWMini, Lamb, Muon


def stock_adamw(model, **options):
    return paddle.optimizer.AdamW(parameters=model.parameters(), **options)


def adamw(model, **options):
    return AdamWCustom(parameters=model.named_parameters(), **options)


def adamw_int8(model, **options):
    return adamw(model, moment_format="int8", **options)


def muon(model, **options):
    with contextlib.redirect_stdout(None):  # it prints which rule each parameter gets
        return Muon.from_model(model, **options)


def lamb(model, **options):
    return Lamb(parameters=model.named_parameters(), **options)


# Lamb's rate is relative to each layer's norm, so it wants a larger one.
CONTENDERS = {
    "stock AdamW": (stock_adamw, 0.004),
    "AdamWCustom": (adamw, 0.004),
    "AdamW, int8": (adamw_int8, 0.004),
    "AdamWMini": (AdamWMini.from_model, 0.004),
    "Lamb": (lamb, 0.03),
    "Muon": (muon, 0.008),
}


def train(name, text, held_out, steps):
    paddle.seed(0)
    random, model = np.random.default_rng(0), LanguageModel(width=128, depth=2, length=32)
    build, peak = CONTENDERS[name]
    rate = schedule(peak, steps)
    optimizer = build(model, learning_rate=rate, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    times = []
    for _ in (bar := trange(steps, desc=f"{name:12}", ncols=90)):
        loss = model(model.random_batch(text, 8, random))
        loss.backward()
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
        optimizer.clear_grad()
        rate.step()
        bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
    state = [t for t in optimizer.state_dict().values() if isinstance(t, paddle.Tensor)]
    size = sum(math.prod(t.shape) * t.element_size() for t in state)
    count = sum(math.prod(param.shape) for param in model.parameters())
    return model.loss_on(held_out), 1e3 * statistics.median(times), size / 1e6, size / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", metavar="FILE", help="your own text, in any encoding")
    parser.add_argument("--steps", type=int, default=100, help="for each optimizer")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text, held_out = read_text(arguments.text)
    except (OSError, ValueError) as error:
        parser.error(f"--text: {error}")
    results = {name: train(name, text, held_out, arguments.steps) for name in CONTENDERS}
    print(f"\n{'':12}  held-out loss  optimizer step     state  bytes a parameter")
    for name, (loss, milliseconds, megabytes, each) in results.items():
        print(
            f"{name:12}  {loss:13.3f}  {milliseconds:11.2f} ms  {megabytes:5.2f} MB  {each:17.1f}"
        )
    print("\nSo short a run is noisy: the two AdamWs differ by rounding alone.")


if __name__ == "__main__":
    main()
