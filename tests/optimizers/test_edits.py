"""Whatever stock Paddle honours after construction is honoured, or refused."""

import itertools
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import cases
import numpy as np
import paddle
import pytest
import reference
from helpers import (
    GRADS,
    WEIGHT,
    Net,
    after,
    assert_same_weights,
    every_optimizer,
    make_clip,
    needs_paddle,
    parameter,
    scaled_step,
    scaler_on_cpu,
    step_with,
    stored_state,
    train,
    values,
    wrap,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from interrupting import interrupted_at

from paddle_opt_ext import Adam, AdamWCustom, AdamWMini, GradScaler, Lamb, Momentum

STOCK = paddle.optimizer


def grouped():
    params = [parameter(WEIGHT) for _ in range(3)]
    groups = [{"params": params[:2], "learning_rate": 0.5}, {"params": params[2:]}]
    optimizer = AdamWCustom(0.1, parameters=groups)
    step_with(optimizer, params, GRADS)
    return params, optimizer


def exchange(optimizer):
    first, second = (group["params"] for group in optimizer._param_groups)
    first[0], second[0] = second[0], first[0]


EDITS = {
    "reordered": lambda o: o._param_groups.reverse(),
    "exchanged": exchange,
    "stranger": lambda o: o._param_groups[1]["params"].__setitem__(0, parameter(WEIGHT)),
    "dropped": lambda o: setattr(o, "_param_groups", o._param_groups[:1]),
    "appended": lambda o: o._param_groups.append({"params": [parameter(WEIGHT)]}),
    "flattened": lambda o: setattr(o, "_param_groups", o._parameter_list[:1]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_groups_with_other_parameters_are_refused(edit):
    params, optimizer = grouped()
    before = list(map(values, params))
    EDITS[edit](optimizer)
    with pytest.raises(ValueError, match="changed after construction"):
        step_with(optimizer, params, GRADS)
    np.testing.assert_array_equal(list(map(values, params)), before)


def test_replaced_groups_with_the_same_parameters_are_followed():
    (params, optimizer), (twins, twin) = grouped(), grouped()
    optimizer._param_groups = [{**group, "weight_decay": 0.7} for group in optimizer._param_groups]
    for group in twin._param_groups:
        group["weight_decay"] = 0.7
    step_with(optimizer, params, GRADS)
    step_with(twin, twins, GRADS)
    cases.assert_same_bits(stored_state(optimizer, params), stored_state(twin, twins))


@pytest.mark.parametrize("where", ["lr_ratio", "optimize_attr", "global", "norm", "bounds"])
def test_a_value_that_is_changed_in_place_is_read_anew(where):
    def run(first, in_place):
        param, held = parameter(WEIGHT), [paddle.to_tensor([first]) if in_place else first]
        clip, bounds = make_clip(where, 1.0) if where in ("global", "norm") else None, [0, first]
        options = {"grad_clip": clip, "epsilon": 1.0, "parameters": [param]}
        if where == "bounds":
            optimizer = Lamb(0.1, weight_norm_bounds=bounds, **options)
        else:
            optimizer = AdamWCustom(
                0.1, lr_ratio=lambda _: held[0] if where == "lr_ratio" else 1, **options
            )
        for step, value in enumerate([first, first, 0.25]):
            held[0] = held[0].fill_(value) if in_place else value
            bounds[1] = value
            if where == "bounds":
                optimizer._weight_norm_bounds = bounds if in_place else tuple(bounds)
            param.optimize_attr["learning_rate"] = held[0] if where == "optimize_attr" else 1.0
            if clip:
                clip.clip_norm = held[0]
            step_with(optimizer, [param], GRADS[step:])
        return values(param)

    np.testing.assert_array_equal(run(0.5, in_place=True), run(0.5, in_place=False))


def hooked(base):
    class Layerwise(base):
        """It scales the rate while the hook runs, changes the gradient, and reads the result."""

        def _append_optimize_op(self, block, pair):
            is_dict = isinstance(pair, dict)
            param, grad = pair["params"] if is_dict else pair
            rate, changed = param.optimize_attr["learning_rate"], (param, grad - grad.mean())
            param.optimize_attr["learning_rate"] = rate / param.ndim**2
            super()._append_optimize_op(block, {**pair, "params": changed} if is_dict else changed)
            param.optimize_attr["learning_rate"] = rate
            vars(self).setdefault("seen", []).append(param.sum().item())

    return Layerwise


@pytest.mark.parametrize("in_groups", [False, True])
@pytest.mark.parametrize("ours", [AdamWCustom, Adam, Momentum, Lamb])
def test_a_subclass_with_paddles_hook_gives_stocks_result(ours, in_groups):
    runs = []
    for base in (ours, getattr(STOCK, ours.__name__.removesuffix("Custom"))):
        model = Net()
        params = [{"params": model.parameters()}] if in_groups else model.parameters()
        optimizer = hooked(base)(
            0.05,
            parameters=params,
            grad_clip=make_clip("global", 0.1),
            **({} if ours is Momentum else {"epsilon": 1e-4}),
        )
        train(model, optimizer, range(3))
        runs.append((model, optimizer.seen))
    assert_same_weights(runs[0][0], runs[1][0], atol=2e-6)
    assert runs[0][1] == pytest.approx(runs[1][1], abs=1e-4)


def test_a_hooked_subclass_unscales_and_skips_all_or_none():
    params = [parameter(WEIGHT), parameter(WEIGHT)]
    optimizer = hooked(Momentum)(0.1, parameters=params)
    scaler = scaler_on_cpu(GradScaler, 4.0)
    for grads, skipped in [([GRADS[0], GRADS[1] * np.inf], True), (4 * GRADS, False)]:
        scaled_step(scaler, optimizer, params, grads)
        assert (
            optimizer.last_step.skipped
            == skipped
            == optimizer._get_auxiliary_var("found_inf").item()
        )
    np.testing.assert_allclose(
        values(params[0]), WEIGHT - 0.025 * (GRADS[0] - GRADS[0].mean()), atol=1e-6
    )


def test_an_override_is_called_or_refused():
    class Doubling(AdamWCustom):
        def _apply_optimize(self, loss, startup_program, params_grads):
            super()._apply_optimize(loss, startup_program, [(p, 2 * g) for p, g in params_grads])

    np.testing.assert_array_equal(
        after(Doubling, GRADS, epsilon=1), after(AdamWCustom, 2 * GRADS, epsilon=1)
    )
    with pytest.raises(
        ValueError, match="overrides _create_param_lr, which a fused step never calls"
    ):
        type("Own", (AdamWCustom,), {"_create_param_lr": print})(parameters=[parameter(WEIGHT)])


@needs_paddle(3, 0)
@pytest.mark.parametrize("way", ["step", "minimize"])
def test_a_train_step_under_to_static_gives_the_eager_losses(way):
    def losses(convert):
        model = Net()
        optimizer = AdamWCustom(0.01, parameters=model.parameters())

        def train_step(x):
            loss = (model(x) - 0.5).square().mean()
            loss.backward()
            optimizer.step() if way == "step" else optimizer.minimize(loss)
            optimizer.clear_grad()
            return loss

        converted = convert(train_step)
        return [converted(paddle.ones([2, 6])).item() for _ in range(3)]

    eager = losses(lambda function: function)
    assert losses(paddle.jit.to_static) == pytest.approx(eager, rel=1e-5) and eager[2] < eager[0]


def test_the_norm_after_a_clip_of_ones_own_is_not_reported():
    clip = type("Own", (paddle.nn.ClipGradByGlobalNorm,), {})(1.0)
    optimizer = AdamWCustom(
        parameters=[param := parameter([0, 0])], grad_clip=clip, skip_nonfinite=True
    )
    step_with(optimizer, [param], [[30, 40]])
    assert optimizer.last_step.grad_norm is None


def test_threads_step_one_after_the_other():
    param = parameter(np.zeros(2**20))
    optimizer, param.grad = Momentum(1.0, 0.0, [param]), paddle.ones([2**20])
    with ThreadPoolExecutor(4) as pool:
        for each in [pool.submit(optimizer.step) for _ in range(200)]:
            each.result()
    assert (values(param) == -200).all()


def interrupted(work, line):
    """Whether Ctrl-C came, at that line of those that the package runs."""
    with interrupted_at(line, lambda: signal.raise_signal(signal.SIGINT)) as outcome:
        work()
    return outcome.was_reached


def test_after_ctrl_c_in_a_step_the_next_one_works():
    def started():
        optimizer = AdamWMini(0.1, parameters=[param := parameter(WEIGHT, "bfloat16")])
        step_with(optimizer, [param], GRADS)
        optimizer._beta1, optimizer._master_format = 0.5, "split32"
        return param, optimizer

    param, optimizer = started()
    expected = {}
    for count in (2, 3):
        optimizer.step()
        expected[count] = stored_state(optimizer, [param])
    for line in itertools.count(0, 3):
        param, optimizer = started()
        if not interrupted(optimizer.step, line):
            break
        optimizer.step()
        found = stored_state(optimizer, [param])
        cases.assert_same_bits(found, expected[found[0]["step"].item()])
    assert line > 300


def test_a_load_that_ctrl_c_ends_has_loaded_all_or_nothing():
    def started(rate, steps):
        params = [parameter(WEIGHT), parameter(WEIGHT)]
        optimizer = AdamWCustom(rate, parameters=list(zip("ab", params)))
        for _ in range(steps):
            step_with(optimizer, params, GRADS)
        return optimizer, params

    def facts(optimizer, params):
        states = stored_state(optimizer, params)
        return optimizer.get_lr(), [(s["step"].item(), s["moment1"].tobytes()) for s in states]

    saved, outcomes = started(0.1, 2), set()
    saved[0].set_lr(0.5)
    state, both = saved[0].state_dict(), [facts(*started(0.1, 1)), facts(*saved)]
    for line in itertools.count(0, 7):
        optimizer, params = started(0.1, 1)
        if not interrupted(lambda: optimizer.set_state_dict(state), line):  # noqa: B023
            break
        outcomes.add(both.index(facts(optimizer, params)))
    assert outcomes == {0, 1}


def test_an_added_group_is_checked_like_the_constructors():
    optimizer = AdamWCustom(parameters=[parameter(WEIGHT)], multi_precision=False)
    with pytest.raises(ValueError, match="needs multi_precision=True"):
        optimizer._add_param_group({"params": [parameter(WEIGHT)], "master_format": "split32"})
    assert len(optimizer._parameter_list) == 1


def test_always_adapt_may_be_assigned_as_in_stock():
    spared = {"exclude_from_weight_decay_fn": lambda _: True}
    optimizer = Lamb(0.01, parameters=[param := parameter(WEIGHT)], **spared)
    optimizer.always_adapt = True
    step_with(optimizer, [param], GRADS)
    np.testing.assert_array_equal(
        values(param), after(Lamb, GRADS[:1], always_adapt=True, **spared)
    )


@every_optimizer
def test_errors_name_the_users_class_and_the_cause(cls):
    with pytest.raises(TypeError, match=rf"^({cls.__name__}\.)?__init__.* 'lr'"):
        cls(lr=0.1)
    param = wrap(paddle.ones([2], "complex64"))
    with pytest.raises(ValueError, match="complex64 weights cannot be trained: only real"):
        step_with(cls(parameters=[param]), [param], [[1, 1]])


@pytest.mark.parametrize("option", ["beta1", "beta2", "epsilon"])
def test_a_graphs_variable_as_an_option_is_refused_by_name(option):
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            variable = paddle.full([1], 0.5)
            with pytest.raises(ValueError, match=f"{option} must be a number"):
                AdamWCustom(**{option: variable})
    finally:
        paddle.disable_static()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**64) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=7) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=7,
)
FIELDS = ["version", "rule", "position", "shape", "rate", "blocks", "beta2", "noise_key", "entries"]
OPTIONS = st.sampled_from(
    ["beta1", "beta2", "epsilon", "weight_decay", "learning_rate", "maximize"]
)
MUTATIONS = st.one_of(
    st.tuples(st.just("option"), OPTIONS, st.floats(0.01, 0.99) | JSON),
    st.tuples(st.just("groups"), st.sampled_from(sorted(EDITS)), st.none()),
    st.tuples(st.just("record"), st.sampled_from(FIELDS), JSON | st.just(KeyError)),
)


@settings(max_examples=250)
@given(st.lists(MUTATIONS, min_size=1, max_size=4))
def test_mutations_give_the_right_result_or_a_clear_error(mutations):
    params, optimizer = grouped()
    expected = [reference.Parameter(WEIGHT.astype("float32")) for _ in params]

    def step_reference():
        for group, own in zip(optimizer._param_groups, (slice(2), slice(2, 3))):
            options = {
                key: float(group[key] or 0) for key in ("beta1", "beta2", "epsilon", "weight_decay")
            }
            options["learning_rate"] = optimizer.get_lr() * group.get("learning_rate", 1)
            options = reference.Options(maximize=group.get("maximize", False), **options)
            reference.step("adamw", expected[own], GRADS[own].astype("float64"), options)

    step_reference()
    for kind, key, value in mutations:
        before, state = stored_state(optimizer, params), optimizer.state_dict()
        groups = [{**group, "params": list(group["params"])} for group in optimizer._param_groups]
        try:
            if kind == "option":
                optimizer._param_groups[0][key] = value
            elif kind == "groups":
                EDITS[key](optimizer)
            else:
                name = f"{params[1].name}_record_0"
                record = {**json.loads(state[name].numpy().tobytes()), key: value}
                text = json.dumps({k: v for k, v in record.items() if v is not KeyError})
                optimizer.set_state_dict({**state, name: np.frombuffer(text.encode(), "uint8")})
            step_with(optimizer, params, GRADS)
        except (TypeError, ValueError) as error:
            assert key in str(error) or kind == "groups" or "checkpoint" in str(error)
            optimizer._param_groups = groups
            cases.assert_same_bits(before, stored_state(optimizer, params))
            step_with(optimizer, params, GRADS)
        step_reference()
        for param, wanted in zip(params, expected):
            if np.abs(wanted.w).max() > 1e6:  # beyond this, float32 cannot follow the reference
                return
            np.testing.assert_allclose(values(param), wanted.w, atol=1e-5 * np.abs(wanted.w).max())
