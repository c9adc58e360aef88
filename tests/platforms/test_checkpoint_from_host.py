"""Checkpoints that x86-64 Linux wrote resume here. Run as a script, this writes them."""

import itertools
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import ALL_CLASSES

FOLDER = Path(__file__).parents[2] / "build/host-checkpoints"
FORMATS = {
    "plain": ("float32", {}),
    "compact": ("bfloat16", {"moment_format": "int8", "master_format": "split32"}),
}
RUNS = list(itertools.product(ALL_CLASSES, FORMATS))


def build(name, formats):
    dtype, options = FORMATS[formats]
    if name == "sgd":  # which has no moments
        options = {key: value for key, value in options.items() if key != "moment_format"}
    model = paddle.nn.Sequential(*(paddle.nn.Linear(48, 48) for _ in range(3)))
    model.to(dtype=dtype)
    return model, ALL_CLASSES[name](0.01, parameters=model.named_parameters(), **options)


def train(model, optimizer, steps):
    """Returns the weights afterwards, in float32."""
    for step in steps:
        random = np.random.default_rng(step)
        for param in model.parameters():
            gradient = random.standard_normal(param.shape, "float32")
            param.grad = paddle.to_tensor(gradient).astype(param.dtype)
        optimizer.step()
    return np.concatenate([param.astype("float32").numpy().ravel() for param in model.parameters()])


@pytest.mark.parametrize(("name", "formats"), RUNS)
def test_it_goes_on_as_on_the_host(name, formats):
    saved = paddle.load(str(FOLDER / f"{name}-{formats}.pdopt"), return_numpy=True)
    model, optimizer = build(name, formats)
    model.set_state_dict(saved["model"])
    optimizer.set_state_dict(saved["optimizer"])
    found = train(model, optimizer, range(3, 6))
    # Sums and matrix products may differ in the last bit, which can tip a weight's rounding over.
    differs = np.abs(found - saved["later"]) > 1e-6
    assert differs.mean() <= (0 if formats == "plain" else 0.01)


if __name__ == "__main__":
    for name, formats in RUNS:
        model, optimizer = build(name, formats)
        train(model, optimizer, range(3))
        path = str(FOLDER / f"{name}-{formats}.pdopt")
        paddle.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        saved = paddle.load(path)
        paddle.save({**saved, "later": train(model, optimizer, range(3, 6))}, path)
