"""What a program may do inside `EMA.applied()`, and what an interrupt leaves."""

import copy
import itertools
import pickle
import signal
import threading

import numpy as np
import paddle
import pytest
from helpers import Net, every_optimizer, loss_of, needs_paddle, train, values
from interrupting import interrupted_at

from paddle_opt_ext import EMA, SGD, AdamWCustom, functional, step_in_backward


def trained(cls=AdamWCustom, dtype="float32", **options):
    """Returns a model, its optimizer, and an average that differs from the weights."""
    model = Net(dtype)
    optimizer, ema = cls(0.1, parameters=model.parameters(), **options), EMA(model, 0.5)
    for step in range(2):
        train(model, optimizer, [step])
        ema.update()
    return model, optimizer, ema


def contents(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {key: (each.dtype, values(each).tolist()) for key, each in tensors}


def identities(model):
    return [(id(each), each.data_ptr()) for each in model.parameters() + model.buffers()]


class Caching(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.inner = paddle.nn.utils.weight_norm(paddle.nn.Linear(2, 2))
        self.register_buffer("count", paddle.zeros([1]))
        self.register_buffer("cache", paddle.ones([2]), persistable=False)
        self.length = 2

    def forward(self, length):
        self.count = self.count + 1
        if length > self.length:
            self.cache, self.length = paddle.ones([length]), length
        return self.inner(self.cache[:2]).sum() + self.cache[length - 1]


EDITS = {
    "buffers assigned anew": lambda model: model(5),
    "a cache written in place": lambda model: model.cache.set_value(paddle.zeros([2])),
    "a buffer added": lambda model: model.register_buffer("more", paddle.ones([1])),
    "a buffer removed": lambda model: delattr(model, "count"),
    "a layer replaced": lambda model: setattr(model, "inner", paddle.nn.Linear(2, 2)),
    "a hook folded in": lambda model: paddle.nn.utils.remove_weight_norm(model.inner),
    "another dtype": lambda model: model.to(dtype="float16"),
    "memory released": lambda model: model.inner.bias._clear_data(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_model_is_afterwards_as_it_was(edit, device):
    model = Caching()
    ema, optimizer = EMA(model, 0.5), SGD(0.1, parameters=model.parameters())

    def step():
        model(2).backward()
        optimizer.step()
        optimizer.clear_grad()
        ema.update()

    step()
    step()
    kept = model.parameters() + model.buffers()  # so that no other tensor gets their ids
    before = contents(model), identities(model)
    with ema.applied():
        EDITS[edit](model)
    assert (contents(model), identities(model)) == before
    model(5)
    step()
    assert model.count.item() == 4 and model.inner.bias is kept[0]
    np.testing.assert_allclose(model.inner.bias.numpy(), -0.3, rtol=1e-6)


def test_the_mode_and_a_containers_own_notes_outlast_the_block():
    model, _, ema = trained()
    with ema.applied():
        model.eval()
        model.best_loss = 0.5
    assert not model.first.training and model.best_loss == 0.5


def assert_refused_inside(action, model, ema):
    before = contents(model)
    with ema.applied():
        lent = contents(model)
        with pytest.raises(RuntimeError, match="cannot run inside applied"):
            action()
        assert contents(model) == lent != before
    assert contents(model) == before


@every_optimizer
@pytest.mark.parametrize("way", ["step", "minimize", "step_in_backward"])
def test_a_step_is_refused_and_not_counted(cls, way, device):
    (model, optimizer, ema), (twin, twins, _) = trained(cls), trained(cls)

    def step():
        loss = loss_of(model, 2)
        if way == "step_in_backward":
            with step_in_backward(optimizer):
                return loss.backward()
        loss.backward()
        return optimizer.step() if way == "step" else optimizer.minimize(loss)

    assert_refused_inside(step, model, ema)
    optimizer.clear_grad()
    train(model, optimizer, [2])
    train(twin, twins, [2])
    assert contents(model) == contents(twin)


@pytest.mark.parametrize("cls", [paddle.optimizer.AdamW, paddle.optimizer.SGD])
def test_a_step_of_paddles_own_is_refused_too(cls):
    model, optimizer, ema = trained(cls)
    methods = dict(vars(paddle.optimizer.Optimizer)), dict(vars(paddle.nn.Layer))
    loss_of(model, 2).backward()
    assert_refused_inside(optimizer.step, model, ema)
    assert (vars(paddle.optimizer.Optimizer), vars(paddle.nn.Layer)) == methods
    optimizer.step()


def bare_step(model):
    bias = model.first.bias.detach()
    grad, velocity = paddle.ones(bias.shape), paddle.zeros(bias.shape)
    functional.momentum_([bias], [grad], [velocity], [paddle.zeros([1], "int64")])


MISTAKES = {
    "a bare step": lambda model, optimizer, ema: bare_step(model),
    "another average": lambda model, optimizer, ema: EMA(model).update(),
    "loading weights": lambda model, optimizer, ema: model.set_state_dict(Net().state_dict()),
    "loading a layer": lambda model, optimizer, ema: model.first.set_dict({}),
    "loading averages": lambda model, optimizer, ema: ema.set_state_dict(ema.state_dict()),
    "pickling the optimizer": lambda model, optimizer, ema: pickle.dumps(optimizer),
    "copying the average": lambda model, optimizer, ema: copy.deepcopy(ema),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_would_take_the_averages_for_the_weights_is_refused(mistake):
    model, optimizer, ema = trained()
    assert_refused_inside(lambda: MISTAKES[mistake](model, optimizer, ema), model, ema)


@every_optimizer
@pytest.mark.parametrize("call", ["state_dict", "export_float32_state", "set_state_dict"])
def test_masters_are_neither_saved_nor_loaded_beside_the_averages(cls, call):
    model, optimizer, ema = trained(cls, "bfloat16", master_format="split32")
    arguments = [optimizer.export_float32_state()] if call == "set_state_dict" else []
    assert_refused_inside(lambda: getattr(optimizer, call)(*arguments), model, ema)


def test_other_models_go_on_training_and_two_averages_nest():
    (model, optimizer, ema), (other, others, _) = trained(), trained()
    second = EMA(model)
    second.update()
    before, others_before = contents(model), contents(other)
    with ema.applied():
        lent = contents(model)
        train(other, others, [2])
        other.first.set_state_dict(model.first.state_dict())
        assert optimizer.state_dict()
        with second.applied():
            assert contents(model) == before
        assert contents(model) == lent
        with pytest.raises(RuntimeError, match="inside applied"):
            model.set_state_dict({})
    assert contents(model) == before and contents(other) != others_before


@needs_paddle(3, 0)
def test_the_averages_can_be_exported_inside(tmp_path):
    model, optimizer, ema = trained()
    x, path = paddle.ones([1, 6]), str(tmp_path / "model")
    with ema.applied():
        expected, copied = model(x).numpy(), copy.deepcopy(model)
        paddle.save(model.state_dict(), f"{path}.pdparams")
        paddle.jit.save(model, path, input_spec=[paddle.static.InputSpec([1, 6])])
    assert np.abs(model(x).numpy() - expected).max() > 0.01
    train(model, optimizer, [2])
    loaded = Net()
    loaded.set_state_dict(paddle.load(f"{path}.pdparams"))
    for each in (copied, loaded, paddle.jit.load(path)):
        np.testing.assert_allclose(each(x).numpy(), expected, atol=1e-6)


def small():
    model = paddle.nn.Linear(1, 1)
    ema = EMA(model, lambda n: n / (n + 1))
    for value in (1.0, 3.0):
        for param in model.parameters():
            param.set_value(np.full(param.shape, value, "float32"))
        ema.update()
    return model, ema


@pytest.fixture(params=["SIGINT", "SIGTERM"])
def send_signal(request):
    """Both end in KeyboardInterrupt, as they do where a job saves itself before it is stopped."""
    number = getattr(signal, request.param)
    earlier = signal.signal(number, signal.default_int_handler)
    of_ctrl_c = signal.getsignal(signal.SIGINT)
    yield lambda: signal.raise_signal(number)
    assert signal.getsignal(signal.SIGINT) is of_ctrl_c
    assert signal.signal(number, earlier) is signal.default_int_handler


def test_a_signal_at_any_line_of_the_block_leaves_the_weights(send_signal):
    model, ema = small()

    def evaluate():
        with ema.applied():
            assert model.bias.item() == 2

    for line in itertools.count():
        with interrupted_at(line, send_signal) as outcome:
            evaluate()
        assert [param.item() for param in model.parameters()] == [3, 3], line
        assert (outcome.error is not None) == outcome.was_reached, line
        if not outcome.was_reached:
            break
        del outcome
    assert line > 100
    ema.update()


def test_a_signal_at_any_line_of_a_load_leaves_all_or_nothing(send_signal):
    saved = {"weight": np.full([1, 1], 7, "float32"), "bias": np.full([1], 7, "float32")}
    _, ema = small()
    before, seen = copy.deepcopy(ema.state_dict()), set()
    for line in itertools.count():
        with interrupted_at(line, send_signal) as outcome:
            ema.set_state_dict({"averages": saved, "updates": 9})
        if not outcome.was_reached:
            break
        state = ema.state_dict()
        seen.add((state["updates"], *(each.item() for each in state["averages"].values())))
        ema.set_state_dict(before)
        del outcome
    assert seen == {(2, 2, 2), (9, 7, 7)}


def test_the_body_of_the_block_is_interrupted_at_once(send_signal):
    model, ema = small()
    with pytest.raises(KeyboardInterrupt), ema.applied():
        send_signal()
        pytest.fail("the signal was held back")
    assert model.bias.item() == 3


def test_the_block_works_in_a_thread():
    (model, ema), seen = small(), []

    def evaluate():
        with ema.applied():
            seen.append(model.bias.item())

    thread = threading.Thread(target=evaluate)
    thread.start()
    thread.join()
    assert seen == [2] and model.bias.item() == 3
