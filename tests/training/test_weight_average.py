"""WeightAverage in the real paddle.Model, against NumPy."""

import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import needs_paddle
from paddle import nn
from paddle.callbacks import Callback, EarlyStopping, ModelCheckpoint

from paddle_opt_ext import AdamWCustom, WeightAverage

DECAY = 0.75
X = np.random.default_rng(0).standard_normal((20, 3)).astype("float32")
Y = X[:, :1] - X[:, 1:2]
BATCHES = [[X[first : first + 4], Y[first : first + 4]] for first in range(0, 20, 4)]
every_kind = pytest.mark.parametrize("cls", [AdamWCustom, paddle.optimizer.AdamW])


def build(cls=AdamWCustom, seed=0, outputs=1):
    paddle.seed(seed)
    with paddle.utils.unique_name.guard():  # stock's keys are then those of a new process
        network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1D(4), nn.Linear(4, outputs))
    network[0].weight.stop_gradient = True
    model = paddle.Model(network)
    model.prepare(cls(0.1, parameters=network.parameters()), nn.MSELoss())
    return model


def fit(model, *callbacks, **options):
    with paddle.utils.unique_name.guard():
        model.fit(BATCHES, verbose=0, callbacks=list(callbacks), **options)


def loss_of(model, *callbacks):
    return model.evaluate([[X, Y]], verbose=0, callbacks=list(callbacks))["loss"][0]


def loss_with(weights):
    model = build()
    model.network.set_state_dict({key: each.astype("float32") for key, each in weights.items()})
    return loss_of(model)


def arrays(tensors):
    return {key: each.numpy().copy() for key, each in tensors.items()}


def weights_of(model):
    return arrays(model.network.state_dict())


def averages_of(callback):
    return arrays(callback.ema.state_dict()["averages"])


def assert_close(found, expected, atol=0.0):
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=0, atol=atol, err_msg=key)


class InNumpy(Callback):
    """Averages in float64 after those batches of an epoch, or after all."""

    def __init__(self, decay=DECAY, batches=None):
        self.decay, self.batches, self.averages, self.evaluations = decay, batches, {}, []

    def on_train_batch_end(self, step, logs=None):
        if self.batches is None or step in self.batches:
            for key, weight in weights_of(self.model).items():
                earlier = self.averages.get(key, weight).astype("float64")
                self.averages[key] = self.decay * earlier + (1 - self.decay) * weight

    def on_eval_end(self, logs=None):
        self.evaluations.append((logs["loss"][0], dict(self.averages), weights_of(self.model)))


@every_kind
@pytest.mark.parametrize(("accumulated", "stepping"), [(1, range(5)), (2, [1, 3, 4])])
def test_it_updates_after_each_step(cls, accumulated, stepping, device):
    model, plain = build(cls), build(cls)
    average, expected = WeightAverage(DECAY), InNumpy(batches=stepping)
    fit(model, average, expected, epochs=2, accumulate_grad_batches=accumulated)
    fit(plain, epochs=2, accumulate_grad_batches=accumulated)
    assert average.ema.updates == 2 * len(stepping)
    assert_close(averages_of(average), expected.averages, 1e-6)
    assert_close(weights_of(model), weights_of(plain))


def test_it_evaluates_and_predicts_on_the_averages_and_only_if_it_is_given(device):
    model, expected = build(), InNumpy()
    fit(model, expected, WeightAverage(DECAY), epochs=2, eval_data=[[X, Y]])
    for loss, averages, weights in expected.evaluations:
        assert loss == pytest.approx(loss_with(averages), rel=1e-4)
        assert loss != pytest.approx(loss_with(weights), rel=1e-2)
    assert loss_of(model, WeightAverage()) == loss
    assert loss_of(model) == loss_with(weights)
    [[outputs]] = model.predict([[X]], verbose=0, callbacks=[WeightAverage()])
    assert np.square(outputs - Y).mean() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("moment", ["on_eval_begin", "on_eval_batch_end", "on_eval_end"])
def test_an_error_in_evaluation_leaves_the_training_weights(moment, error):
    def fail(*arguments):
        raise error

    model, plain, failing = build(), build(), Callback()
    setattr(failing, moment, fail)
    with pytest.raises(error):
        fit(model, WeightAverage(DECAY), failing, eval_data=[[X, Y]])
    fit(plain)
    assert_close(weights_of(model), weights_of(plain))
    assert loss_of(model) == loss_of(plain)


class SavingMidway(Callback):
    def __init__(self, path, moment):
        setattr(self, moment, lambda step, logs: self.model.save(path))


@every_kind
@pytest.mark.parametrize("name", ["0", "final", "best_model", "own/final", "midway"])
def test_a_resume_from_any_checkpoint_equals_an_unbroken_run(cls, name, device, tmp_path):
    unbroken, expected = build(cls), WeightAverage(DECAY)
    fit(unbroken, expected, epochs=2)
    savers = [EarlyStopping(verbose=0), SavingMidway(f"{tmp_path}/midway", "on_train_batch_end")]
    if name == "own/final":
        savers.append(ModelCheckpoint(save_dir=f"{tmp_path}/own"))
    fit(build(cls), *savers, WeightAverage(DECAY), eval_data=[[X, Y]], save_dir=str(tmp_path))
    assert "0.weight" not in paddle.load(f"{tmp_path}/{name}.pdema")["averages"]  # it is frozen

    resumed = build(cls, seed=1)
    resumed.load(f"{tmp_path}/{name}")
    fit(resumed, average := WeightAverage(DECAY))
    assert average.ema.updates == 10
    assert_close(weights_of(resumed), weights_of(unbroken))
    assert_close(averages_of(average), averages_of(expected))


@pytest.fixture
def saved(tmp_path):
    """Returns a checkpoint's path, its model and its callback."""
    model, average = build(), WeightAverage(DECAY)
    fit(model, average, save_dir=str(tmp_path))
    return f"{tmp_path}/final", model, average


def test_a_load_takes_the_averages_back_too(saved):
    path, model, average = saved
    averages, loss = averages_of(average), loss_of(model, average)
    fit(model, WeightAverage(DECAY))
    ema = average.ema
    assert ema.updates == 10
    model.load(f"{path}.pdparams")
    assert_close(arrays(ema.state_dict()["averages"]), averages)
    assert_close(averages_of(average), averages)

    for_evaluation = paddle.Model(build(seed=1).network)
    for_evaluation.prepare(loss=nn.MSELoss())
    for_evaluation.load(path)
    assert loss_of(for_evaluation, WeightAverage()) == loss


@every_kind
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("lost", "final.pdema is missing"),
        ("lost after the load", "final.pdema is missing"),
        ("overwritten", "averages of other weights"),
        ("by hand", "optimizer has been loaded, but the averages have not"),
    ],
)
def test_a_resume_without_its_averages_is_refused_before_any_step(cls, fault, message, tmp_path):
    path, model = f"{tmp_path}/final", build(cls)
    fit(build(cls), WeightAverage(), save_dir=str(tmp_path))
    if fault == "lost":
        Path(f"{path}.pdema").unlink()
    if fault == "overwritten":
        fit(build(cls, seed=1), save_dir=str(tmp_path))
    if fault == "by hand":
        model._optimizer.set_state_dict(paddle.load(f"{path}.pdopt"))
    else:
        model.load(path)
    if fault == "lost after the load":
        Path(f"{path}.pdema").unlink()
    before = weights_of(model)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{message}.*strict=False"):
            fit(model, WeightAverage())
    assert_close(weights_of(model), before)
    fit(model, average := WeightAverage(strict=False))
    assert average.ema.updates == 5


@every_kind
@pytest.mark.parametrize("start", ["pretrained", "a new head", "a fit without it"])
def test_a_run_that_is_no_resume_starts_the_average(cls, start, saved):
    path, model = saved[0], build(cls, outputs=2 if start == "a new head" else 1)
    if start == "pretrained":
        Path(f"{path}.pdema").unlink()
        model.load(path, reset_optimizer=True)
    elif start == "a new head":
        with pytest.warns(UserWarning, match="Skip loading"):
            model.load(path, skip_mismatch=True)
    else:
        fit(model)
    fit(model, average := WeightAverage())
    assert average.ema.updates == 5


def test_a_checkpoint_is_saved_though_the_resume_lacked_its_averages(saved):
    path, model, _ = saved
    Path(f"{path}.pdema").unlink()
    model.load(path)
    fit(model, save_dir=str(Path(path).parent))
    assert_close(arrays(paddle.load(f"{path}.pdparams")), weights_of(model))
    assert not Path(f"{path}.pdema").exists()


def test_the_average_may_start_afresh_if_the_saved_one_does_not_fit(saved):
    path, model, _ = saved
    model.network[2] = nn.Linear(4, 2)
    model.prepare()
    model.save(path)
    resumed = build(outputs=2)
    resumed.load(path, reset_optimizer=True)
    with pytest.raises(ValueError, match="2.weight is float32 .4, 1.*strict=False"):
        fit(resumed, WeightAverage())
    fit(resumed, average := WeightAverage(strict=False))
    assert average.ema.updates == 5


def test_a_loop_of_ones_own_has_the_callbacks_decay():
    model, average = build(), WeightAverage(0.0)
    average.set_model(model)
    for inputs, labels in BATCHES:
        model.train_batch([inputs], [labels])
        average.ema.update()
    assert_close(averages_of(average), weights_of(model))


@needs_paddle(3, 3)
def test_the_pickle_of_a_loaded_model_needs_only_paddle(saved):
    model = paddle.Model(build().network)
    model.load(saved[0])
    assert b"paddle_opt_ext." not in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore:'inputs' was not specified")
def test_the_model_exports_the_averages_inside_applied(saved):
    path, model, average = saved
    [[expected]] = model.predict([[X]], verbose=0, callbacks=[average])
    with average.ema.applied():
        model.save(f"{path}_exported", training=False)
    exported = paddle.jit.load(f"{path}_exported")
    np.testing.assert_allclose(exported(paddle.to_tensor(X)).numpy(), expected, atol=1e-5)


def test_a_checkpoint_never_gets_the_averages_as_its_weights(saved):
    path, model, average = saved
    before = Path(f"{path}.pdparams").read_bytes()
    with pytest.raises(RuntimeError, match="saving a checkpoint cannot run inside applied"):
        loss_of(model, average, SavingMidway(path, "on_eval_batch_end"))
    with average.ema.applied(), pytest.raises(RuntimeError, match="loading weights cannot run"):
        model.load(path)
    assert Path(f"{path}.pdparams").read_bytes() == before


def test_bad_uses_are_named():
    with pytest.raises(ValueError, match="decay must be from 0 to 1"):
        WeightAverage(1.5)
    with pytest.raises(RuntimeError, match="has no model yet"):
        WeightAverage().ema.update()
    with pytest.raises(ValueError, match="takes one WeightAverage"):
        fit(build(), WeightAverage(0.9), WeightAverage(0.99))


def test_the_example_resumes_and_exports_the_averages(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["model_fit.py", str(tmp_path)])
    script = Path(__file__).parents[2] / "examples" / "model_fit.py"
    example = runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(printed.split()[-1]) > 0.95 and printed.count("gradient norm") == 4

    model, decay = example["build"](), example["DECAY"]
    unbroken, expected = WeightAverage(decay), InNumpy(decay)
    example["fit"](model, 10, [unbroken, expected])
    resumed = arrays(paddle.load(f"{tmp_path}/final.pdema")["averages"])
    assert_close(resumed, averages_of(unbroken))
    assert_close(resumed, expected.averages, 1e-5)

    points = paddle.to_tensor(X[:, :2])
    exported, last = paddle.jit.load(f"{tmp_path}/averaged")(points), model.network(points)
    model.network.set_state_dict(resumed)
    np.testing.assert_allclose(exported.numpy(), model.network(points).numpy(), atol=1e-5)
    assert np.abs(exported.numpy() - last.numpy()).max() > 1e-3
