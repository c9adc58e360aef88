"""paddle_opt_ext.functional."""

import cases
import numpy as np
import paddle
import pytest
import reference
from helpers import RULES, accepted, every_backend, make_clip, tensor

from paddle_opt_ext import functional

pytestmark = every_backend
FUNCTIONS = {
    name: getattr(functional, "adamw_mini_" if rule.has_blocks else f"{name}_")
    for name, rule in RULES.items()
    if name != "muon"
}
ROLE_OF_LIST = {
    "params": "param",
    "moments1": "moment1",
    "moments2": "moment2",
    "moments2_max": "moment2_max",
    "velocities": "velocity",
    "mean_squares": "mean_square",
    "momentums": "momentum",
    "mean_grads": "mean_grad",
    "steps": "step",
    "masters": "master",
}
BLOCK_SHAPES = {"query": [1, 4], "row": [70, 1], "element": [45], "tensor": [1]}


def second_moments_shape(rule, tensor):
    if rule == "mini":
        return BLOCK_SHAPES[tensor.partition]
    if rule == "factored" and len(tensor.shape) > 1:
        return [*tensor.shape[:-2], sum(tensor.shape[-2:])]
    return tensor.shape


class Runner:
    def __init__(self, case, rule, backend):
        self.function, o = FUNCTIONS[rule], case.options
        params = [tensor(weight) for weight in cases.initial_weights(case)]
        self.state = {
            "param": params,
            "step": [paddle.zeros([1], "int64") for _ in params],
            "master": [param.astype("float32") for param in params],
        }
        for role, is_signed in RULES[rule].buffers(o).items():
            shapes = [t.shape if is_signed else second_moments_shape(rule, t) for t in case.tensors]
            self.state[role] = [paddle.zeros(shape) for shape in shapes]
        options = vars(o) | {"epsilon": reference.in_effect(rule, o).epsilon}
        options |= {name: self.state.get(role) for name, role in ROLE_OF_LIST.items()}
        options |= {"backend": backend, "grad_clip": make_clip(*o.clip)}
        self.arguments = accepted(self.function, **options)

    def step(self, grads):
        self.function(grads=[tensor(g) for g in grads], **self.arguments)

    def read(self):
        rows = zip(*self.state.values())
        return [{role: t.numpy() for role, t in zip(self.state, row)} for row in rows]


@pytest.mark.parametrize("rule", FUNCTIONS)
@pytest.mark.parametrize("with_optional_buffers", [False, True])
def test_matches_the_reference(rule, with_optional_buffers, backend):
    options = reference.Options(
        clip=("global", 1.0),
        caution=True,
        maximize=True,
        amsgrad=with_optional_buffers and rule in ("adamw", "adam", "mini"),
        centered=with_optional_buffers,
        momentum=0.9 if with_optional_buffers else 0.0,
        use_nesterov=True,
        rescale_grad=0.5 if rule == "momentum" else 1.0,
    )
    tensors = cases.model(dtype="float16", grad_dtype="float32")
    if rule == "factored":
        tensors += (cases.Tensor((3, 4, 5), dtype="float16"),)
    case = cases.Case("functional", tensors, options)
    runner = Runner(case, rule, backend)
    shapes = [moment.shape for moment in runner.state.get("moment2", [])]
    cases.check(case, rule, runner)
    assert [moment.shape for moment in runner.state.get("moment2", [])] == shapes


def test_rmsprop_needs_the_list_for_a_momentum_and_keeps_one_that_is_given(backend):
    lists = [[paddle.ones([2])] for _ in range(3)] + [[paddle.zeros([1], "int64")]]
    with pytest.raises(ValueError, match="the momentum is"):
        functional.rmsprop_(*lists, momentum=0.9, backend=backend)
    assert lists[0][0].tolist() == [1, 1]
    momentum = paddle.ones([2])
    functional.rmsprop_(*lists, momentums=[momentum], learning_rate=0.5, backend=backend)
    np.testing.assert_allclose([momentum.numpy(), lists[0][0].numpy()], 0.5, rtol=1e-5)


FAULTS = {
    "short gradient": (1, lambda: paddle.ones([2, 2])),
    "transposed gradient": (1, lambda: paddle.ones([3, 2])),
    "strided gradient": (1, lambda: paddle.ones([3, 2]).t()),
    "no gradient": (1, lambda: None),
    "strided parameter": (0, lambda: paddle.ones([3, 2]).t()),
    "integer parameter": (0, lambda: paddle.ones([2, 3], "int32")),
    "half moment": (2, lambda: paddle.zeros([2, 3], "float16")),
    "short moment": (3, lambda: paddle.zeros([4])),
    "float step": (4, lambda: paddle.zeros([1])),
    "integer step": (4, lambda: 0),
}


@pytest.mark.parametrize("rule", ["adamw", "mini", "lamb"])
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
