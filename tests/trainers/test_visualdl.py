"""The logger with the real VisualDL, which comes with PaddleFormers."""

import numpy as np
import paddle
import pytest
import visualdl
from helpers import Net, values

from paddle_opt_ext import SGD, OptimizerLogger

pytestmark = pytest.mark.paddleformers


def test_the_log_has_the_gradient_norm_and_every_layers_ratio(tmp_path):
    network, start = Net(), Net()
    model = paddle.Model(network)
    model.prepare(SGD(0.5, parameters=network.named_parameters()), paddle.nn.MSELoss())
    data = paddle.io.TensorDataset([paddle.ones([8, 6]), paddle.ones([8, 40])])
    with visualdl.LogWriter(str(tmp_path)) as writer:
        model.fit(data, batch_size=8, verbose=0, callbacks=[OptimizerLogger(1, visualdl=writer)])

    (file,) = tmp_path.iterdir()
    reader = visualdl.LogReader(file_path=str(file))

    def logged(tag):
        return [(entry.id, entry.value) for entry in reader.get_data("scalar", tag)]

    changes = []
    for (name, new), old in zip(network.named_parameters(), start.parameters()):
        changes.append(np.linalg.norm(values(new) - values(old)))
        ratio = changes[-1] / np.linalg.norm(values(old))
        assert logged(f"update_ratio/{name}") == [(1, pytest.approx(ratio, rel=1e-5))]
    grad_norm = np.linalg.norm(changes) / 0.5
    assert logged("optimizer/grad_norm") == [(1, pytest.approx(grad_norm, rel=1e-4))]
