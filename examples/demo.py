"""Trains one small language model with each optimizer, compares them, and draws the runs."""

import argparse
import contextlib
import math
import statistics
import time
from pathlib import Path

import numpy as np
import paddle
from language_model import LanguageModel, read_text, schedule
from matplotlib.figure import Figure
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

TRACK_EVERY = 3  # steps
PANELS = ("training loss", "gradient norm", "update norm / weight norm")


def train(name, text, held_out, steps):
    """Returns the figures of the table, and for each panel its values by step."""
    paddle.seed(0)
    random, model = np.random.default_rng(0), LanguageModel(width=128, depth=2, length=32)
    build, peak = CONTENDERS[name]
    rate = schedule(peak, steps)
    optimizer = build(model, learning_rate=rate, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    times, losses, gradient_norms, ratios = [], {}, {}, {}
    for step in (bar := trange(steps, desc=f"{name:12}", ncols=90)):
        loss = model(model.random_batch(text, 8, random))
        loss.backward()
        # Paddle's own optimizer cannot track norms.
        optimizer.track_norms = build is not stock_adamw and step % TRACK_EVERY == 1
        start = time.perf_counter()
        optimizer.step()
        if optimizer.track_norms:
            norms = optimizer.last_step.norms.values()
            gradient, update, weight = (math.hypot(*of_all) for of_all in zip(*norms))
            gradient_norms[step], ratios[step] = gradient, update / weight
        else:
            times.append(time.perf_counter() - start)
        optimizer.clear_grad()
        rate.step()
        losses[step] = loss.item()
        bar.set_postfix_str(f"loss {losses[step]:.3f}", refresh=False)
    state = [t for t in optimizer.state_dict().values() if isinstance(t, paddle.Tensor)]
    size = sum(math.prod(t.shape) * t.element_size() for t in state)
    count = sum(math.prod(param.shape) for param in model.parameters())
    figures = model.loss_on(held_out), 1e3 * statistics.median(times), size / 1e6, size / count
    return figures, (losses, gradient_norms, ratios)


def draw(curves, path):
    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = figure.subplots(1, len(PANELS))
    for name, own_curves in curves.items():
        for panel, curve in zip(panels, own_curves):
            panel.plot(list(curve), list(curve.values()), label=name, linewidth=1)
    for panel, title, scale in zip(panels, PANELS, ("linear", "log", "log")):
        panel.set(title=title, xlabel="step", yscale=scale)
    panels[0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", metavar="FILE", help="your own text, in any encoding")
    parser.add_argument("--steps", type=int, default=100, help="for each optimizer")
    parser.add_argument("--chart", type=Path, default="build/demo.png", help="the image to write")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")
    try:
        text, held_out = read_text(arguments.text)
    except (OSError, ValueError) as error:
        parser.error(f"--text: {error}")
    results, curves = {}, {}
    for name in CONTENDERS:
        results[name], curves[name] = train(name, text, held_out, arguments.steps)
    print(f"\n{'':12}  held-out loss  optimizer step     state  bytes a parameter")
    for name, (loss, milliseconds, megabytes, each) in results.items():
        print(
            f"{name:12}  {loss:13.3f}  {milliseconds:11.2f} ms  {megabytes:5.2f} MB  {each:17.1f}"
        )
    print("\nSo short a run is noisy: the two AdamWs differ by rounding alone.")
    draw(curves, arguments.chart)
    print(f"The losses and norms are drawn in {arguments.chart}")


if __name__ == "__main__":
    main()
