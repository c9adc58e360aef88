"""paddle.Model on two interleaved spirals: it fits, resumes, and exports the averaged weights.

Give it a folder to keep the checkpoints and the exported model.
"""

import sys
import tempfile

import numpy as np
import paddle
from paddle import nn

from paddle_opt_ext import Lamb, OptimizerLogger, WeightAverage, decay_groups

DECAY = 0.9  # for a run of 160 steps; a long one takes 0.999 or more


def spirals(count, seed):
    random = np.random.default_rng(seed)
    labels, turn = random.integers(0, 2, (count, 1)), random.uniform(0.5, 6, (count, 1))
    angle = turn + np.pi * labels
    points = turn * np.hstack([np.cos(angle), np.sin(angle)]) + random.normal(0, 0.1, (count, 2))
    return paddle.io.TensorDataset([paddle.to_tensor(points, "float32"), paddle.to_tensor(labels)])


def build():
    paddle.seed(0)
    layers = nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2)
    network = nn.Sequential(*layers)
    optimizer = Lamb(
        paddle.optimizer.lr.CosineAnnealingDecay(0.05, T_max=160),
        parameters=decay_groups(network),
        grad_clip=nn.ClipGradByGlobalNorm(1.0),
    )
    model = paddle.Model(network)
    model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
    return model


def fit(model, epochs, callbacks, folder=None):
    options = {"batch_size": 64, "shuffle": False, "verbose": 0, "save_freq": epochs}
    model.fit(spirals(1024, 0), epochs=epochs, callbacks=callbacks, save_dir=folder, **options)


def main(folder):
    # Each checkpoint has the training weights, and the averages beside them in a .pdema file.
    fit(build(), 5, [WeightAverage(DECAY), OptimizerLogger(log_freq=40)], folder)

    # As a new process would, it goes on from the weights, the optimizer's state and the averages.
    model, average = build(), WeightAverage(DECAY)
    model.load(f"{folder}/final")
    fit(model, 5, [average, OptimizerLogger(log_freq=40)], folder)
    result = model.evaluate(spirals(512, 1), batch_size=512, verbose=0, callbacks=[average])

    average.ema.copy_to_model()
    points = paddle.static.InputSpec([None, 2], "float32")
    paddle.jit.save(model.network, f"{folder}/averaged", input_spec=[points])
    print(f"held-out accuracy of the averages {result['acc']:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
