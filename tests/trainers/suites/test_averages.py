"""Each suite's real weight average under install(), against the same class without it."""

import contextlib
import copy
import importlib
import inspect
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import paddle
import pytest
import second_device
from op_counts import ops_issued_by

from paddle_opt_ext import install

pytestmark = [
    pytest.mark.suites,
    pytest.mark.filterwarnings("ignore:paddle_opt_ext. no optimizer"),
    pytest.mark.filterwarnings("error:paddle_opt_ext leaves"),
]
# PaddleClas 2.4.2, the last release with the training engine, has an older class of that name.
NEWER_CLAS = Path(sys.prefix, "paddleclas-2.6.0/paddleclas/ppcls/utils/ema.py")


@pytest.fixture(scope="module", autouse=True)
def suites(tmp_path_factory):
    """Makes the newer PaddleClas's module importable as in that suite's own repository."""
    folder = tmp_path_factory.mktemp("suites")
    (folder / "ppcls/utils").mkdir(parents=True)
    shutil.copy(NEWER_CLAS, folder / "ppcls/utils")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("HOME", str(folder))  # PaddleSeg writes there
        yield


class Model(paddle.nn.Layer):
    def __init__(self, is_odd=False):
        super().__init__()
        self.first, self.second = paddle.nn.Linear(40, 40), paddle.nn.Linear(40, 40)
        self.norm = paddle.nn.BatchNorm1D(40)
        if is_odd:
            self.second.weight = self.first.weight
            self.register_buffer("count", paddle.zeros([2], "int64"))
            self.register_buffer("precise", paddle.zeros([2], "float64"))
        self.move(step=99)

    def move(self, step):
        random = np.random.default_rng(step)
        for value in self.state_dict().values():
            value.set_value((3 * random.standard_normal(value.shape)).astype(value.numpy().dtype))


# Each of these uses a suite's average as its trainer does.


class Detection:
    module, name = "ppdet.optimizer.ema", "ModelEMA"

    def __init__(self, model, **options):
        self.ema = self.target()(model, decay=0.4, **options)

    @classmethod
    def target(cls):
        return getattr(importlib.import_module(cls.module), cls.name)

    def update(self, model, step):
        self.ema.update(*[model][: step % 2])

    def evaluated(self):
        return self.ema.apply()

    def resume(self, state, step):
        self.ema.resume(state, step)


class SimpleDetection(Detection):
    name = "SimpleModelEMA"

    def update(self, model, step):
        self.ema.update(model, decay=0 if step in (0, 8) else None)

    def evaluated(self):
        return copy.deepcopy(self.ema.model.state_dict())


class Clas(Detection):
    module, name = "ppcls.utils.ema", "ExponentialMovingAverage"

    def update(self, model, step):
        self.ema.update(model)

    def evaluated(self):
        return copy.deepcopy(self.ema.module.state_dict())

    def resume(self, state, step):
        # The suite turns integers into float32, which it then cannot load itself.
        own = self.ema.module.state_dict()
        self.ema.module.set_state_dict({key: state[key].astype(own[key].dtype) for key in own})


class Seg(Detection):
    module, name = "paddleseg.core.train", "update_ema_model"

    def __init__(self, model):
        self.ema = copy.deepcopy(model)

    @classmethod
    def target(cls):
        importlib.import_module(cls.module)
        return getattr(sys.modules[cls.module], cls.name)

    def update(self, model, step):
        self.target()(self.ema, model, step=step, decay=0.85)

    def evaluated(self):
        return copy.deepcopy(self.ema.state_dict())

    def resume(self, state, step):
        self.ema.set_state_dict(state)


EVERY_KIND = [Detection, SimpleDetection, Clas, Seg]


def run(kind, path, launched, is_odd=False, **options):
    """Two processes' worth of training. Returns the dicts that they evaluated and loaded.

    They are read only at the end, since they must outlive later updates.
    """
    kept = []
    for is_launched, steps in zip(launched, (range(6), range(6, 12))):
        with install() if is_launched else contextlib.nullcontext():
            average = kind(model := Model(is_odd), **options)
            for step in steps:
                if step in (6, 10):
                    kept.append(paddle.load(str(path)))
                    average.resume(kept[-1], step)
                model.move(step)
                average.update(model, step)
                if step in (3, 5, 9, 11):
                    kept.append(average.evaluated())
                    paddle.save(kept[-1], str(path))
    return [{key: value.numpy() for key, value in state.items()} for state in kept]


def assert_same(found, expected):
    assert len(found) == len(expected) == 6
    for ours, theirs in zip(found, expected):
        assert list(ours) == list(theirs)
        for key in ours:
            assert ours[key].dtype == theirs[key].dtype
            np.testing.assert_array_equal(ours[key], theirs[key], err_msg=key)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"is_odd": is_odd}) for kind in EVERY_KIND for is_odd in (False, True)),
        (Detection, {"ema_decay_type": "exponential"}),
        (Detection, {"ema_decay_type": "normal", "ema_black_list": ["second"], "cycle_epoch": 1}),
    ],
)
@pytest.mark.parametrize("launched", [(True, True), (True, False), (False, True)])
def test_the_bits_are_the_suites_through_evaluations_and_resumes(
    kind, options, launched, tmp_path, capsys
):
    found = run(kind, tmp_path / "ours", launched, **options)
    assert capsys.readouterr().err.count(f"{kind.name} runs fused") == sum(launched)
    assert_same(found, run(kind, tmp_path / "theirs", (False, False), **options))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_an_update_waits_for_nothing_and_issues_no_op_for_each_tensor(kind):
    def ops_for(layers):
        model = paddle.nn.LayerList([Model() for _ in range(layers)])
        average = kind(model)
        for step in range(1, 4):
            average.update(model, step)
        if second_device.IS_WANTED:
            with second_device.counting() as counts:
                average.update(model, 4)
            waits.append(counts.waits)
        return len(ops_issued_by(lambda: average.update(model, 5)))

    waits = []
    with install():
        few, many = ops_for(1), ops_for(5)
    assert not any(waits)
    assert few == many < 8 < ops_for(1)


TAKEN = {
    "the tensors": lambda ema, held: dict(ema.state_dict),
    "views": lambda ema, held: {key: value.detach() for key, value in ema.state_dict.items()},
    "from a dict that was held": lambda ema, held: dict(held.pop()),
}


@pytest.mark.parametrize("kind", TAKEN)
def test_averages_that_are_taken_from_model_ema_stay_while_training_goes_on(kind):
    def kept_and_last():
        average = Detection(model := Model())
        held = [average.ema.state_dict] if "held" in kind else []
        for step in range(10):
            model.move(step)
            average.update(model, step)
            if step == 5:
                kept = TAKEN[kind](average.ema, held)
        states = kept, average.ema.state_dict
        return [{key: value.tolist() for key, value in state.items()} for state in states]

    with install():
        found = kept_and_last()
    assert found == kept_and_last() and found[0] != found[1]
    assert not hasattr(Detection.target(), "state_dict")


def edit_update(kind, old, new, monkeypatch):
    """Changes the suite's source, as a later release or a user's fork may."""
    target = kind.target()
    module = sys.modules[target.__module__]
    source = inspect.getsource(module)
    assert old in source
    namespace = {**vars(module)}
    exec(source.replace(old, new), namespace)
    for name in {module.__name__, kind.module}:
        monkeypatch.setattr(sys.modules[name], kind.name, namespace[kind.name])


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        (Detection, "v = decay * v +", "v = decay * v.abs() +"),
        (Detection, "* model_dict[k]\n", "* model_dict[k] * 0.5\n"),
        (Detection, "if k not in self.ema_black_list:", "if '_mean' not in k:"),
        (SimpleDetection, "v *= decay", "v *= decay * ('bias' not in k)"),
        (Clas, "self.module.state_dict().values()", "self.module.parameters()"),
        (Seg, "if paddle.is_floating_point(v):", "if 'norm' not in k:"),
    ],
)
def test_a_changed_update_stays_the_suites_with_one_warning(
    kind, old, new, tmp_path, monkeypatch, capsys
):
    edit_update(kind, old, new, monkeypatch)
    with pytest.warns(UserWarning, match=f"leaves {kind.name} to the suite") as caught:
        found = run(kind, tmp_path / "ours", (True, False))
    assert sum("to the suite" in str(each.message) for each in caught) == 1
    assert "runs fused" not in capsys.readouterr().err
    assert_same(found, run(kind, tmp_path / "theirs", (False, False)))


def test_a_schedule_that_changes_only_later_is_followed(tmp_path, monkeypatch):
    edit_update(Seg, "decay = min(", "decay = 0.3 if step > 4 else min(", monkeypatch)
    found = run(Seg, tmp_path / "ours", (True, True))
    assert_same(found, run(Seg, tmp_path / "theirs", (False, False)))


def test_the_older_class_of_paddleclas_stays_its_own(monkeypatch):
    name = "ppcls.utils.ema"
    folder = Path(importlib.util.find_spec("paddleclas").origin).parent / "ppcls/utils"
    monkeypatch.setattr(importlib.import_module("ppcls.utils"), "__path__", [str(folder)])
    monkeypatch.delitem(sys.modules, name, raising=False)
    with warnings.catch_warnings(record=True) as caught, install():
        warnings.simplefilter("always")
        ema = importlib.import_module(name).ExponentialMovingAverage(Model(), 0.5)
        ema.register()
        assert [ema.update(), ema.update()] == [1 / 10, 2 / 11]
    del sys.modules[name]
    assert sum("to the suite" in str(each.message) for each in caught) == 1
