"""Small tools for tests that use Paddle."""

import dataclasses
import inspect
import json
import os
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import cases
import numpy as np
import paddle
import pytest
import reference
import second_device

import paddle_opt_ext

RULES = reference.RULES  # the one table, which drives every shared test
# Each class under the name of its default rule.
ALL_CLASSES = {
    name: getattr(paddle_opt_ext, rule.class_name)
    for name, rule in RULES.items()
    if not rule.chosen_by
}
CLASSES = {name: ALL_CLASSES[name] for name in ("adamw", "mini", "lamb")}  # for the slowest tests
PADDLE_VERSION = tuple(int(part) for part in paddle.__version__.split(".")[:2])
BACKENDS = ["native", "composite"]

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def takes(cls, *arguments):
    return set(arguments) <= inspect.signature(cls).parameters.keys()


def accepted(cls, **options):
    """Returns those of the options that the class has."""
    return {name: value for name, value in options.items() if takes(cls, name)}


def every_optimizer_with(*arguments):
    """Runs a test for each optimizer whose constructor takes those arguments."""
    classes = {name: cls for name, cls in ALL_CLASSES.items() if takes(cls, *arguments)}
    return pytest.mark.parametrize("cls", classes.values(), ids=classes)


every_optimizer = every_optimizer_with()
every_optimizer_with_buffers = every_optimizer_with("moment_format")


def class_of(rule):
    return getattr(paddle_opt_ext, RULES[rule].class_name)


def rule_of(cls):
    return next(name for name, each in ALL_CLASSES.items() if each is cls)


def first_buffer(cls):
    """Returns the name of a buffer that every parameter has."""
    return next(iter(reference.buffers_of(rule_of(cls))))


def needs_paddle(*version):
    reason = f"this part of Paddle came with version {version}"
    return pytest.mark.skipif(version > PADDLE_VERSION, reason=reason)


def tensor(stored, offset=0):
    """A tensor with these very bits, `offset` elements into its buffer."""
    stored = np.asarray(stored)
    if not offset:
        return paddle.to_tensor(stored)
    buffer = paddle.to_tensor(np.concatenate([np.zeros(offset, stored.dtype), stored.reshape(-1)]))
    view = paddle.Tensor(
        buffer.get_tensor()._slice(offset, offset + stored.size), place=buffer.place
    )
    view.get_tensor()._set_dims(list(stored.shape))
    return view


def parameter(values, dtype="float32", **attributes):
    return wrap(tensor(reference.to_stored(np.asarray(values, "float64"), dtype)), **attributes)


def wrap(data, **attributes):
    param = paddle.base.framework.EagerParamBase(data.shape, data.dtype, **attributes)
    param.get_tensor()._share_data_with(data.get_tensor())
    return param


def to_default_place(params):
    """Moves parameters as `Layer.to` does. A pickle brings them back on the host."""
    for param in params:
        moved = paddle.to_tensor(param.numpy())  # `get_tensor` does not keep it alive
        param.get_tensor()._share_data_with(moved.get_tensor())


def values(data):
    return reference.from_stored(data.numpy())


def decay(cls, amount):
    return {"lamb_weight_decay" if takes(cls, "lamb_weight_decay") else "weight_decay": amount}


def step_with(optimizer, params, grads):
    """Sets `main_grad`, which may have any dtype, or no gradient for None."""
    for param, grad in zip(params, grads):
        is_ready = grad is None or isinstance(grad, paddle.Tensor)
        param.main_grad = grad if is_ready else paddle.to_tensor(np.asarray(grad, "float32"))
    optimizer.step()


def scaler_on_cpu(cls, scale):
    """Without the mock, a GradScaler turns itself off there."""
    with mock.patch.object(paddle.amp.grad_scaler, "_dygraph_tracer"):
        return cls(init_loss_scaling=scale, decr_every_n_nan_or_inf=10)


def scaled_step(scaler, optimizer, params, grads):
    for param, grad in zip(params, grads):
        param.main_grad = paddle.to_tensor(np.asarray(grad, "float32"))
    scaler.step(optimizer)
    scaler.update()


GRADS = np.random.default_rng(0).standard_normal((4, 3, 5)).astype("float32")
WEIGHT = np.random.default_rng(1).standard_normal((3, 5))


def after(cls, grads, dtype="float32", **options):
    param = parameter(WEIGHT, dtype)
    optimizer = cls(0.01, parameters=[param], **options)
    for grad in grads:
        step_with(optimizer, [param], [grad])
    return values(param)


def stored_state(optimizer, params):
    """Each parameter's tensors by role, found through the documented checkpoint format."""
    state, found = optimizer.state_dict(), []
    for param in params:
        record = json.loads(state[f"{param.name}_record_0"].numpy().tobytes())
        tensors = {"param": param}
        for role, key in record.get("entries", {}).items():
            tensors[role] = state[key][param.name] if key == "master_weights" else state[key]
        found.append({role: t.numpy().copy() for role, t in tensors.items() if 0 not in t.shape})
    return found


def state_bytes(summary):
    """Returns the part of a `memory_summary()` that a plan has."""
    others = ("workspace", "total", "weights", "gradients", "grand_total")
    kinds = {kind: size for kind, size in summary.items() if kind not in others}
    return {**kinds, "total": summary["total"] - summary["workspace"]}


def make_clip(kind, *limits):
    if kind == "value":
        return paddle.nn.ClipGradByValue(min=limits[0], max=limits[1])
    return (paddle.nn.ClipGradByGlobalNorm if kind == "global" else paddle.nn.ClipGradByNorm)(
        *limits
    )


class Runner:
    """Runs a case of the table through an optimizer class."""

    def __init__(self, case, rule, **keywords):
        o, self.case = case.options, case
        regularizer = None
        if o.l1 or o.l2:
            regularizer = (paddle.regularizer.L1Decay if o.l1 else paddle.regularizer.L2Decay)(
                o.l1 or o.l2
            )
        weights = zip(cases.initial_weights(case), case.tensors)
        self.params = [wrap(tensor(w, t.offset), regularizer=regularizer) for w, t in weights]
        cls = class_of(rule)
        given = dataclasses.replace(o, epsilon=reference.in_effect(rule, o).epsilon)
        keywords |= RULES[rule].keywords(given, inspect.signature(cls).parameters)
        keywords.pop("max_learning_rate", None)
        if o.max_learning_rate:
            keywords |= {"corrected_weight_decay": True, "max_learning_rate": o.max_learning_rate}
        if rule == "mini":
            kinds = {p.name: t.partition for p, t in zip(self.params, case.tensors)}
            keywords["partition"] = lambda name, _: kinds[name]
            if any(kind[0] in "qk" for kind in kinds.values()):
                keywords |= {"n_heads": reference.N_HEADS, "n_kv_heads": reference.N_KV_HEADS}
        if rule == "muon":
            keywords["muon_param_info_map"] = {
                p.name: types.SimpleNamespace(use_muon=reference.is_matrix(p.shape))
                for p in self.params
            }
        self.optimizer = cls(
            parameters=self.params,
            grad_clip=make_clip(*o.clip) if o.clip else None,
            **keywords,
        )

    def step(self, grads):
        pairs = zip(grads, self.case.tensors)
        grads = [None if grad is None else tensor(grad, t.offset) for grad, t in pairs]
        step_with(self.optimizer, self.params, grads)

    def tracked_step(self, grads):
        """Returns each parameter's gradient, update and weight norms."""
        self.optimizer.track_norms = True
        self.step(grads)
        norms = self.optimizer.last_step.norms
        return [norms[param.name] for param in self.params]

    def read(self):
        return stored_state(self.optimizer, self.params)


class Net(paddle.nn.Layer):
    """Keeps its weights in any dtype and computes in float32, which the CPU can do."""

    def __init__(self, dtype="float32", seed=0):
        super().__init__()
        self.first, self.second = paddle.nn.Linear(6, 40), paddle.nn.Linear(40, 6)
        self.third = paddle.nn.Linear(6, 40)
        random = np.random.default_rng(seed)
        for param in self.parameters():
            param.set_value((0.3 * random.standard_normal(param.shape)).astype("float32"))
        self.to(dtype=dtype)

    def forward(self, x):
        for layer in (self.first, self.second, self.third):
            x = paddle.tanh(x @ layer.weight.astype("float32") + layer.bias.astype("float32"))
        return x


def loss_of(model, step):
    x = paddle.to_tensor(np.random.default_rng(step).standard_normal((8, 6)).astype("float32"))
    return (model(x) - 0.5).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
            optimizer._learning_rate.step()


def assert_same_weights(one, other, rtol=0.0, atol=0.0):
    for a, b in zip(one.parameters(), other.parameters()):
        np.testing.assert_allclose(values(a), values(b), rtol=rtol, atol=atol)


def run_python(code, *arguments, check=True, on_device=second_device.IS_WANTED, **environment):
    """Runs code in a new process, where the test modules can be imported."""
    folders = [*map(str, Path(__file__).parents)][:2]  # this one, and tests/
    path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    prelude = "import second_device; second_device.enter()\n" if on_device else ""
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)],
        cwd=Path(__file__).parent,  # in the checkout's root, its package would hide a wheel's
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0 or not check, done.stderr[-3000:]
    return done
