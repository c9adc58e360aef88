"""What the three studies share: runs side by side, equal tuning, three seeds, tables and plots."""

import argparse
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import paddle

import paddle_opt_ext

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from language_model import LanguageModel, read_text, schedule

SEEDS = (1, 2, 3)
TUNING_SEED = 0  # not among SEEDS, so that a lucky choice is not also the result


def arguments(description, **defaults):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("build/evidence"), help="for the plot")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs side by side")
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parsed = parser.parse_args()
    parsed.out.mkdir(parents=True, exist_ok=True)
    return parsed


def run_all(function, jobs, processes):
    """{job: function(*job)}, with one thread for each run."""
    context = multiprocessing.get_context("spawn")
    with context.Pool(processes, paddle_opt_ext.set_num_threads, (1,)) as pool:
        results = pool.starmap(function, jobs, chunksize=1)
        pool.close()  # terminating them would make Paddle print a crash report
        pool.join()
    return dict(zip(jobs, results))


def best_rate(losses):
    """Of {rate: loss}. A star marks an end of the grid, beyond which a better one may lie."""
    rate = min(losses, key=lambda rate: np.nan_to_num(losses[rate], nan=np.inf))
    return rate, f"{rate:g}{'*' if rate in (min(losses), max(losses)) else ''}"


def mean_and_spread(values, digits=3):
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def train_language_model(build, peak, seed, steps, dtype="float32", micro_batches=1):
    """Returns the held-out loss after each fifth of the steps, and the state's bytes a parameter.

    A tuning run is scored on one half of the held-out text, and the others on the other half.
    Paddle adds up the gradients of the micro-batches in the dtype of the weights.
    """
    text, held_out = read_text()
    held_out = np.array_split(held_out, 2)[seed != TUNING_SEED]
    paddle.seed(seed)
    random, model = np.random.default_rng(seed), LanguageModel(width=64, depth=2, length=32)
    model.to(dtype=dtype)
    rate = schedule(peak, steps)
    optimizer = build(
        model,
        learning_rate=rate,
        parameters=paddle_opt_ext.decay_groups(model),
        weight_decay=0.1,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
    )
    curve = []
    for step in range(1, steps + 1):
        for tokens in model.random_batch(text, 8, random).split(micro_batches):
            (model(tokens) / micro_batches).backward()
        optimizer.step()
        optimizer.clear_grad()
        rate.step()
        if step * 5 // steps > len(curve):
            curve.append(model.loss_on(held_out))
    memory = optimizer.memory_summary()
    count = sum(np.prod(param.shape) for param in model.parameters())
    return curve, (memory["total"] - memory["workspace"]) / count


def plot(lines, path, log_x=False, **labels):
    """`lines` maps a name to (x, one list of y for each seed). The band spans the seeds."""
    import matplotlib.pyplot as plt

    _, axis = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for name, (x, runs) in lines.items():
        axis.plot(x, np.mean(runs, axis=0), marker="o", markersize=3, label=name)
        axis.fill_between(x, np.min(runs, axis=0), np.max(runs, axis=0), alpha=0.15)
    if log_x:
        axis.set_xscale("log")
        axis.set_xticks(x, map(str, x))
        axis.minorticks_off()
    axis.set(ylabel="held-out loss", **labels)
    axis.legend(fontsize=8)
    plt.savefig(path, dpi=100)
