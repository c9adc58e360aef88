"""Seeded random programs around an EMA, against NumPy. EMA_PROGRAMS sets their number."""

import contextlib
import io
import os
import signal

import numpy as np
import paddle
import pytest
from interrupting import interrupted_at

from paddle_opt_ext import EMA, SGD

RATE = 0.25
SHAPES = {"weight": [2, 3], "bias": [3], "statistic": [2]}


def send_interrupt():
    signal.raise_signal(signal.SIGINT)


class Reference:
    """The weights and their averages in float64. A weight that was never trained has none."""

    def __init__(self, weights):
        self.weights, self.averages, self.updates = weights, None, 0

    def update(self, decay, frozen):
        averages = dict(self.averages or {})
        for key, weight in self.weights.items():
            if key not in averages and key in frozen:
                continue
            if key not in averages or decay == 0 or key == "count":
                averages[key] = weight
            elif decay < 1:
                with np.errstate(invalid="ignore"):
                    averages[key] = decay * averages[key] + (1 - decay) * weight
        self.averages = averages
        self.updates += 1

    def shown(self):
        return self.weights | (self.averages or {})


def matches(tensors, expected):
    return tensors.keys() == expected.keys() and all(
        np.allclose(tensors[key].numpy(), expected[key], rtol=1e-5, atol=1e-5, equal_nan=True)
        for key in expected
    )


class Program:
    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.model = model = paddle.nn.Linear(2, 3)
        model.register_buffer("statistic", paddle.zeros([2]))
        model.register_buffer("count", paddle.zeros([1], "int64"))
        self.optimizer = random.choice([SGD, paddle.optimizer.SGD])(RATE, model.parameters())
        self.stepped = set()
        for param in model.parameters():
            param.stop_gradient = bool(random.integers(2))
        self.decays = random.choice([0, 0.3, 0.9, 1], size=random.choice([1, 5])).tolist()
        self.new_average()
        self.reference = Reference({})
        self.load_weights()
        self.save()

    def decay_after(self, updates):
        return self.decays[updates % len(self.decays)]

    def new_average(self):
        decay = self.decay_after if len(self.decays) > 1 else self.decays[0]
        self.ema = EMA(self.model, decay, optimizer=self.random.choice([None, self.optimizer]))
        self.unsettled = set()

    def perhaps_interrupted(self, lines, only_in=""):
        line = self.random.integers(lines) if self.random.random() < 0.5 else -1
        return interrupted_at(line, send_interrupt, only_in)

    def frozen(self):
        idle = {key for key, param in self.model.named_parameters() if param.stop_gradient}
        return idle - self.stepped

    def holds(self, reference):
        state = self.ema.state_dict()
        return state["updates"] == reference.updates and matches(
            state["averages"], reference.shown()
        )

    # The actions.

    def load_weights(self):
        weights = {key: self.random.standard_normal(shape) for key, shape in SHAPES.items()}
        weights["statistic"][0] = self.random.choice([1, 1, np.inf, -np.inf])
        weights = {key: value.astype("float32") for key, value in weights.items()}
        weights["count"] = self.random.integers(9, size=1)
        self.model.set_state_dict(weights)
        self.reference.weights = weights

    def freeze_or_thaw(self):
        param = self.model.parameters()[self.random.integers(2)]
        param.stop_gradient = not param.stop_gradient

    def step(self):
        weights = dict(self.reference.weights)
        for key, param in self.model.named_parameters():
            if not param.stop_gradient:
                grad = self.random.standard_normal(param.shape).astype("float32")
                (param * paddle.to_tensor(grad)).sum().backward()
                weights[key] = weights[key] - RATE * grad.astype("float64")
                self.stepped.add(key)
        self.optimizer.step()
        self.optimizer.clear_grad(set_to_zero=False)
        self.model.count = self.model.count + 1
        self.reference.weights = weights | {"count": weights["count"] + 1}

    def update(self):
        with self.perhaps_interrupted(400) as outcome:
            self.ema.update()
        if outcome.error is None or self.ema.updates != self.reference.updates:
            self.settle()
            self.reference.update(self.decay_after(self.reference.updates), self.frozen())

    def settle(self):
        """Drops the loaded averages of frozen weights that equal those weights."""
        for key in self.unsettled:
            if np.array_equal(self.saved_bits[key], self.model.state_dict()[key].numpy()):
                self.reference.averages.pop(key, None)
        self.unsettled = set()

    def copy_to_model(self):
        interruption = self.perhaps_interrupted(300)
        if self.random.random() < 0.4:
            interruption = self.perhaps_interrupted(12, only_in="fill")
        with interruption as outcome:
            self.ema.copy_to_model()
        if outcome.error is None or matches(self.model.state_dict(), self.reference.shown()):
            self.reference.weights = self.reference.shown()

    def evaluate(self):
        raises = self.random.random() < 0.3
        interruption = self.perhaps_interrupted(700)
        if not raises and self.random.random() < 0.4:
            interruption = self.perhaps_interrupted(30, only_in="restore")
        with contextlib.suppress(KeyError), interruption, self.ema.applied():
            assert matches(self.model.state_dict(), self.reference.shown())
            self.model.statistic = self.model.statistic + 1
            self.model.count.set_value(np.array([-1]))
            self.model.weight.set_value(self.model.weight + 1)
            refused = [self.ema.update, lambda: self.model.set_state_dict({})]
            with pytest.raises(RuntimeError, match="inside applied"):
                self.random.choice(refused)()
            if raises:
                raise KeyError

    def save(self):
        self.file = io.BytesIO()
        is_whole = bool(self.random.integers(2))
        paddle.save(self.ema.state_dict(include_frozen=is_whole), self.file)
        averages = self.reference.averages
        self.were_frozen = self.reference.weights.keys() - (averages or {}).keys()
        if averages is not None and is_whole:
            averages = self.reference.shown()
        self.saved = None if averages is None else dict(averages), self.reference.updates

    def load(self):
        if self.random.random() < 0.5:
            self.new_average()
            self.reference = Reference(self.reference.weights)
        self.file.seek(0)
        state = paddle.load(self.file, return_numpy=bool(self.random.integers(2)))
        interruption = self.perhaps_interrupted(400)
        if self.random.random() < 0.3:
            interruption = self.perhaps_interrupted(20, only_in="fill")
        before = self.ema._averages
        with interruption:
            self.ema.set_state_dict(state)
        loaded = Reference(self.reference.weights)
        averages, loaded.updates = self.saved
        loaded.averages = None if averages is None else dict(averages)
        if self.ema._averages is not before:  # the values alone may not tell
            self.reference = loaded
            self.saved_bits = {key: np.array(each) for key, each in state["averages"].items()}
            doubtful = (self.frozen() | self.were_frozen) & (averages or {}).keys()
            self.unsettled = doubtful
            self.settle()
            self.unsettled = doubtful & (loaded.averages or {}).keys()

    def look(self):
        assert self.holds(self.reference)


ACTIONS = """
    load_weights freeze_or_thaw freeze_or_thaw step step update update update
    evaluate copy_to_model save load look
"""


@pytest.mark.parametrize("seed", range(int(os.environ.get("EMA_PROGRAMS", 40))))
def test_a_random_program_gives_numpys_averages(seed):
    program = Program(seed)
    actions = [*program.random.choice(ACTIONS.split(), 20), "look"]
    for number, action in enumerate(actions):
        getattr(program, action)()
        is_intact = matches(program.model.state_dict(), program.reference.weights)
        assert is_intact, actions[: number + 1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
