"""Times saves and loads in memory, without the file, and how they grow with the model."""

import gc
import statistics

import timing  # isort: skip
import paddle
from workloads import uniform

from paddle_opt_ext import AdamWCustom

COMPACT = {"moment_format": "int8", "master_format": "split24"}


def jobs(cls, shapes, dtype="float32", **options):
    """Returns a step, a save, and a load with the step after it."""
    named = timing.paddle_parameters(timing.random_data(shapes), dtype, dtype)
    optimizer = cls(parameters=[param for _, param in named], **options)
    optimizer.step()
    saved = {key: tensor.clone() for key, tensor in optimizer.state_dict().items()}

    def load_and_step():
        optimizer.set_state_dict(saved)
        optimizer.step()

    return {"step": optimizer.step, "save": optimizer.state_dict, "load and step": load_and_step}


def medians(**contenders):
    """Returns the ms of each contender's jobs, which all take turns."""
    gc.collect()
    flat = {(name, job): run for name, own in contenders.items() for job, run in own.items()}
    return {key: statistics.median(ms) for key, ms in timing.take_turns(flat, 1).items()}


def show(what, ms, yardstick, yardstick_ms):
    print(f"| {what} | {ms:.1f} | {yardstick} | {yardstick_ms:.1f} | {ms / yardstick_ms:.1f} |")


def beside_stock():
    shapes = uniform(1000, [32, 32])
    ms = medians(ours=jobs(AdamWCustom, shapes), stock=jobs(paddle.optimizer.AdamW, shapes))
    for job in ("save", "load and step"):
        show(f"{job}, 1,000 small tensors", ms["ours", job], "stock AdamW's", ms["stock", job])


def int8_state():
    ms = medians(ours=jobs(AdamWCustom, uniform(100, [640, 1024]), "bfloat16", **COMPACT))
    what = "load and step, int8 and split24, 66M elements"
    show(what, ms["ours", "load and step"], "a step", ms["ours", "step"])


def growth(what, small, large):
    ms = medians(small=jobs(AdamWCustom, small), large=jobs(AdamWCustom, large))
    for job in ("step", "save", "load and step"):
        show(f"{job}, {what}", ms["large", job], "a tenth of that", ms["small", job])


def main():
    print("| | ms | Against | ms | Ratio |\n|---|---|---|---|---|")
    # Touching new pages is half of a large load, and a real load always gets new ones. A repeated
    # one does only for a tensor above 32 MB, and only while the heap has no holes. So it is first.
    growth("100M elements", uniform(1, [10_000, 1000]), uniform(1, [100_000, 1000]))
    growth("10,000 tensors", uniform(1000, [32, 32]), uniform(10_000, [32, 32]))
    beside_stock()
    int8_state()


if __name__ == "__main__":
    main()
