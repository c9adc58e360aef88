"""Random programs with step_in_backward, against stock Paddle's ordinary step or the reference."""

import contextlib
import random
import signal
import sys
import types

import numpy as np
import paddle
import pytest
import reference
from helpers import ALL_CLASSES, BACKENDS, accepted, make_clip, parameter, values
from paddle.distributed.fleet.utils import recompute

from paddle_opt_ext import step_in_backward
from paddle_opt_ext.step import buckets

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WIDTH = 3
STOCK = {
    "adamw": paddle.optimizer.AdamW,
    "adam": paddle.optimizer.Adam,
    "lamb": paddle.optimizer.Lamb,
    "momentum": paddle.optimizer.Momentum,
    "rmsprop": paddle.optimizer.RMSProp,
    "sgd": paddle.optimizer.SGD,
}
OPTIONS = {"epsilon": 1e-3, "weight_decay": 0.1, "lamb_weight_decay": 0.1, "momentum": 0.9}
EVENTS = ["block"] * 3 + ["ordinary", "accumulate", "thaw inside", "set_lr inside"]
EVENTS += ["raise before", "raise in the pass", "raise after", "SIGINT", "SIGINT", "read .grad"]


class Fault(Exception):
    pass


class Model:
    """A chain of layers, each as (weight, bias, how it is recomputed, a weight that it reads)."""

    def __init__(self, layers, seed):
        self.layers, self.params = layers, {}
        draw = np.random.default_rng(seed).standard_normal
        for number in range(len(layers)):
            self.params[f"w{number}"] = parameter(0.7 * draw([WIDTH, WIDTH]))
            self.params[f"b{number}"] = parameter(0.3 * draw([WIDTH]))

    def loss(self, seed, raise_at=None):
        data = np.random.default_rng(seed).standard_normal([4, WIDTH]).astype("float32")
        x = paddle.to_tensor(data, stop_gradient=False)
        for number, (weight, bias, use_reentrant, read) in enumerate(self.layers):

            def layer(x, weight=weight, bias=bias, read=read):
                y = paddle.tanh(x) @ self.params[weight] + self.params[bias]
                return y * (x @ self.params[read].detach()).cos() if read else y

            if use_reentrant is None:
                x = layer(x)
            else:
                x = recompute(layer, x, preserve_rng_state=False, use_reentrant=use_reentrant)
            if number == raise_at:
                x.register_hook(self.fail)
        return (x - 0.5).square().mean()

    @staticmethod
    def fail(grad):
        raise Fault("in the pass")

    def clear(self):
        for param in self.params.values():
            param.clear_gradient(False)


class Reference:
    """Steps parameters by the NumPy reference, for the rules that Paddle lacks."""

    def __init__(self, rule, params, clip):
        self.rule, self.params, self.clip, self.rate = rule, params, clip, 0.02
        partitions = {1: "element", 2: "column"}
        self.held = [reference.Parameter(values(p), partitions[p.ndim]) for p in params]

    def set_lr(self, rate):
        self.rate = rate

    def step(self):
        grads = [None if p.grad is None or p.stop_gradient else values(p.grad) for p in self.params]
        options = reference.Options(self.rate, epsilon=1e-3, clip=self.clip)
        reference.step(self.rule, self.held, grads, options)
        for param, held in zip(self.params, self.held):
            param.set_value(held.w.astype("float32"))


class Program:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        count = draw.randint(2, 4)
        layers = []
        for number in range(count):
            weight = draw.randrange(count) if draw.random() < 0.2 else number
            read = f"w{draw.randrange(count)}" if draw.random() < 0.2 else None
            layers.append(
                (f"w{weight}", f"b{number}", draw.choice([None, None, True, False]), read)
            )
        self.model, self.twin = Model(layers, seed), Model(layers, seed)
        weights = [name for layer in layers for name in (layer[0], layer[3]) if name]
        self.shared = {name for name in weights if weights.count(name) > 1}
        self.rule = draw.choice(list(ALL_CLASSES))
        self.log = [self.rule, layers]
        self._build_optimizers(draw.choice([(), ("norm", 0.2), ("value", -0.05, 0.05)]))

    def _build_optimizers(self, clip):
        cls, params = ALL_CLASSES[self.rule], self.model.params
        options = accepted(cls, **OPTIONS, adam_epsilon=1e-3)
        options["grad_clip"] = make_clip(*clip) if clip else None
        theirs = list(self.twin.params.values())
        if self.rule in STOCK:
            self.oracle = STOCK[self.rule](0.02, parameters=theirs, **options)
        else:
            self.oracle = Reference(self.rule, theirs, clip)
        if self.rule == "mini":
            options["partition"] = lambda name, _: "column" if name[0] == "w" else "element"
        if self.rule == "muon":
            uses = {p.name: types.SimpleNamespace(use_muon=p.ndim == 2) for p in params.values()}
            options |= {"muon_param_info_map": uses, "muon_version": 1, "nesterov": False}
            options |= {"adam_beta1": 0.9, "adam_beta2": 0.999}
        backend = self.random.choice(BACKENDS[:1] * 3 + BACKENDS)
        self.optimizer = cls(0.02, parameters=list(params.items()), backend=backend, **options)

    def run(self):
        """Returns how each iteration ended."""
        endings = []
        for step in range(self.random.randint(2, 5)):
            if self.random.random() < 0.4:
                name = self.random.choice(list(self.model.params))
                self._set_frozen(name, not self.model.params[name].stop_gradient)
            event = self.random.choice(EVENTS)
            self.log.append(event)
            endings.append(self._iterate(event, step))
            if endings[-1] == "stepped too soon":
                break
            self.model.clear()
            self.twin.clear()
            for name, param in self.model.params.items():
                expected = values(self.twin.params[name])
                np.testing.assert_allclose(values(param), expected, 2e-5, 2e-5, err_msg=name)
        return endings

    def _set_frozen(self, name, is_frozen):
        self.log.append((name, "frozen" if is_frozen else "thawed"))
        for model in (self.model, self.twin):
            model.params[name].stop_gradient = is_frozen

    def _iterate(self, event, step):
        model, twin = self.model, self.twin
        if event in ("ordinary", "accumulate"):
            model.loss(100 + step).backward()
            twin.loss(100 + step).backward()
        if event == "ordinary":
            self.optimizer.step()
            self.oracle.step()
            return event

        keeps_shared = self.random.random() < 0.7
        keep = {name for name in model.params if self.random.random() < 0.1}
        keep |= self.shared if keeps_shared else set()
        self.log.append(sorted(keep))
        ending, stepped = self._run_block(
            event, step, [model.params[name] for name in sorted(keep)]
        )
        assert ending != "needs keep" or not keeps_shared
        assert event != "raise before" or not stepped
        if ending != "whole" and stepped & self.shared:  # perhaps with a part of its gradient
            return "stepped too soon"

        twin.loss(step).backward()
        reached = {name for name, param in twin.params.items() if param.grad is not None}
        if ending == "whole" or (ending == "interrupted" and stepped):
            assert stepped == reached
        assert all(model.params[name].grad is None for name in stepped)
        for name in reached - stepped:
            twin.params[name].clear_gradient(False)
        self.oracle.step()
        return ending

    def _run_block(self, event, step, keep):
        """Returns how the block ended, and the names that it lists as stepped."""
        draw, stepped = self.random, []
        raise_at = draw.randrange(len(self.model.layers)) if event == "raise in the pass" else None
        interrupt_at = int(10 ** draw.uniform(0, 3.5)) if event == "SIGINT" else None
        try:
            with (
                interrupted(interrupt_at),
                step_in_backward(self.optimizer, keep=keep) as stepped,
            ):
                self._before_backward(event)
                self.model.loss(step, raise_at).backward()
                if event == "raise after":
                    raise Fault("after the pass")
                if event == "read .grad":
                    paddle.nn.utils.clip_grad_value_(self.model.params.values(), 1e9)
            ending = "whole"
        except KeyboardInterrupt as interrupt:
            ending = "needs keep" if needs_keep(interrupt.__context__) else "interrupted"
        except Exception as error:
            is_expected = "the pass" in str(error) or (
                event == "read .grad" and "gone" in str(error)
            )
            if not (needs_keep(error) or is_expected):
                raise
            ending = "needs keep" if needs_keep(error) else "failed"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return ending, set(stepped)

    def _before_backward(self, event):
        if event == "raise before":
            raise Fault("before the pass")
        if event == "thaw inside":
            for name in self.model.params:
                self._set_frozen(name, False)
        if event == "set_lr inside":
            for optimizer in (self.optimizer, self.oracle):
                optimizer.set_lr(0.005)


def needs_keep(error):
    return "after it was stepped" in str(error) or "inplace" in str(error)


@contextlib.contextmanager
def interrupted(at_call):
    """Sends a real SIGINT at that call of a function of ours, and expects it to come out."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        if event == "call" and frame.f_globals.get("__name__", "").startswith("paddle_opt_ext"):
            calls += 1
            if calls == at_call:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(count if at_call else None)
    try:
        yield
    finally:
        sys.setprofile(None)
    assert not at_call or calls < at_call, "the interrupt was lost"


@pytest.mark.parametrize(
    "seeds", [range(48), pytest.param(range(2000), marks=pytest.mark.slow)], ids=str
)
def test_random_programs_end_as_with_ordinary_steps(seeds, monkeypatch):
    monkeypatch.setattr(buckets, "SHARE", 0)
    endings = []
    for seed in seeds:
        monkeypatch.setattr(buckets, "FEWEST_ELEMENTS", [1, 1, 1, 15, 1000][seed % 5])
        program = Program(seed)
        try:
            endings += program.run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {program.log}") from error
    print({ending: endings.count(ending) for ending in set(endings)})
    assert set(endings) >= {"whole", "ordinary", "failed", "interrupted"}
