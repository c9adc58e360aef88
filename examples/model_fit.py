"""paddle.Model.fit with groups, a scheduler and logging, on two interleaved spirals."""

import numpy as np
import paddle
from paddle import nn

from paddle_opt_ext import Lamb, OptimizerLogger, decay_groups


def spirals(count, seed):
    random = np.random.default_rng(seed)
    labels, turn = random.integers(0, 2, (count, 1)), random.uniform(0.5, 6, (count, 1))
    angle = turn + np.pi * labels
    points = turn * np.hstack([np.cos(angle), np.sin(angle)]) + random.normal(0, 0.1, (count, 2))
    return paddle.io.TensorDataset([paddle.to_tensor(points, "float32"), paddle.to_tensor(labels)])


paddle.seed(0)
network = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))
optimizer = Lamb(
    paddle.optimizer.lr.CosineAnnealingDecay(0.05, T_max=160),
    parameters=decay_groups(network),
    grad_clip=nn.ClipGradByGlobalNorm(1.0),
)
model = paddle.Model(network)
model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
model.fit(spirals(1024, 0), batch_size=64, epochs=10, verbose=0, callbacks=[OptimizerLogger(40)])
print(f"held-out accuracy {model.evaluate(spirals(512, 1), batch_size=512, verbose=0)['acc']:.3f}")
