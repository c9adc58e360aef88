"""RMSProp holds a buffer for its momentum only if it has had one."""

from pathlib import Path

import cases
import paddle
import pytest
from fixtures import write
from fixtures import write_0_3_0 as release
from helpers import Net, assert_same_weights, every_backend, needs_paddle, stored_state, train

from paddle_opt_ext import RMSProp, install

RELEASE = Path(release.__file__).parent / "0.3.0"


def started(steps, cls=RMSProp, **options):
    with paddle.utils.unique_name.guard():
        model = Net()
        optimizer = cls(0.001, parameters=model.parameters(), **options)
        train(model, optimizer, range(steps))
    return model, optimizer


@pytest.mark.parametrize(("momentum", "buffers"), [(0.0, 1), (0.5, 2)])
def test_it_holds_only_the_buffers_that_it_needs(momentum, buffers):
    model, optimizer = started(1, momentum=momentum)
    size = sum(param.numel().item() for param in model.parameters())
    held = optimizer.memory_summary()
    assert held["mean_square"] + held["momentum"] == 4 * buffers * size


@every_backend
def test_a_momentum_that_is_turned_off_and_on_again_follows_stock(backend):
    runs = (
        started(2, momentum=0.9, backend=backend),
        started(2, paddle.optimizer.RMSProp, momentum=0.9),
    )
    for model, optimizer in runs:
        for step, momentum in enumerate([0.0, 0.0, 0.9, 0.9]):
            optimizer._momentum = momentum
            train(model, optimizer, [step])
    assert_same_weights(runs[0][0], runs[1][0], atol=1e-6)


@every_backend
def test_a_momentum_that_is_turned_on_later_is_refused(backend):
    model, optimizer = started(2, backend=backend)
    optimizer._momentum = 0.9
    with pytest.raises(ValueError, match="Begin the run with a momentum above 0"):
        train(model, optimizer, [2])
    assert_same_weights(model, started(2, backend=backend)[0])


def test_under_the_plain_launcher_a_later_momentum_and_the_keys_are_stocks():
    with install():
        ours = started(2, paddle.optimizer.RMSProp)
    stock = started(2, paddle.optimizer.RMSProp)
    assert ours[1].state_dict().keys() == stock[1].state_dict().keys()
    for model, optimizer in (ours, stock):
        optimizer._momentum = 0.9
        train(model, optimizer, [2, 3])
    assert isinstance(ours[1], RMSProp)
    assert_same_weights(ours[0], stock[0], atol=1e-6)


def test_a_momentum_may_be_set_between_a_first_save_and_the_first_step():
    model, optimizer = started(0)
    optimizer.state_dict()  # which creates the state
    optimizer._momentum = 0.9
    train(model, optimizer, range(3))
    assert_same_weights(model, started(3, momentum=0.9)[0])


def test_a_checkpoint_without_a_momentum_is_not_resumed_with_one():
    with pytest.raises(ValueError, match="state with momentum"):
        started(0, momentum=0.9)[1].set_state_dict(started(1)[1].state_dict())


def test_a_launcher_with_options_holds_none_and_saves_stocks_keys_too():
    with install(skip_nonfinite=True):
        ours = started(1, paddle.optimizer.RMSProp)[1]
    assert ours.memory_summary()["momentum"] == 0
    assert ours.state_dict().keys() >= started(1, paddle.optimizer.RMSProp)[1].state_dict().keys()


@pytest.mark.parametrize("run", ["RMSProp-plain", "RMSProp-compact"])
@pytest.mark.parametrize("form", ["state.pdopt", pytest.param("flex", marks=needs_paddle(3, 3))])
def test_a_released_buffer_that_is_not_needed_is_left_behind(run, form):
    """That release saved one with any momentum."""
    results = []
    for momentum in (0.0, 0.5):
        with release.surroundings(run):
            model, optimizer = release.build(run)
        model.set_state_dict(paddle.load(str(RELEASE / run / "model.pdparams"), return_numpy=True))
        optimizer._momentum, path = momentum, str(RELEASE / run / form)
        if form == "flex":
            entries = optimizer.sharded_state_dict(write.sharded(model))
            paddle.distributed.load_state_dict(entries, path)
        else:
            optimizer.set_state_dict(paddle.load(path, return_numpy=True))
        results.append(stored_state(optimizer, model.parameters()))
    without, whole = results
    assert all("momentum" in state for state in whole)
    kept = [{role: s[role] for role in s if not role.startswith("momentum")} for s in whole]
    cases.assert_same_bits(without, kept)
