"""Solves Laplace's equation with PaddleScience's Solver, and writes the losses to losses.json."""

import argparse
import json
import sys
from pathlib import Path

# It lies apart, since its package `deploy` would hide PaddleClas's.
sys.path.insert(0, str(Path(sys.prefix, "paddlesci")))

import paddle
import ppsci
import yaml

STEPS_PER_EPOCH, EPOCHS, POINTS = 4, 2, 16


class RecordedSum(ppsci.loss.mtl.Sum):
    """The Solver's default way to add up the constraints' losses, which notes each total."""

    def __init__(self):
        super().__init__()
        self.values = []

    def __call__(self, losses, step=0):
        total = super().__call__(losses, step)
        self.values.append(total.item())
        return total


def constraints():
    square = ppsci.geometry.Rectangle((0, 0), (1, 1))
    loader = {
        "dataset": "IterableNamedArrayDataset",
        "iters_per_epoch": STEPS_PER_EPOCH,
        "batch_size": POINTS,
    }
    shared = (square, loader, ppsci.loss.MSELoss())
    equations = ppsci.equation.Laplace(dim=2).equations
    inside = ppsci.constraint.InteriorConstraint(equations, {"laplace": 0}, *shared, name="inside")
    edge = ppsci.constraint.BoundaryConstraint(
        {"u": lambda out: out["u"]}, {"u": lambda at: 1 + at["x"] * at["y"]}, *shared, name="edge"
    )
    return {"inside": inside, "edge": edge}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-c", "--config", type=Path)
    parser.add_argument("-r", "--resume")
    arguments = parser.parse_args()
    config = yaml.safe_load(arguments.config.read_text())
    paddle.set_device("cpu")
    ppsci.utils.misc.set_random_seed(0)
    ppsci.utils.logger.init_logger()

    model = ppsci.arch.MLP(("x", "y"), ("u",), num_layers=2, hidden_size=16)
    schedule = ppsci.optimizer.lr_scheduler.Cosine(EPOCHS, STEPS_PER_EPOCH, config["learning_rate"])
    builder = getattr(ppsci.optimizer, config["optimizer"])(schedule(), **config["options"])
    recorder = RecordedSum()
    solver = ppsci.solver.Solver(
        model,
        constraints(),
        "output",
        builder(model),
        epochs=EPOCHS,
        iters_per_epoch=STEPS_PER_EPOCH,
        save_freq=1,
        device="cpu",
        checkpoint_path=arguments.resume,
        loss_aggregator=recorder,
    )
    solver.train()
    Path("losses.json").write_text(json.dumps(recorder.values))


if __name__ == "__main__":
    main()
