"""Random training programs, written against Paddle's own classes.

A program is a function of its seed alone, so it can run with `install()` and without. It does only
what works on stock Paddle, and writes down weights, gradients and checkpoints as it goes.
"""

import abc
import copy
import io
import pickle
import random
from unittest import mock

import numpy as np
import paddle
from helpers import PADDLE_VERSION, scaler_on_cpu, to_default_place, wrap
from paddle.regularizer import L1Decay, L2Decay

from paddle_opt_ext.optimizers.base import core_of

NAMES = ("AdamW", "Adam", "Momentum", "Lamb", "SGD", "RMSProp")
SHAPES = ([3, 4], [4], [4, 2], [2], [5])
# The options of each class, with values that a constructor, a group or an edit may give them.
BETAS = {"beta1": (0.9, 0.5), "beta2": (0.999, 0.9), "epsilon": (1e-3, 1e-2)}
OPTIONS = {
    "AdamW": {**BETAS, "weight_decay": (0.0, 0.3)},
    "Adam": BETAS,
    "Momentum": {"momentum": (0.9, 0.0, 0.5), "use_nesterov": (False, True)},
    "Lamb": {**BETAS, "lamb_weight_decay": (0.0, 0.3)},
    "SGD": {},
    "RMSProp": {
        "rho": (0.95, 0.5),
        "epsilon": (1e-2, 1e-1),
        "momentum": (0.0, 0.8),
        "centered": (False, True),
    },
}
REGULARIZED = ("Adam", "Momentum", "SGD", "RMSProp")


def with_attributes(base):
    class Own(base, abc.ABC):
        def __init__(self, *arguments, **keywords):
            self._clip = "mine"
            if base.__name__ != "AdamW":
                self._weight_decay = 0.7
            super().__init__(*arguments, **keywords)
            self.last_step, self._engine = 0, None

    return Own


def with_half_rate(base):
    class Own(base):
        def _create_param_lr(self, pair):
            return super()._create_param_lr(pair) / 2

    return Own


def with_accumulator(base):
    class Own(base):
        def _finish_update(self, block, pairs):
            for param, _ in pairs["params"] if isinstance(pairs, dict) else pairs:
                total = self._add_accumulator("total", param)
                paddle.assign(total + param, total)

    return Own


def with_own_rule(base):
    class Own(base):
        def _append_optimize_op(self, block, pair):
            param, grad = pair["params"] if isinstance(pair, dict) else pair
            paddle.assign(param - self._create_param_lr((param, grad)) * grad, param)

    return Own


def with_layerwise_rates(base):
    """As PaddleSeg's AdamWDL has them."""

    def set_rate(param):
        param.optimize_attr["learning_rate"] *= 0.5 ** int(param.name[1])

    class AdamWDL(base):
        def __init__(self, *arguments, **keywords):
            self.set_param_lr_fun = set_rate
            super().__init__(*arguments, **keywords)

        def _append_optimize_op(self, block, pair):
            param = (pair["params"] if isinstance(pair, dict) else pair)[0]
            rate = param.optimize_attr["learning_rate"]
            self.set_param_lr_fun(param)
            super()._append_optimize_op(block, pair)
            param.optimize_attr["learning_rate"] = rate

    return AdamWDL


SUBCLASSES = (with_attributes, with_half_rate, with_accumulator, with_own_rule)


def decays(name):
    return name not in ("p1", "q2") and not name.startswith("p0_deepcopy")


def clipping_into_new_tensors():
    """Makes Paddle 3.3 leave `.grad` as it is in a global clip, as 2.6 and the launcher do."""
    return mock.patch.object(
        paddle.nn.clip, "_can_inplace_clip_grad", lambda *_: False, create=True
    )


def joined(tensors):
    return np.concatenate([[], *(tensor.numpy().ravel() for tensor in tensors)])


def through_a_file(state):
    file = io.BytesIO()
    paddle.save(state, file)
    file.seek(0)
    return paddle.load(file)


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.log, self.results = [], []
        self.optimizers, self.kept = [], []

    def run(self):
        """Returns what was written down, as (label, value) pairs."""
        with paddle.utils.unique_name.guard(), clipping_into_new_tensors():
            weights = [self.numbers.standard_normal(shape).astype("float32") for shape in SHAPES]
            self.recipes = [self.random.random() for _ in range(self.random.choice((1, 1, 2)))]
            self.preparations = self.random.choices((self.rename, self.deep_copy, None, None), k=2)
            self.start_process(weights)
            actions = [self.step] * 5 + [self.edit, self.edit, self.set_rate, self.freeze]
            actions += [self.save, self.reload, self.load_in_place, self.resume, self.resume_twice]
            actions += [self.add_group, self.hand_to_a_new_optimizer]
            actions += [self.scaled_step, self.scaled_step, self.keep, self.keep, self.fill_kept]
            actions += [self.pickle, self.load_twice]
            for action in [*self.random.choices(actions, k=10), self.step, self.save]:
                self.log.append(action.__name__)
                action()
            self.write_down_kept()
        return self.results

    # Building.

    def start_process(self, weights):
        paddle.utils.unique_name.switch()
        self.params = [self.parameter(f"p{number}", each) for number, each in enumerate(weights)]
        self.spare = self.parameter("p9", np.ones([2], "float32"))
        self.params[1].optimize_attr["learning_rate"] = 0.5
        # Of two optimizers, both have the middle parameter.
        shares = [self.params] if len(self.recipes) == 1 else [self.params[:3], self.params[2:]]
        self.optimizers = [self.build(*each) for each in zip(self.recipes, shares)]
        # Once stock has loaded a checkpoint, it asserts that all its state is in there.
        self.is_regular = True
        self.has_loaded = False
        for prepare in filter(None, self.preparations):
            self.log.append(prepare.__name__)
            prepare()

    def rename(self):
        for param in self.params[1:4]:
            param.name = f"q{param.name[1:]}"

    def deep_copy(self):
        """Stock can be copied only until its first step."""
        parts = self.params, self.spare, self.optimizers
        self.params, self.spare, self.optimizers = copy.deepcopy(parts)

    def parameter(self, name, values):
        return wrap(paddle.to_tensor(values), name=name)

    def build(self, recipe, params):
        draw = random.Random(recipe)
        name = draw.choice(NAMES)
        cls = getattr(paddle.optimizer, name)
        if draw.random() < 0.3:
            cls = draw.choice(SUBCLASSES)(cls)
        elif name == "AdamW" and draw.random() < 0.3:
            cls = with_layerwise_rates(cls)
        options = {key: draw.choice(values) for key, values in OPTIONS[name].items()}
        if name in REGULARIZED:
            options["weight_decay"] = draw.choice((None, 0.2, L1Decay(0.1), L2Decay(0.3)))
        if name == "AdamW" and draw.random() < 0.5:
            options["apply_decay_param_fun"] = decays
        if draw.random() < 0.5:
            params = [self.group(draw, name, params[:2]), self.group(draw, name, params[2:])]
        rate = 0.05
        if draw.random() < 0.4:
            rate = paddle.optimizer.lr.ExponentialDecay(0.05, 0.8)
        optimizer = cls(rate, parameters=params, grad_clip=self.clip(draw), **options)
        optimizer.kind = name
        self.log.append(f"{name} as {cls.__qualname__} with {options}")
        return optimizer

    def group(self, draw, name, params):
        choices = {**OPTIONS[name], "learning_rate": (0.5, 2.0)}
        if name in REGULARIZED:
            choices["weight_decay"] = (0.0, 0.4, L1Decay(0.2))
        group = {key: draw.choice(each) for key, each in choices.items() if draw.random() < 0.3}
        if draw.random() < 0.2:
            group["grad_clip"] = self.clip(draw)
        return {"params": params, **group}

    def clip(self, draw):
        kinds = (paddle.nn.ClipGradByGlobalNorm, paddle.nn.ClipGradByNorm)
        kind = draw.choice((None, None, *kinds, paddle.nn.ClipGradByValue))
        return kind and kind(draw.choice((0.7, 100.0)))

    # Actions.

    def step(self, scale=None, overflows=False):
        for optimizer in self.optimizers:
            trained = [param for param in [*self.params, self.spare] if not param.stop_gradient]
            for param in trained:
                grad = (scale or 1) * self.numbers.standard_normal(param.shape).astype("float32")
                param.clear_gradient(False)
                param.grad = paddle.to_tensor(grad + np.inf if overflows else grad)
            if scale:
                scaler_on_cpu(paddle.amp.GradScaler, scale).step(optimizer)
                optimizer._set_auxiliary_var("found_inf", False)  # for the steps without one
            else:
                optimizer.step()
            if not overflows:
                self.results.append(("gradients", joined(param.grad for param in trained)))
            optimizer.clear_grad()
            if not isinstance(optimizer._learning_rate, float):
                optimizer._learning_rate.step()
        self.results.append(("weights", joined([*self.params, self.spare])))

    def scaled_step(self):
        self.step(scale=256.0, overflows=self.random.random() < 0.3)

    def edit(self):
        optimizer = self.random.choice(self.optimizers)
        choices = {**OPTIONS[optimizer.kind], "grad_clip": (self.clip(self.random),)}
        key = self.random.choice(list(choices))
        value = self.random.choice(choices[key])
        self.log.append(f"{key}={value}")
        if self.has_groups(optimizer) and self.random.random() < 0.7:
            self.random.choice(optimizer._param_groups)[key] = value
        else:
            setattr(optimizer, f"_{key}", value)

    def set_rate(self):
        optimizer = self.random.choice(self.optimizers)
        rate = self.random.choice((0.02, 0.1, 0.0, -2.8e-17, -0.01))
        if isinstance(optimizer._learning_rate, float):
            optimizer.set_lr(rate)
        else:
            self.params[0].optimize_attr["learning_rate"] = abs(rate) * 10

    def freeze(self):
        if not self.has_loaded:
            self.params[3].stop_gradient = not self.params[3].stop_gradient
            self.is_regular = False

    def add_group(self):
        optimizer = self.random.choice(self.optimizers)
        is_new = self.has_groups(optimizer) and len(optimizer._param_groups) == 2
        if is_new and not self.has_loaded:
            group = {"params": [self.spare], "weight_decay": 0.1, "grad_clip": None}
            optimizer._add_param_group(group)
            self.is_regular = False

    def hand_to_a_new_optimizer(self):
        if not self.has_loaded:
            self.optimizers[0] = self.build(self.random.random(), self.params)
            self.is_regular = False

    def save(self):
        """Returns each optimizer's checkpoint, as it comes from a file."""
        saved = []
        for optimizer in self.optimizers:
            state = optimizer.state_dict()
            self.results.append(("keys", sorted(state)))
            saved.append(through_a_file(state))
        return saved

    def keep(self):
        """Takes each `state_dict()`, to be read or filled later."""
        if not self.has_loaded or PADDLE_VERSION >= (3, 0):
            states = [optimizer.state_dict() for optimizer in self.optimizers]
            self.kept += [(state, through_a_file(state)) for state in states]

    def fill_kept(self):
        """Goes back to the moment at which the last one was taken."""
        for state, saved in self.kept[-1:]:
            for key in state.keys() - {"LR_Scheduler"}:
                paddle.assign(saved[key], state[key])

    def write_down_kept(self):
        for state, _ in self.kept:
            saved = through_a_file(state)
            keys = sorted(saved.keys() - {"LR_Scheduler"})
            self.results += [("keys", keys), ("kept", joined(saved[key] for key in keys))]

    def pickle(self):
        """Goes on with a pickled copy. Stock cannot be pickled, so it just goes on."""
        self.step()
        self.write_down_kept()
        self.kept = []  # which would follow the originals
        classes = [type(optimizer).__bases__[0] for optimizer in self.optimizers]
        are_local = any("<locals>" in cls.__qualname__ for cls in classes)
        if PADDLE_VERSION < (3, 3) or are_local or not all(map(core_of, self.optimizers)):
            return
        parts = self.params, self.spare, self.optimizers
        self.params, spare, self.optimizers = pickle.loads(pickle.dumps(parts))
        if hasattr(spare, "optimize_attr"):  # which Paddle drops, unless an optimizer has it
            self.spare = spare
        to_default_place([*self.params, self.spare])
        self.log.append("pickled")

    def reload(self):
        """Goes back to a checkpoint, in the same optimizers."""
        self.step()
        saved = self.save()
        self.step()
        for optimizer, state in zip(self.optimizers, saved):
            optimizer.set_state_dict(state)
        self.has_loaded = True

    def load_in_place(self):
        """Does the same as `dist.load_state_dict` does, by filling what `state_dict()` gives."""
        self.step()
        saved = self.save()
        self.step()
        for optimizer, state in zip(self.optimizers, saved):
            targets = optimizer.state_dict()
            optimizer.state_dict()
            for key in state.keys() - {"LR_Scheduler"}:
                paddle.assign(state[key], targets[key])

    def resume(self):
        if not self.is_regular:
            return
        saved = self.save()
        self.start_process([param.numpy() for param in self.params])
        for optimizer, state in zip(self.optimizers, saved):
            optimizer.set_state_dict(state)
        self.has_loaded = True
        if PADDLE_VERSION < (3, 0):  # until a step, stock would save nothing of what it has loaded
            self.step()

    def load_twice(self):
        """Resumes, and then loads an earlier checkpoint or an empty one over that."""
        self.step()
        if not self.is_regular:
            return
        earlier = self.save()
        self.step()
        self.resume()
        is_empty = self.random.random() < 0.5 and PADDLE_VERSION >= (3, 0)
        for optimizer, state in zip(self.optimizers, earlier):
            schedule = {key: state[key] for key in state.keys() & {"LR_Scheduler"}}
            optimizer.set_state_dict(schedule if is_empty else state)

    def resume_twice(self):
        self.resume()
        self.resume()

    def has_groups(self, optimizer):
        return isinstance(optimizer._param_groups[0], dict)
