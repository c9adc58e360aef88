"""Without options, unusual programs end as on stock Paddle: served, or left to it with a reason."""

import abc
import contextlib
import copy
import functools
import pickle
import types
import warnings

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from helpers import Net, assert_same_weights, loss_of, needs_paddle, parameter, train
from paddle.regularizer import L1Decay

from paddle_opt_ext import install, step_in_backward
from paddle_opt_ext.optimizers.base import core_of


@pytest.fixture(autouse=True)
def names_go_on_afterwards():
    with paddle.utils.unique_name.guard():
        yield


def fresh_model(dtype="float32"):
    paddle.utils.unique_name.switch()  # as in a new process
    return Net(dtype)


def assert_as_stock(program, left_because=None):
    """The program returns a model and its optimizers. Returns those that it gave under install."""
    expected, *stocks = program()
    with warnings.catch_warnings(record=True) as caught, install():
        warnings.simplefilter("always")
        model, *optimizers = program()
        keys = [sorted(optimizer.state_dict()) for optimizer in optimizers]
    assert keys == [sorted(stock.state_dict()) for stock in stocks]
    assert_same_weights(model, expected, atol=3e-6)

    lines = [str(each.message) for each in caught if "paddle_opt_ext" in str(each.message)]
    if left_because is None:
        assert lines == [] and all(map(core_of, optimizers))
    else:
        assert len(lines) == 1 and left_because in lines[0]
        assert core_of(optimizers[-1]) is None
    return optimizers


# Loads in place.


@needs_paddle(3, 2)  # the loader of 3.0 ends the process if there is no GPU
@pytest.mark.parametrize(
    ("name", "beta2", "left_because"),
    [("AdamW", 0.999, None), ("Lamb", 0.999, None), ("Adam", 0.9, "no power of")],
)
def test_a_load_in_place_after_a_step_brings_the_count(name, beta2, left_because, tmp_path):
    model = fresh_model()
    saver = getattr(paddle.optimizer, name)(0.01, epsilon=1e-4, parameters=model.parameters())
    train(model, saver, range(7))
    dist.save_state_dict(saver.state_dict(), str(tmp_path))

    def program():
        model = fresh_model()
        options = {"beta2": beta2, "epsilon": 1e-4, "parameters": model.parameters()}
        optimizer = getattr(paddle.optimizer, name)(0.01, **options)
        train(model, optimizer, [0])
        dist.load_state_dict(optimizer.state_dict(), str(tmp_path))
        train(model, optimizer, [7, 8])
        return model, optimizer

    assert_as_stock(program, left_because)


def test_a_checkpoint_with_other_betas_is_left_to_stock():
    def program():
        model = fresh_model()
        saver = paddle.optimizer.AdamW(0.01, 0.5, epsilon=1e-4, parameters=model.parameters())
        train(model, saver, range(3))
        model = fresh_model()
        optimizer = paddle.optimizer.AdamW(0.01, epsilon=1e-4, parameters=model.parameters())
        optimizer.set_state_dict(saver.state_dict())
        train(model, optimizer, [3])
        return model, optimizer

    assert_as_stock(program, "no power of")


def test_a_checkpoint_of_a_centered_rmsprop_is_left_to_stock_by_one_that_is_not():
    def program():
        model = fresh_model()
        saver = paddle.optimizer.RMSProp(
            0.01, 0.5, 1e-2, centered=True, parameters=model.parameters()
        )
        train(model, saver, range(3))
        model = fresh_model()
        optimizer = paddle.optimizer.RMSProp(0.01, 0.5, 1e-2, parameters=model.parameters())
        optimizer.set_state_dict(saver.state_dict())
        optimizer._centered = True
        train(model, optimizer, [3])
        return model, optimizer

    assert_as_stock(program, "has a mean_grad")


# Subclasses.


def subclass_program(name, body, *bases, **options):
    def program():
        base = getattr(paddle.optimizer, name)
        cls = types.new_class("Own", (base, *bases), exec_body=lambda ns: ns.update(body(base)))
        model = fresh_model()
        optimizer = cls(0.05, parameters=model.parameters(), **options)
        train(model, optimizer, range(3))
        return model, optimizer

    return program


def own_accumulator(base):
    def _create_accumulators(self, block, params):
        base._create_accumulators(self, block, params)
        for param in params:
            self._add_accumulator("slow", param)

    return {"_create_accumulators": _create_accumulators}


def accumulator_from_the_constructor(base):
    def initialize(self, rate, parameters):
        base.__init__(self, rate, parameters=parameters)
        self.helper = paddle.base.layer_helper.LayerHelper("Own")
        self._add_accumulator("slow", parameters[0])

    return {"__init__": initialize}


def own_rule(base):
    def _append_optimize_op(self, block, pair):
        paddle.assign(pair[0] - 0.05 * pair[1], pair[0])

    return {"_append_optimize_op": _append_optimize_op}


def own_attributes(base):
    def initialize(self, *arguments, **keywords):
        self._weight_decay, self._clip = 0.5, "mine"
        base.__init__(self, *arguments, **keywords)
        self.last_step = 7

    return {"__init__": initialize}


@pytest.mark.parametrize(
    ("program", "left_because"),
    [
        (subclass_program("Momentum", own_accumulator), "overrides _create_accumulators"),
        (subclass_program("Momentum", accumulator_from_the_constructor), "accumulator 'slow'"),
        (subclass_program("Momentum", own_rule, weight_decay=0.5), "overrides _append_optimize_op"),
        (subclass_program("Momentum", lambda base: {"get_lr": lambda _: 9.0}), "overrides get_lr"),
        (subclass_program("Adam", own_attributes, weight_decay=0.5, epsilon=1e-4), None),
        (subclass_program("Momentum", own_attributes, abc.ABC, weight_decay=0.5), None),
    ],
)
def test_a_subclass_is_served_only_if_it_overrides_no_more_than_the_constructor(
    program, left_because
):
    assert_as_stock(program, left_because)


@pytest.mark.parametrize("owner", ["object", "class"])
def test_a_patched_hook_is_left_to_stock(owner):
    def program():
        model, hook = fresh_model(), own_rule(None)["_append_optimize_op"]
        with pytest.MonkeyPatch.context() as patch:
            if owner == "class":
                patch.setattr(paddle.optimizer.Momentum, "_append_optimize_op", hook)
            optimizer = paddle.optimizer.Momentum(parameters=model.parameters(), weight_decay=0.5)
            if owner == "object":
                optimizer._append_optimize_op = functools.partial(hook, optimizer)
            train(model, optimizer, range(2))
        return model, optimizer

    assert_as_stock(program, "_append_optimize_op")


@pytest.mark.parametrize(
    ("body", "message"), [(own_rule, "a rule of its own"), (own_accumulator, "would not save")]
)
def test_with_options_a_subclass_that_would_lose_something_is_refused(body, message):
    with pytest.raises(ValueError, match=message), install(moment_format="bfloat16"):
        subclass_program("Momentum", body, weight_decay=0.5)()


def test_with_options_a_subclass_that_wraps_paddles_methods_is_served():
    calls = []

    def body(base):
        def _append_optimize_op(self, block, pair):
            calls.append(pair[0].name)
            base._append_optimize_op(self, block, pair)

        return {"_append_optimize_op": _append_optimize_op}

    program = subclass_program("Momentum", body, weight_decay=0.5)
    with install(skip_nonfinite=True):
        model, optimizer = program()
    assert core_of(optimizer) and len(calls) == 18
    assert_same_weights(model, program()[0], atol=3e-6)


# AdamWDL.


def ratio_of(param):
    return 0.5 ** int(param.name[len("linear_")])


def layerwise_class(kind):
    """Kinds: "multiplies" as PaddleSeg's hook, and the others as PaddleClas's."""

    class AdamWDL(paddle.optimizer.AdamW):
        def __init__(self, *arguments, **keywords):
            self.set_param_lr_fun = self.multiply if kind == "multiplies" else ratio_of
            self.factors = {}
            super().__init__(*arguments, **keywords)

        def multiply(self, param):
            param.optimize_attr["learning_rate"] *= ratio_of(param)

        def decay(self, pair):
            rate = self._learning_rate
            if not isinstance(rate, float):
                rate = self._create_param_lr(pair)  # one tensor for all steps, so a lasting key
            factor = 1 - rate * self._weight_decay
            if kind == "keeps its first decay":
                factor = self.factors.setdefault(rate, factor)
            paddle.assign(pair[0] * factor, pair[0])

        def _append_optimize_op(self, block, pair):
            param, grad = pair
            if kind != "multiplies" and self._apply_decay_param_fun(param.name):
                self.decay(pair)
            own_rate = param.optimize_attr["learning_rate"]
            ratio = self.set_param_lr_fun(param)
            if ratio is not None:
                param.optimize_attr["learning_rate"] *= ratio**2 if kind == "squares" else ratio
            super()._append_optimize_op(block, (param, grad * 2 if kind == "doubles" else grad))
            param.optimize_attr["learning_rate"] = own_rate

    return AdamWDL


def layerwise_program(kind, scheduled, resumes=False):
    def start():
        model = fresh_model()
        model.second.weight.optimize_attr["learning_rate"] = 0.3
        rate = paddle.optimizer.lr.ExponentialDecay(0.05, 0.7) if scheduled else 0.05
        options = {"weight_decay": 0.9, "apply_decay_param_fun": lambda name: ".w_" in name}
        return model, layerwise_class(kind)(
            rate, epsilon=1e-4, parameters=model.parameters(), **options
        )

    def program():
        model, optimizer = start()
        train(model, optimizer, range(3))
        if resumes:
            weights, state = model.state_dict(), optimizer.state_dict()
            model, optimizer = start()
            model.set_state_dict(weights)
            optimizer.set_state_dict(state)
        train(model, optimizer, range(3, 6))
        return model, optimizer

    return program


@pytest.mark.parametrize(("scheduled", "resumes"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("kind", ["multiplies", "decays", "keeps its first decay"])
def test_adamwdl_runs_as_one_fused_step(kind, scheduled, resumes):
    (optimizer,) = assert_as_stock(layerwise_program(kind, scheduled, resumes))
    assert core_of(optimizer).engine.steps == (3 if resumes else 6)  # and not one for each tensor


@pytest.mark.parametrize(
    ("kind", "left_because"), [("squares", "another rate"), ("doubles", "does more than")]
)
def test_an_adamwdl_that_does_something_else_is_not_fused(kind, left_because):
    program = layerwise_program(kind, scheduled=True)
    assert_as_stock(program, left_because)
    with install(skip_nonfinite=True):
        _, optimizer = program()
    assert core_of(optimizer).engine.steps > 6


def test_with_options_an_adamwdl_is_fused_too():
    program = layerwise_program("keeps its first decay", scheduled=True)
    with install(skip_nonfinite=True):
        model, optimizer = program()
    assert core_of(optimizer).engine.steps == 6
    assert_same_weights(model, program()[0], atol=3e-6)


def test_an_adamwdl_has_its_rates_in_a_first_step_in_backward():
    def build():
        model = fresh_model()
        return model, layerwise_class("multiplies")(
            0.05, epsilon=1e-4, parameters=model.parameters()
        )

    train(*(expected := build()), [0])
    with install():
        model, optimizer = build()
    with step_in_backward(optimizer):
        loss_of(model, 0).backward()
    assert_same_weights(model, expected[0], atol=3e-6)


def test_a_copy_of_an_adamwdl_keeps_its_rates():
    with install():
        run = layerwise_program("decays", scheduled=True)()
    twin = copy.deepcopy(run)
    for old, new in zip(run[0].parameters(), twin[0].parameters()):
        new.name = old.name
    for model, optimizer in (run, twin):
        train(model, optimizer, [6])
    assert_same_weights(run[0], twin[0])


# Two optimizers.


@pytest.mark.parametrize("name", ["AdamW", "Momentum"])
def test_two_optimizers_in_turn_that_each_add_a_group(name):
    def program():
        model, optimizers = fresh_model(), []
        params = model.parameters()
        for _ in range(2):
            options = {} if name == "Momentum" else {"epsilon": 1e-3, "beta2": 0.875}
            groups = [{"params": params[:4]}]
            optimizer = getattr(paddle.optimizer, name)(0.05, parameters=groups, **options)
            train(model, optimizer, [0])
            optimizer._add_param_group(
                {"params": params[4:], "weight_decay": 0.0, "grad_clip": None}
            )
            train(model, optimizer, [1])
            optimizers.append(optimizer)
        return model, *optimizers

    expected, *stocks = program()
    with pytest.warns(UserWarning, match="a group was added"), install():
        model, *optimizers = program()
    assert [set(each.state_dict()) for each in optimizers] == [set(s.state_dict()) for s in stocks]
    assert_same_weights(model, expected, atol=3e-6)


@pytest.mark.parametrize("launched_first", [True, False])
def test_two_optimizers_that_share_a_layer_resume_both_ways(launched_first):
    def start():
        model = fresh_model()
        shares = model.parameters()[:4], model.parameters()[2:]
        return model, [paddle.optimizer.Adam(0.05, epsilon=1e-4, parameters=p) for p in shares]

    def go_on(model, optimizers, steps):
        for step in steps:
            for optimizer in optimizers:
                model.clear_gradients()
                train(model, optimizer, [step])

    go_on(*(unbroken := start()), range(4))
    with install() if launched_first else contextlib.nullcontext():
        go_on(*(first := start()), range(2))
        states = [optimizer.state_dict() for optimizer in first[1]]
    assert "linear_1.w_0_moment1_1" in states[1]
    with contextlib.nullcontext() if launched_first else install():
        model, optimizers = start()
        model.set_state_dict(first[0].state_dict())
        for optimizer, state in zip(optimizers, states):
            optimizer.set_state_dict(state)
        go_on(model, optimizers, [2, 3])
    assert_same_weights(model, unbroken[0], atol=5e-6)


def test_a_second_optimizers_masters_are_numbered_as_stocks():
    def keys(step):
        params = fresh_model("bfloat16").parameters()
        for _ in range(2):
            optimizer = paddle.optimizer.AdamW(parameters=params, multi_precision=True)
            step(optimizer, params)
        state = optimizer.state_dict()
        return sorted(state), [master.name for master in state["master_weights"].values()]

    def create_state(optimizer, params):  # stock has no bfloat16 kernel here
        optimizer.helper = paddle.base.layer_helper.LayerHelper("AdamW")
        optimizer._create_accumulators(paddle.static.default_main_program().global_block(), params)

    def step(optimizer, params):
        for param in params:
            param.main_grad = paddle.ones(param.shape)
        optimizer.step()

    with install():
        found = keys(step)
    assert found == keys(create_state) and "linear_0.w_0_fp32_master_1" in found[1]


# Edits and options.


def edited_program(edit, name="AdamW", **options):
    def program():
        model = fresh_model()
        optimizer = getattr(paddle.optimizer, name)(0.05, parameters=model.parameters(), **options)
        train(model, optimizer, [0])
        edit(optimizer)
        train(model, optimizer, [1])
        return model, optimizer

    return program


def edit_beta_and_save(optimizer):
    optimizer._beta1 = 0.5
    optimizer.state_dict()


@pytest.mark.parametrize(
    ("edit", "left_because"),
    [
        (edit_beta_and_save, "beta1 was changed"),
        (lambda optimizer: optimizer.set_lr(-2.8e-17), None),
        (lambda optimizer: optimizer.set_lr(-0.01), "learning rate must be at least 0"),
    ],
)
def test_what_stock_accepts_after_a_step_does_not_raise(edit, left_because):
    assert_as_stock(edited_program(edit, epsilon=1e-4), left_because)


def test_a_step_inside_step_in_backward_is_refused_and_not_left_to_stock():
    with install():
        optimizer = paddle.optimizer.AdamW(parameters=(model := Net()).parameters())
    with pytest.raises(ValueError, match="inside step_in_backward"), step_in_backward(optimizer):
        optimizer.step()
    train(model, optimizer, [0])
    assert core_of(optimizer).engine.steps == 1


def test_momentums_l1_decay_reaches_a_group_without_decay():
    def program():
        model = fresh_model()
        params = model.parameters()
        groups = [{"params": params[:2], "weight_decay": 0.0}, {"params": params[2:]}]
        optimizer = paddle.optimizer.Momentum(0.05, parameters=groups, weight_decay=L1Decay(0.1))
        train(model, optimizer, range(2))
        return model, optimizer

    assert_as_stock(program)


@pytest.mark.filterwarnings("ignore:Accumulating with")
@pytest.mark.parametrize("name", ["Momentum", "RMSProp"])
def test_half_weights_without_masters_keep_stocks_half_state(name):
    model = fresh_model("float16")
    with pytest.warns(UserWarning, match="keeps its state in half precision"), install():
        optimizer = getattr(paddle.optimizer, name)(0.05, parameters=model.parameters())
        optimizer._set_auxiliary_var("found_inf", True)  # stock has no half kernel here
        train(model, optimizer, [0])
    assert {tensor.dtype for tensor in optimizer.state_dict().values()} == {paddle.float16}


def test_a_beta_that_is_a_tensor_is_left_to_stock():
    program = edited_program(lambda _: None, beta1=paddle.full([1], 0.5), epsilon=1e-4)
    assert_as_stock(program, "a beta that is a tensor")


@needs_paddle(3, 3)
def test_an_optimizer_is_pickled_and_unpickled_after_the_block():
    model = Net()
    with install():
        optimizer = paddle.optimizer.Adam(0.05, parameters=model.parameters())
        train(model, optimizer, [0])
        inside = pickle.dumps((model, optimizer))
    outside = pickle.dumps((model, optimizer))
    train(model, optimizer, [1])
    for data in (inside, outside):
        twin, copied = pickle.loads(data)
        train(twin, copied, [1])
        assert_same_weights(twin, model)


def test_a_global_clip_leaves_the_gradient_as_the_backward_pass_gave_it():
    param = parameter([3.0, 4.0])
    with install():
        clip = paddle.nn.ClipGradByGlobalNorm(1.0)
        optimizer = paddle.optimizer.Momentum(0.1, parameters=[param], grad_clip=clip)
    optimizer.set_lr(0.5)
    (param * param).sum().backward()
    optimizer.step()
    np.testing.assert_allclose(param.grad.numpy(), [6, 8])
    np.testing.assert_allclose(param.numpy(), [2.7, 3.6], rtol=1e-6)
