"""Times the CUDA kernels beside a copy and the peers that are installed. It needs no Paddle.

Ours are calls of the extension on torch buffers; the peers' times include their Python. A row's
floor is its bytes at the copy's rate. With --device cpu the same code runs on CPU buffers, which
tests this script.
"""

import functools
import importlib
import math
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests/support"), str(ROOT / "tests/kernels")]

import averaging  # noqa: E402
import cases  # noqa: E402
import driver  # noqa: E402
import gpu_check  # noqa: E402
import gpu_muon  # noqa: E402
import reference  # noqa: E402
import torch  # noqa: E402
from workloads import WORKLOADS, llama_1b  # noqa: E402

MODELS = {**WORKLOADS, "Llama 1B": llama_1b()}


class Row(NamedTuple):
    bytes: float  # moved for each element, over all passes
    rule: str = "adamw"
    dtypes: str = "float32 float32"  # of the weights and the gradients
    options: dict = {}  # noqa: RUF012
    peers: tuple = ()  # (module, class, keywords)
    offloaded: bool = False
    tracked: bool = False


BF16 = "bfloat16 bfloat16"
SPLIT32 = {"moment_format": "bfloat16", "master_format": "split32"}
SPLIT24 = {"moment_format": "int8", "master_format": "split24"}
FUSED = ("torch.optim", "AdamW", {"fused": True})
EIGHT_BITS = (("flashoptim", "FlashAdamW", {}), ("bitsandbytes.optim", "AdamW8bit", {}))
ROWS = {
    "AdamW": Row(28, peers=(FUSED,)),
    "with a global clip": Row(32, options={"clip": ("global", 1.0)}, peers=(FUSED,)),
    "with track_norms": Row(32, tracked=True),
    "with an L2 term": Row(28, options={"l2": 0.01}),
    "float16 weights, float32 gradients": Row(32, dtypes="float16 float32"),
    "caution": Row(
        36, options={"caution": True}, peers=(("timm.optim", "AdamWLegacy", {"caution": True}),)
    ),
    "Adam-mini": Row(24, "mini"),
    "Adam-mini, factored": Row(24, "factored"),
    "Lamb": Row(40, "lamb", peers=(("timm.optim", "Lamb", {}),)),
    "Momentum": Row(
        20, "momentum", peers=(("torch.optim", "SGD", {"momentum": 0.9, "fused": True}),)
    ),
    "SGD": Row(12, "sgd", peers=(("torch.optim", "SGD", {"fused": True}),)),
    "RMSProp": Row(28, "rmsprop", peers=(("torch.optim", "RMSprop", {"momentum": 0.9}),)),
    "bfloat16 weights and gradients": Row(30, "adamw", BF16),
    "bfloat16 moments, split32": Row(18, "adamw", BF16, SPLIT32),
    "int8, split24": Row(12.25, "adamw", BF16, SPLIT24, EIGHT_BITS),
    "the same, float32 gradients": Row(14.25, "adamw", "bfloat16 float32", SPLIT24),
    "Adam-mini, int8, stochastic": Row(
        10.125, "mini", BF16, SPLIT24 | {"master_format": "stochastic"}
    ),
    "factored, int8, stochastic": Row(
        10.125, "factored", BF16, SPLIT24 | {"master_format": "stochastic"}
    ),
    "offloaded, float32 state": Row(30, "adamw", BF16, offloaded=True),
    "offloaded, bfloat16 moments, split32": Row(18, "adamw", BF16, SPLIT32, offloaded=True),
    "offloaded, int8, split24": Row(12.25, "adamw", BF16, SPLIT24, offloaded=True),
}
# Any other rule reads the gradient, and reads and writes the weight and each buffer.
WITH_ROWS = {row.rule for row in ROWS.values()} | {"adam", "muon"}
ROWS |= {
    rule.title: Row(12 + 8 * len(reference.buffers_of(name)), name)
    for name, rule in reference.RULES.items()
    if name not in WITH_ROWS
}


class Step(driver.Runner):
    """With buffers that are made on the device, since NumPy would take minutes."""

    def __init__(self, row, shapes, device):
        def partition(shape):
            return (
                "element"
                if len(shape) == 1
                else "row"
                if shape[0] > 50000 or shape[2:]
                else "column"
            )

        self.pins = row.offloaded and device.on_gpu
        tensors = [cases.Tensor(tuple(s), partition(s), *row.dtypes.split()) for s in shapes]
        super().__init__(cases.Case("", tensors, cases.Options(**row.options)), row.rule, device)
        self.batch.tracks = row.tracked

    def make_buffers(self, case, specs):
        def make(role, dtype, shape):
            dtype, place = getattr(torch, dtype), self.device.device
            if role in ("param", "grad"):
                return torch.randn(shape, dtype=dtype, device=place)
            if self.pins and role != "step":
                return torch.zeros(shape, dtype=dtype, pin_memory=True)
            return torch.zeros(shape, dtype=dtype, device=place)

        return [{role: make(role, *spec) for role, spec in each.items()} for each in specs]


def milliseconds(work, on_gpu):
    """The median over several runs of back-to-back calls."""
    repeats, times = 10 if on_gpu else 1, []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start) / repeats)
    return statistics.median(times[1:])


def peer_step(row, shapes, device, module, name, keywords):
    dtype = getattr(torch, row.dtypes.split()[0])
    params = [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = getattr(importlib.import_module(module), name)(params, **keywords)

    def step():
        if "clip" in row.options:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def time_model(model, device):
    shapes, timed = (
        list(MODELS[model].values()),
        functools.partial(milliseconds, on_gpu=device.on_gpu),
    )
    size = sum(map(math.prod, shapes))
    source = torch.ones(size, device=device.device)
    ms_a_byte = timed(functools.partial(torch.empty_like(source).copy_, source)) / (8 * size)
    print(f"\n{model}. A copy moves {1e-6 / ms_a_byte:,.0f} GB/s.\n")
    print("| | ms | Floor | Over the floor | Peers |\n" + "|---" * 5 + "|")
    for name, row in ROWS.items():
        if row.offloaded and size > 2e8:  # it would pin 15 GB
            continue
        ms, floor = timed(Step(row, shapes, device).launch), row.bytes * size * ms_a_byte
        peers = [
            f"{peer[0].partition('.')[0]} {timed(peer_step(row, shapes, device.device, *peer)):.2f}"
            for peer in row.peers
            if importlib.util.find_spec(peer[0].partition(".")[0])
        ]
        against = " | " if row.offloaded else f"{floor:.2f} | {ms / floor:.2f}"
        print(f"| {name} | {ms:.2f} | {against} | {'; '.join(peers)} |", flush=True)
    time_average(shapes, device, floor=12 * size * ms_a_byte)


def time_average(shapes, device, floor):
    averages, weights = ([torch.randn(s, device=device.device) for s in shapes] for _ in range(2))
    masters = [None] * len(shapes)
    ms = milliseconds(lambda: averaging.run(device, averages, weights, masters), device.on_gpu)
    peer = milliseconds(lambda: torch._foreach_lerp_(averages, weights, 0.1), device.on_gpu)
    print(f"| EMA update | {ms:.2f} | {floor:.2f} | {ms / floor:.2f} | torch {peer:.2f} |")


def main():
    parser = gpu_check.parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["GPT-2 124M", "Llama 1B"])
    arguments = parser.parse_args()
    device = gpu_check.open_device(arguments)
    for model in arguments.models:
        time_model(model, device)
        timed = functools.partial(milliseconds, on_gpu=device.on_gpu)
        gpu_muon.time_methods(MODELS[model], device.device, timed)


if __name__ == "__main__":
    main()
