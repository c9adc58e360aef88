"""What a program does with a launched optimizer's state and names ends as on stock Paddle."""

import copy
import gc
import pickle
import weakref

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import second_device
from fixtures.write import sharded
from helpers import Net, assert_same_weights, loss_of, needs_paddle, scaler_on_cpu, train
from op_counts import ops_issued_by
from programs import NAMES, through_a_file

from paddle_opt_ext import install, step_in_backward
from paddle_opt_ext.checkpoint.read import Saved
from paddle_opt_ext.optimizers.base import core_of

pytestmark = pytest.mark.filterwarnings("ignore:The input state dict is empty")
every_name = pytest.mark.parametrize("name", NAMES)
every_name_with_state = pytest.mark.parametrize("name", [n for n in NAMES if n != "SGD"])


@pytest.fixture(autouse=True)
def names_go_on_afterwards():
    with paddle.utils.unique_name.guard():
        yield


def options_for(name):
    return {} if name in ("Momentum", "SGD") else {"epsilon": 1e-3}


def build(name, in_groups=False, **options):
    """With `in_groups`, the last layer is left for `add_group`."""
    paddle.utils.unique_name.switch()  # as in a new process
    model = Net()
    params = [{"params": model.parameters()[:4]}] if in_groups else model.parameters()
    cls = getattr(paddle.optimizer, name)
    return model, cls(0.05, parameters=params, **options_for(name), **options)


def add_group(model, optimizer):
    group = {"params": model.parameters()[4:], "weight_decay": 0.0, "grad_clip": None}
    optimizer._add_param_group(group)


def rename(model):
    for name, param in model.named_parameters():
        param.name = name


def assert_as_stock(program, stays_ours=True):
    """The program returns a model, its optimizer, and a state dict."""
    expected, _, stocks_state = program()
    with install():
        model, optimizer, state = program()
    assert (core_of(optimizer) is not None) == stays_ours
    assert sorted(state) == sorted(stocks_state)
    for key, tensor in state.items():
        np.testing.assert_allclose(tensor, stocks_state[key], rtol=1e-4, atol=1e-6, err_msg=key)
    assert_same_weights(model, expected, atol=1e-5)


# A state dict that is kept.


@every_name
def test_a_state_dict_that_is_saved_many_steps_later_resumes_as_stocks(name):
    def program():
        model, optimizer = build(name)
        train(model, optimizer, [0])
        kept = optimizer.state_dict()
        train(model, optimizer, range(1, 30))
        saved, weights = through_a_file(kept), model.state_dict()
        model, optimizer = build(name)
        model.set_state_dict(weights)
        optimizer.set_state_dict(saved)
        train(model, optimizer, [30])
        return model, optimizer, saved

    assert_as_stock(program)


def freezes_a_layer(model, optimizer):
    model.first.weight.stop_gradient = True


def loads(model, optimizer):
    saved = through_a_file(optimizer.state_dict())
    train(model, optimizer, [8, 9])
    optimizer.set_state_dict(saved)


def skips_a_step(model, optimizer):
    loss_of(model, 0).backward()
    model.first.bias.grad.detach().fill_(np.inf)
    scaler_on_cpu(paddle.amp.GradScaler, 1.0).step(optimizer)
    optimizer.clear_grad()
    optimizer._set_auxiliary_var("found_inf", False)


def steps_in_backward(model, optimizer):
    if core_of(optimizer) is None:
        train(model, optimizer, [7])
        return
    gc.collect()  # no scaler of another test may be alive
    with step_in_backward(optimizer):
        loss_of(model, 7).backward()


@every_name_with_state
@pytest.mark.filterwarnings("ignore:paddle_opt_ext leaves")
@pytest.mark.parametrize(
    "event", [freezes_a_layer, loads, skips_a_step, steps_in_backward, add_group]
)
def test_a_kept_state_dict_follows_through(name, event):
    def program():
        model, optimizer = build(name, in_groups=event is add_group)
        train(model, optimizer, [0])
        kept = optimizer.state_dict()
        train(model, optimizer, [1])
        event(model, optimizer)
        train(model, optimizer, [2, 3])
        return model, optimizer, kept

    assert_as_stock(program, stays_ours=event is not add_group)


@needs_paddle(3, 3)
@pytest.mark.filterwarnings("ignore:paddle_opt_ext leaves")
@pytest.mark.parametrize("name", ["AdamW", "RMSProp"])
def test_stock_takes_over_state_that_is_on_a_mesh(name, device):
    paddle.set_device("cpu")  # Paddle cannot read a DistTensor from the simulated device

    def program():
        paddle.utils.unique_name.switch()
        model = Net()
        dist.shard_layer(model, dist.ProcessMesh([0], dim_names=["x"]))
        cls = getattr(paddle.optimizer, name)
        optimizer = cls(0.05, parameters=model.parameters(), **options_for(name))
        train(model, optimizer, [0])
        kept = optimizer.state_dict()
        assert optimizer._accumulators
        train(model, optimizer, [1, 2])
        return model, optimizer, kept

    assert_as_stock(program, stays_ours=False)


def test_views_of_a_state_dict_follow_too():
    def program():
        model, optimizer = build("AdamW")
        train(model, optimizer, [0])
        views = {key: tensor.detach() for key, tensor in optimizer.state_dict().items()}
        train(model, optimizer, range(1, 4))
        return model, optimizer, views

    assert_as_stock(program)


@every_name_with_state
def test_a_kept_state_dict_can_be_filled_steps_later(name):
    def program():
        model, optimizer = build(name)
        train(model, optimizer, [0])
        kept = optimizer.state_dict()
        saved = through_a_file(kept)
        train(model, optimizer, range(1, 4))
        for key, tensor in saved.items():
            paddle.assign(tensor, kept[key])
        train(model, optimizer, [4, 5])
        return model, optimizer, kept

    assert_as_stock(program)


@needs_paddle(3, 0)  # before, it is empty
@every_name_with_state
def test_a_state_dict_from_between_a_load_and_the_first_step_stays_as_loaded(name):
    def program():
        model, optimizer = build(name)
        train(model, optimizer, [0])
        saved = through_a_file(optimizer.state_dict())
        model, optimizer = build(name)
        optimizer.set_state_dict(saved)
        kept = optimizer.state_dict()
        train(model, optimizer, [1, 2])
        return model, optimizer, kept

    assert_as_stock(program)


@pytest.mark.device
def test_following_a_kept_state_dict_takes_no_op_and_no_wait():
    with install():
        model, optimizer = build("AdamW")
    loss_of(model, 0).backward()
    optimizer.step()
    plain = ops_issued_by(optimizer.step)
    kept = optimizer.state_dict()
    assert ops_issued_by(optimizer.step) == plain
    with second_device.counting() as counts:
        optimizer.step()
    assert counts.waits == 0
    assert kept["linear_0.w_0_beta1_pow_acc_0"].item() == pytest.approx(0.9**5)


@pytest.mark.device
def test_a_state_dict_that_was_dropped_costs_a_scalers_step_nothing():
    with install():
        model, optimizer = build("AdamW")
    loss_of(model, 0).backward()
    optimizer._set_auxiliary_var("found_inf", paddle.zeros([1], "bool"))
    optimizer.step()
    plain = ops_issued_by(optimizer.step)
    optimizer.state_dict()
    assert ops_issued_by(optimizer.step) == plain


def test_a_load_frees_state_that_is_still_zeros_before_it_makes_the_new(monkeypatch):
    train(*(source := build("AdamW")), [0])
    with install():
        model, optimizer = build("AdamW")
    optimizer._create_accumulators(None, model.parameters())  # as the Trainers do
    zeros = weakref.ref(optimizer.state_dict()["linear_0.w_0_moment1_0"])
    were_alive, convert = [zeros() is not None], Saved.tensor

    def watched(*arguments, **keywords):
        were_alive.append(zeros() is not None)
        return convert(*arguments, **keywords)

    monkeypatch.setattr(Saved, "tensor", watched)
    optimizer.set_state_dict(source[1].state_dict())
    assert were_alive[:2] == [True, False]


def test_deleting_an_optimizer_frees_its_parts_at_once():
    with install():
        model, optimizer = build("AdamW")
    train(model, optimizer, [0])
    optimizer.state_dict()
    parts = weakref.ref(core_of(optimizer))
    del optimizer.clear_gradients, optimizer  # the first is a cycle of stock's own
    assert parts() is None


@pytest.mark.filterwarnings("ignore:paddle_opt_ext leaves")
@every_name_with_state
def test_a_program_that_edits_the_accumulators_finds_stocks(name):
    def program():
        model, optimizer = build(name)
        train(model, optimizer, range(2))
        for tensors in optimizer._accumulators.values():
            for tensor in tensors.values():
                tensor.scale_(0.5)
        train(model, optimizer, [2])
        return model, optimizer, optimizer.state_dict()

    assert_as_stock(program, stays_ours=name == "Momentum")


# Names.


def decay_by_name(name):
    function = {"apply_decay_param_fun": lambda name: name.endswith(".weight"), "weight_decay": 0.9}
    return function if name == "AdamW" else {}


@every_name
@pytest.mark.parametrize("resumes", [False, True])
def test_parameters_that_are_renamed_go_by_their_new_names(name, resumes):
    def start():
        model, optimizer = build(name, **decay_by_name(name))
        rename(model)
        return model, optimizer

    def program():
        model, optimizer = start()
        train(model, optimizer, range(2))
        if resumes:
            saved = through_a_file(optimizer.state_dict())
            model, optimizer = start()
            optimizer.set_state_dict(saved)
            train(model, optimizer, [2])
        return model, optimizer, optimizer.state_dict()

    assert_as_stock(program)


@every_name
def test_a_parameter_that_is_renamed_after_a_step_keeps_its_state(name):
    """Stock silently starts it afresh, so the reference has had the new names all along."""
    decayed = set()
    options = {"apply_decay_param_fun": decayed.__contains__, "weight_decay": 0.9}
    options = options if name == "AdamW" else {}

    def program():
        model, optimizer = build(name, **options)
        decayed.clear()
        if core_of(optimizer) is None:
            rename(model)
        train(model, optimizer, range(2))
        rename(model)
        decayed.add("first.weight")
        train(model, optimizer, [2])
        return model, optimizer, optimizer.state_dict()

    assert_as_stock(program)


@pytest.mark.parametrize("rule", ["mini", "muon"])
def test_with_options_renamed_parameters_keep_their_rule_and_decay_by_their_new_names(rule):
    def trained(renames_first):
        model = Net()
        if renames_first:
            rename(model)
        with install(**{rule: True}):
            arguments = {"parameters": model.parameters(), **decay_by_name("AdamW")}
            optimizer = paddle.optimizer.AdamW(0.05, **arguments)
        rename(model)
        train(model, optimizer, range(2))
        return model, sorted(optimizer.state_dict())

    (model, keys), (expected, expected_keys) = trained(False), trained(True)
    assert keys == expected_keys
    assert_same_weights(model, expected)


@pytest.mark.filterwarnings("ignore:paddle_opt_ext leaves")
@every_name
@pytest.mark.parametrize("adds_group", [False, True])
def test_a_deep_copy_goes_by_the_names_of_its_own_parameters(name, adds_group):
    def program():
        model, optimizer = copy.deepcopy(build(name, in_groups=True))
        train(model, optimizer, range(2))
        if adds_group:
            add_group(model, optimizer)
        train(model, optimizer, [2])
        return model, optimizer, optimizer.state_dict()

    assert_as_stock(program, stays_ours=not adds_group)


@needs_paddle(3, 3)
@pytest.mark.filterwarnings("ignore:paddle_opt_ext leaves")
def test_a_pickle_that_is_handed_to_stock_keeps_its_state():
    def program():
        model, optimizer = build("AdamW")
        train(model, optimizer, range(2))
        if core_of(optimizer):  # stock cannot be pickled
            model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
        optimizer._beta1 = 0.5
        train(model, optimizer, [2])
        return model, optimizer, optimizer.state_dict()

    assert_as_stock(program, stays_ours=False)


# Starting afresh.


@every_name
def test_calling_the_constructor_again_starts_afresh(name):
    def program():
        model, optimizer = build(name)
        train(model, optimizer, range(2))
        optimizer.__init__(0.02, parameters=model.parameters()[2:], **options_for(name))
        train(model, optimizer, [2, 3])
        return model, optimizer, optimizer.state_dict()

    assert_as_stock(program)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_calling_the_constructor_again_keeps_the_options(name):
    model = Net()
    with install(moment_format="bfloat16"):
        optimizer = getattr(paddle.optimizer, name)(parameters=model.parameters())
        train(model, optimizer, [0])
        optimizer.__init__(parameters=model.parameters())
    assert optimizer.memory_summary()["moment1"] == 0
    train(model, optimizer, [1])
    assert optimizer.memory_summary()["moment1"] == 2 * 806


def test_calling_the_constructor_again_is_refused_where_the_options_would_be_lost():
    params = Net().parameters()
    with install(moment_format="bfloat16"):
        optimizer = paddle.optimizer.AdamW(parameters=params)
    with pytest.raises(ValueError, match="would lose its options"):
        optimizer.__init__(parameters=params)


@every_name
@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}])
def test_an_empty_checkpoint_after_a_full_one_starts_afresh(name, options):
    def program():
        train(*(first := build(name)), range(2))
        model, optimizer = build(name)
        optimizer.set_state_dict(first[1].state_dict())
        optimizer.set_state_dict({})
        train(model, optimizer, [2])
        return model, optimizer

    with install(**options):
        model, optimizer = program()
    assert core_of(optimizer)
    assert_same_weights(model, program()[0], atol=3e-6)


@pytest.mark.filterwarnings("ignore:paddle_opt_ext leaves")
@every_name_with_state
def test_an_empty_checkpoint_after_a_step_raises_as_stock_does(name):
    def program():
        train(*(run := build(name)), [0])
        run[1].set_state_dict({})

    with pytest.raises(AssertionError, match="not found"):
        program()
    with pytest.raises(AssertionError, match="not found"), install():
        program()
    with pytest.raises(ValueError, match="checkpoint is empty"), install(skip_nonfinite=True):
        program()


# Rates.


@every_name
def test_the_rate_of_paddles_callback_for_plateaus_is_followed(name):
    """Stock goes on with a tensor of the first rate, so the reference is told by `set_lr`."""

    def program():
        model, optimizer = build(name)
        train(model, optimizer, [0])
        callback = paddle.callbacks.ReduceLROnPlateau(patience=0, verbose=0)
        callback.set_model(paddle.Model(model))
        callback.model._optimizer = optimizer
        for loss in (1.0, 2.0):
            callback.on_eval_end({"loss": loss})
        assert optimizer.get_lr() == pytest.approx(0.005)
        if core_of(optimizer) is None:
            optimizer.set_lr(0.005)
        train(model, optimizer, [1])
        return model, optimizer, optimizer.state_dict()

    assert_as_stock(program)


@needs_paddle(3, 3)
def test_options_are_still_followed_after_a_flex_load_was_refused(tmp_path):
    def load_a_spoilt_folder(model, optimizer):
        entries = optimizer.sharded_state_dict(sharded(model))
        second_moment = next(each for key, each in entries.items() if "moment2" in key)
        second_moment.local_tensor.fill_(-1.0)
        dist.save_state_dict(entries, str(tmp_path))
        dist.load_state_dict(optimizer.sharded_state_dict(sharded(model)), str(tmp_path))
        with pytest.raises(ValueError, match="moment2"):
            optimizer.step()

    def trained(mishap):
        model, optimizer = build("AdamW")
        train(model, optimizer, range(2))
        saved = through_a_file(optimizer.state_dict())
        mishap(model, optimizer)
        optimizer.set_state_dict(saved)
        optimizer._weight_decay = 2.0
        train(model, optimizer, [2])
        return model

    expected = trained(lambda *_: None)
    with install():
        assert_same_weights(trained(load_a_spoilt_folder), expected, atol=1e-5)
