"""`add_param_group`, on its own, through wrappers and under the launcher."""

import numpy as np
import paddle
import pytest
from helpers import Net, assert_same_weights, every_optimizer, loss_of, train, values
from paddle.distributed.fleet.utils import mix_precision_utils as mix

from paddle_opt_ext import SGD, AdamWCustom, install


def group_of(layer, **options):
    return {"params": layer.parameters(), **options}


def grown(cls):
    """Adds two layers in turn to an optimizer of the first."""
    model = Net()
    optimizer = cls(0.05, parameters=[group_of(model.first)], epsilon=1e-3, beta2=0.875)
    for step, layer in enumerate((model.second, model.third)):
        train(model, optimizer, [step])
        model.clear_gradients()
        add = getattr(optimizer, "add_param_group", optimizer._add_param_group)
        add(group_of(layer, learning_rate=0.5, weight_decay=0.25, beta1=0.5))
    train(model, optimizer, [2, 3])
    return model, optimizer


def test_added_groups_train_as_in_stock_paddle():
    assert_same_weights(grown(AdamWCustom)[0], grown(paddle.optimizer.AdamW)[0], atol=3e-6)


@every_optimizer
@pytest.mark.parametrize("adds_before_the_load", [True, False])
def test_a_run_with_an_added_group_resumes(cls, adds_before_the_load, tmp_path):
    def run(stops):
        def build(model):
            return cls(0.05, parameters=model.parameters()[:4])

        def resumed(model, optimizer, has_group):
            paddle.save(optimizer.state_dict(), str(tmp_path / "state"))
            optimizer = build(model)
            if has_group:
                optimizer.add_param_group(group_of(model.third, learning_rate=0.5))
            optimizer.set_state_dict(paddle.load(str(tmp_path / "state")))
            return optimizer

        model = Net("bfloat16")
        optimizer = build(model)
        train(model, optimizer, [0])
        if stops and not adds_before_the_load:
            optimizer = resumed(model, optimizer, has_group=False)
        optimizer.add_param_group(group_of(model.third, learning_rate=0.5))
        train(model, optimizer, [1])
        if stops and adds_before_the_load:
            optimizer = resumed(model, optimizer, has_group=True)
        train(model, optimizer, [2])
        return model

    assert_same_weights(run(stops=True), run(stops=False))


@pytest.mark.parametrize("has_groups", [False, True])
def test_a_mix_precision_optimizer_steps_and_clears_the_added_group(has_groups):
    model = Net()
    mix.MixPrecisionLayer(model, "bfloat16")
    params = [group_of(model.first)] if has_groups else model.first.parameters()
    optimizer = mix.MixPrecisionOptimizer(SGD(0.5, parameters=params))
    optimizer.add_param_group(group_of(model.third, learning_rate=0.5))
    weight = model.third.weight
    loss_of(model, 0).backward()
    expected = values(weight) - 0.25 * values(weight.main_grad)
    optimizer.step()
    optimizer.clear_grad()
    np.testing.assert_allclose(values(weight), expected, rtol=0, atol=1e-7)
    assert not values(weight.main_grad).any()


def test_under_the_launcher_stock_goes_on_and_takes_further_groups():
    with pytest.warns(UserWarning, match="a group was added"), install():
        model, optimizer = grown(paddle.optimizer.AdamW)
    assert hasattr(optimizer, "add_param_group")
    assert_same_weights(model, grown(paddle.optimizer.AdamW)[0], atol=3e-6)


@pytest.mark.parametrize(
    ("options", "remedy"), [({}, "a list of groups"), ({"mini": True}, "all groups from the start")]
)
def test_where_stock_cannot_go_on_the_launcher_names_the_remedy(options, remedy):
    model = Net()
    params = [group_of(model.first)] if options else model.first.parameters()
    with install(**options):
        optimizer = paddle.optimizer.AdamW(parameters=params)
    with pytest.raises(ValueError, match=remedy):
        optimizer.add_param_group(group_of(model.second))
    train(model, optimizer, [0])
    assert not optimizer.last_step.skipped


def test_a_refused_group_changes_nothing():
    model = Net()
    optimizer = AdamWCustom(parameters=model.first.parameters())
    plan = optimizer.memory_summary(planned=True)
    for group, cause in [
        (model.second.parameters(), "must be a dict, not list"),
        (group_of(model), "more than one group"),
        (group_of(model.second, beta1=2), "beta1"),
    ]:
        with pytest.raises(ValueError, match=cause):
            optimizer.add_param_group(group)
    assert optimizer.memory_summary(planned=True) == plan
