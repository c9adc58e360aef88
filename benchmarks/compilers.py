"""Times two builds of the kernels in turns, on our rows of step.py, and compares their bits."""

import argparse
import functools
import gc
import hashlib
import importlib.util
import statistics
import sys
from pathlib import Path

from timing import THREADS, random_data, take_turns  # isort: skip
import paddle
import step
from workloads import SWEEP, WORKLOADS

from paddle_opt_ext.backends import native

HEATS = (step.float32_steps, step.half_steps, step.coupled_steps, step.sgd_and_rmsprop_steps)


def load(folder):
    """Returns the extension that `setup.py build_ext --build-lib FOLDER` wrote."""
    path = next(folder.glob("paddle_opt_ext/_kernels*.so"))
    spec = importlib.util.spec_from_file_location(f"{folder.name}._kernels", path)
    kernels = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernels)
    kernels.threads(THREADS)
    return kernels


def our_optimizers(heat, data):
    with paddle.utils.unique_name.guard():  # the same names each time, for the records have them
        optimizers = {row: call.__self__ for row, call in heat(data).items()}
    return {row: each for row, each in optimizers.items() if hasattr(each, "memory_summary")}


def step_on(kernels, optimizer):
    native.kernels = kernels
    optimizer.step()


def bits_after_three_steps(kernels, optimizer):
    for _ in range(3):
        step_on(kernels, optimizer)
    digest = hashlib.sha256()
    for each in [*optimizer._parameter_list, *optimizer.state_dict().values()]:
        if isinstance(each, paddle.Tensor):
            digest.update(each.numpy().tobytes())
    return digest.digest()


def compare(builds, heat, data, seconds):
    """Yields each row, the second build's time over the first's, and whether the bits agree."""
    bits = []
    for kernels in builds:
        optimizers = None
        gc.collect()
        optimizers = our_optimizers(heat, data)
        bits.append({row: bits_after_three_steps(kernels, optimizers[row]) for row in optimizers})
    # Both builds step the same tensors, since where those lie in memory changes the time.
    for row, optimizer in optimizers.items():
        steps = {kernels: functools.partial(step_on, kernels, optimizer) for kernels in builds}
        first, second = map(statistics.median, take_turns(steps, seconds).values())
        yield row, second / first, bits[0][row] == bits[1][row]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", type=Path, nargs=2, help="the --build-lib folder of each")
    parser.add_argument("--seconds", type=float, default=1, help="for each cell, at least")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *SWEEP], help="workloads")
    arguments = parser.parse_args()
    builds = [load(folder) for folder in arguments.builds]
    workloads = {name: {**WORKLOADS, **SWEEP}[name] for name in arguments.only or WORKLOADS}

    cells, differing = {}, []
    for workload, shapes in workloads.items():
        data = random_data(shapes)
        for heat in HEATS:
            for row, ratio, is_same in compare(builds, heat, data, arguments.seconds):
                cells.setdefault(row, []).append(f"{ratio:.2f}")
                if not is_same:
                    differing.append(f"{row} on {workload}")

    first, second = (folder.name for folder in arguments.builds)
    print(f"{THREADS} threads, {builds[0].instruction_set()}. Time with {second} over {first}.\n")
    print("| | " + " | ".join(workloads) + " |\n" + "|---" * (len(workloads) + 1) + "|")
    for row, ratios in cells.items():
        print(f"| {row} | " + " | ".join(ratios) + " |")
    if differing:
        sys.exit(f"\nThe bits differ: {'; '.join(differing)}")
    print("\nAfter three steps, all weights and states have the same bits.")


if __name__ == "__main__":
    main()
