"""paddle_opt_ext.functional."""

import cases
import numpy as np
import paddle
import pytest
import reference
from helpers import every_backend, make_clip, tensor

from paddle_opt_ext import functional

pytestmark = every_backend
FUNCTIONS = {
    "adamw": functional.adamw_,
    "adam": functional.adam_,
    "mini": functional.adamw_mini_,
    "lamb": functional.lamb_,
    "momentum": functional.momentum_,
}
BLOCK_SHAPES = {"query": [1, 4], "row": [70, 1], "element": [45], "tensor": [1]}


class Runner:
    def __init__(self, case, rule, backend):
        self.function, o = FUNCTIONS[rule], case.options
        params = [tensor(weight) for weight in cases.initial_weights(case)]
        shapes = [BLOCK_SHAPES[t.partition] if rule == "mini" else t.shape for t in case.tensors]
        self.state = {
            "param": params,
            "moment1": [paddle.zeros(param.shape) for param in params],
            "moment2": [paddle.zeros(shape) for shape in shapes],
            "step": [paddle.zeros([1], "int64") for _ in params],
            "master": [param.astype("float32") for param in params],
        }
        names = ["learning_rate", "weight_decay", "caution", "maximize", "epsilon"]
        if rule == "momentum":
            names[-1:] = "use_nesterov", "rescale_grad"
            del self.state["moment2"]
            self.state = {k.replace("moment1", "velocity"): v for k, v in self.state.items()}
        self.options = {name: getattr(o, name) for name in names}
        self.options |= {"backend": backend, "grad_clip": make_clip(*o.clip)}
        if o.amsgrad:
            self.state["moment2_max"] = [paddle.zeros(shape) for shape in shapes]
            self.options["moments2_max"] = self.state["moment2_max"]

    def step(self, grads):
        params, *state, masters = (v for k, v in self.state.items() if k != "moment2_max")
        self.function(params, [tensor(g) for g in grads], *state, masters=masters, **self.options)

    def read(self):
        rows = zip(*self.state.values())
        return [{role: t.numpy() for role, t in zip(self.state, row)} for row in rows]


@pytest.mark.parametrize("rule", FUNCTIONS)
def test_matches_the_reference(rule, backend):
    options = reference.Options(
        clip=("global", 1.0),
        caution=True,
        maximize=True,
        amsgrad=rule not in ("lamb", "momentum"),
        use_nesterov=True,
        rescale_grad=0.5 if rule == "momentum" else 1.0,
    )
    case = cases.Case("functional", cases.model(dtype="float16", grad_dtype="float32"), options)
    runner = Runner(case, rule, backend)
    shapes = [moment.shape for moment in runner.state.get("moment2", [])]
    cases.check(case, rule, runner)
    assert [moment.shape for moment in runner.state.get("moment2", [])] == shapes


FAULTS = {
    "short gradient": (1, lambda: paddle.ones([2, 2])),
    "transposed gradient": (1, lambda: paddle.ones([3, 2])),
    "strided gradient": (1, lambda: paddle.ones([3, 2]).t()),
    "no gradient": (1, lambda: None),
    "strided parameter": (0, lambda: paddle.ones([3, 2]).t()),
    "integer parameter": (0, lambda: paddle.ones([2, 3], "int32")),
    "half moment": (2, lambda: paddle.zeros([2, 3], "float16")),
    "short moment": (3, lambda: paddle.zeros([5])),
    "float step": (4, lambda: paddle.zeros([1])),
    "integer step": (4, lambda: 0),
}


@pytest.mark.parametrize("rule", cases.ADAM_FAMILY)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_last_tensor_changes_nothing(rule, fault, backend):
    lists = [[paddle.ones([2, 3]) for _ in range(2)] for _ in range(4)]
    lists.append([paddle.zeros([1], "int64") for _ in range(2)])
    which, make = FAULTS[fault]
    lists[which][1] = make()
    with pytest.raises((ValueError, TypeError), match=r"\[1\]"):
        FUNCTIONS[rule](*lists, backend=backend)
    assert all(np.all(each[0].numpy() == 1) for each in lists[:4]) and lists[4][0].item() == 0


def test_lists_of_unequal_length_and_shared_moments(backend):
    param, moment, step = paddle.ones([2]), paddle.zeros([2]), paddle.zeros([1], "int64")
    with pytest.raises(ValueError, match="grads has 0 entries"):
        functional.adamw_([param], [], [moment], [moment], [step], backend=backend)
    with pytest.raises(ValueError, match="shares memory"):
        functional.adamw_([param], [param], [moment], [moment], [step], backend=backend)
