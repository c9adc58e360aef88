"""Random shapes, dtypes, options and sequences of events, against the reference."""

import copy
import dataclasses
import io

import cases
import numpy as np
import paddle
import reference
from helpers import BACKENDS, Runner
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from paddle_opt_ext import set_num_threads

extents = st.sampled_from([1, 2, 3, 7, 8, 31, 32, 33, 130])


@st.composite
def tensors(draw, dtypes):
    shape = tuple(draw(st.lists(extents, max_size=2)))
    kinds = ["element", "tensor", "row", "column"][: 2 + len(shape)]
    return cases.Tensor(
        shape,
        draw(st.sampled_from(kinds)),
        dtype=draw(st.sampled_from(dtypes)),
        grad_dtype=draw(st.sampled_from(cases.DTYPES)),
        grad_scale=draw(st.sampled_from([1e-3, 1.0, 100.0])),
        offset=draw(st.sampled_from([0, 0, 1])) if shape else 0,
    )


@st.composite
def scenarios(draw):
    rule, compact = draw(st.sampled_from((*cases.RULES, "adam"))), draw(st.booleans())
    options = reference.Options(
        beta1=draw(st.sampled_from([0.0, 0.9])),
        beta2=draw(st.sampled_from([0.5, 0.999])),
        epsilon=draw(st.sampled_from([1e-8, 1e-3])),
        weight_decay=draw(st.sampled_from([0.0, 0.1])),
        use_nesterov=draw(st.booleans()),
        amsgrad=rule in ("adam", "adamw", "mini") and draw(st.booleans()),
        caution=draw(st.booleans()),
        maximize=draw(st.booleans()),
        clip=draw(st.sampled_from([(), ("global", 1.0), ("norm", 1.0), ("value", -0.5, 1.0)])),
    )
    if compact:
        options = dataclasses.replace(
            options,
            moment_format=draw(st.sampled_from(["float32", "bfloat16", "int8"])),
            master_format=draw(st.sampled_from(["float32", "split32", "split24", "stochastic"])),
        )
    dtypes = ["float32", "bfloat16"] if compact else cases.DTYPES
    shapes = draw(st.lists(tensors(dtypes), min_size=1, max_size=4))
    return cases.Case(f"random-{draw(st.integers(0, 99))}", tuple(shapes), options), rule


events = st.tuples(
    st.sampled_from(["step", "step", "overflow", "freeze", "no gradient", "resume"]),
    st.integers(0, 3),
)


def resumed_from(runner, build):
    file = io.BytesIO()
    paddle.save([runner.params, runner.optimizer.state_dict()], file)
    file.seek(0)
    (weights, state), fresh = paddle.load(file), build()
    for param, weight, old in zip(fresh.params, weights, runner.params):
        param.set_value(weight)
        param.stop_gradient = old.stop_gradient
    fresh.optimizer.set_state_dict(state)
    return fresh


def any_momentum_cancels(case, rule, expected, grads):
    """Caution asks for the sign of m, which then depends on the precision."""
    after = copy.deepcopy(expected)
    true_grads = [None if grad is None else reference.from_stored(grad) for grad in grads]
    reference.step(rule, after, true_grads, case.options)
    return any(
        (np.abs(new.state[role]) < 1e-6 * np.abs(values)).any()
        for new, old in zip(after, expected)
        for role, values in old.state.items()
        if cases.IS_SIGNED[role]
    )


def a_decay_cancels_a_whole_gradient(case, rule, expected, grads):
    """The gradient's last bit then decides a tiny tensor's moments."""
    exact, nudged = copy.deepcopy(expected), copy.deepcopy(expected)
    true_grads = [None if grad is None else reference.from_stored(grad) for grad in grads]
    reference.step(rule, exact, true_grads, case.options)
    reference.step(rule, nudged, true_grads, case.options, nudge=1e-7)
    return reference.RULES[rule].decay_is_coupled and any(
        reference.norm(other.state[role] - values) > 1e-6 * reference.norm(values)
        for one, other in zip(exact, nudged)
        for role, values in one.state.items()
    )


@settings(max_examples=120)
@given(scenarios(), st.sampled_from(BACKENDS), st.lists(events, min_size=2, max_size=8))
def test_any_history_matches_the_reference_and_an_unbroken_run(scenario, backend, history):
    case, rule = scenario

    def build():
        return Runner(case, rule, backend=backend, skip_nonfinite=True)

    runner, unbroken, expected = build(), build(), cases.expected_parameters(case, rule)
    runner.read(), unbroken.read()
    for step, (event, index) in enumerate(history):
        grads, index = cases.gradients(case, step), index % len(case.tensors)
        set_num_threads(1 + step % 3)
        if event == "resume":
            runner = resumed_from(runner, build)
        elif event == "freeze":
            for each in (runner, unbroken):
                each.params[index].stop_gradient = not each.params[index].stop_gradient
        elif event == "no gradient":
            grads[index] = None
        elif event == "overflow" and not runner.params[index].stop_gradient:
            grads[index] = reference.to_stored(np.full(grads[index].shape, np.inf), "float32")
            runner.step(grads)
            assert runner.optimizer.last_step.skipped
            continue
        unbroken.step(grads)
        grads = [None if p.stop_gradient else g for p, g in zip(runner.params, grads)]
        assume(not case.options.caution or not any_momentum_cancels(case, rule, expected, grads))
        assume(not a_decay_cancels_a_whole_gradient(case, rule, expected, grads))
        cases.check_step(case, rule, runner, expected, grads)
    cases.assert_same_bits(unbroken.read(), runner.read())
