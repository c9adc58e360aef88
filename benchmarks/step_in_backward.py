"""Times a whole iteration with step_in_backward, against one with step() and clear_grad()."""

import argparse
import sys
from pathlib import Path

import timing  # isort: skip

import numpy as np
import paddle

from paddle_opt_ext import AdamWCustom, AdamWMini, step_in_backward

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from language_model import LanguageModel, read_text

COMPACT = {"moment_format": "int8", "master_format": "stochastic"}
CASES = {
    "AdamW, float32": (AdamWCustom, "float32", {}),
    "AdamW, bfloat16, int8, stochastic": (AdamWCustom, "bfloat16", COMPACT),
    "Adam-mini, bfloat16, int8, stochastic": (AdamWMini, "bfloat16", COMPACT),
}


def iterations(cls, dtype, formats, batch):
    """Returns the two ways to take an iteration, on one model and one optimizer."""
    model = LanguageModel(width=512, depth=4, length=32)
    model.to(dtype=dtype)
    optimizer = cls(1e-4, parameters=model.named_parameters(), **formats)
    tokens = model.random_batch(read_text()[0], batch, np.random.default_rng(0))

    def ordinary():
        model(tokens).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)  # which is quicker than writing zeros

    def in_backward():
        loss = model(tokens)
        with step_in_backward(optimizer):
            loss.backward()

    return {"ordinary": ordinary, "in backward": in_backward}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=2, help="sequences of 32 tokens")
    parser.add_argument("--seconds", type=float, default=12, help="for each row")
    arguments = parser.parse_args()
    paddle.seed(0)
    print("| | Ordinary, ms | step_in_backward, ms | Ratio |\n" + "|---" * 4 + "|")
    for name, case in CASES.items():
        times = timing.take_turns(iterations(*case, arguments.batch), arguments.seconds)
        ordinary, early = (np.array(each) for each in times.values())
        cells = f"{np.median(ordinary):.1f} | {np.median(early):.1f}"
        print(f"| {name} | {cells} | {np.median(early / ordinary):.3f} |", flush=True)


if __name__ == "__main__":
    main()
