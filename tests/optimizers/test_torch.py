"""torch's AdamW and Muon, timm's Lion and the authors' adam-mini package as references."""

import importlib
import runpy
import sys
import types
from pathlib import Path

import numpy as np
import paddle
import pytest
import reference
from helpers import every_backend, parameter, run_python, step_with, values

from paddle_opt_ext import AdamWCustom, AdamWMini, Lion, Muon, _kernels, decay_groups

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from language_model import LanguageModel, read_text

pytestmark = pytest.mark.torch
WIDTH, HEADS, KV_HEADS = 32, 4, 2


def relative_error(make_ours, make_theirs):
    """Trains a Llama-shaped model, and gives torch the same gradients in its [out, in] layout."""
    torch = importlib.import_module("torch")
    paddle.seed(0)
    model, text, random = LanguageModel(WIDTH, 2, 16), read_text()[0], np.random.default_rng(0)

    def to_torch(name, tensor):
        return torch.tensor(tensor.numpy() if "embed" in name else tensor.numpy().T).contiguous()

    named = list(model.named_parameters())
    twins = {name: torch.nn.Parameter(to_torch(name, param)) for name, param in named}
    start = {name: twin.detach().clone() for name, twin in twins.items()}
    ours, theirs = make_ours(model), make_theirs(torch, twins)
    for _ in range(10):
        model(model.random_batch(text, 4, random)).backward()
        for name, param in named:
            twins[name].grad = to_torch(name, param.grad)
        ours.step()
        theirs.step()
        ours.clear_grad()
    with torch.no_grad():
        return max(
            (
                (to_torch(name, param) - twins[name]).abs().max()
                / (twins[name] - start[name]).abs().max()
            ).item()
            for name, param in named
        )


@every_backend
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"maximize": True}])
def test_adamw(backend, options):
    def ours(model):
        return AdamWCustom(0.01, parameters=model.parameters(), backend=backend, **options)

    error = relative_error(
        ours, lambda torch, twins: torch.optim.AdamW(twins.values(), 0.01, **options)
    )
    assert error < 2e-5


@every_backend
@pytest.mark.parametrize("options", [{}, {"caution": True}, {"maximize": True}])
def test_lion(backend, options, monkeypatch):
    # timm lies apart, since its packages import torchvision. Its optimizers need only torch.
    optimizers = types.ModuleType("timms_optimizers")
    optimizers.__path__ = [str(Path(sys.prefix, "timm/timm/optim"))]
    monkeypatch.setitem(sys.modules, optimizers.__name__, optimizers)
    theirs = importlib.import_module("timms_optimizers.lion").Lion
    options = {**options, "weight_decay": 0.1}

    error = relative_error(
        lambda model: Lion(0.001, parameters=model.parameters(), backend=backend, **options),
        lambda torch, twins: theirs(twins.values(), 0.001, **options),
    )
    assert error < 1e-4


@every_backend
@pytest.mark.parametrize("shape", [(96, 24), (24, 96), (48, 48)])
@pytest.mark.parametrize(
    ("scaling", "options"),
    [("original", {"muon_version": 1, "muon_extra_scale_factor": 1}), ("match_rms_adamw", {})],
)
def test_muon(backend, shape, scaling, options):
    """torch iterates in bfloat16, whose 0.4% each of its fifteen products may cost."""
    torch = importlib.import_module("torch")
    start, *grads = np.random.default_rng(0).standard_normal((6, *shape), "float32")
    param, twin = parameter(start), torch.nn.Parameter(torch.tensor(start.T).contiguous())
    ours = Muon(0.02, [param], weight_decay=0.1, backend=backend, **options)
    theirs = torch.optim.Muon([twin], 0.02, weight_decay=0.1, adjust_lr_fn=scaling)
    for grad in grads:
        step_with(ours, [param], [grad])
        twin.grad = torch.tensor(grad.T).contiguous()
        theirs.step()
    change = twin.detach().numpy().T - start * 0.998**5
    assert reference.norm(values(param) - twin.detach().numpy().T) < 0.02 * reference.norm(change)


def official_adam_mini(_, twins):
    shape = {"dim": WIDTH, "n_heads": HEADS, "n_kv_heads": KV_HEADS}
    # The package tells an MLP's weights by the word "mlp", which a norm's name must then not have.
    names = {
        "mlp_norm": "second_norm",
        "gate_": "mlp.gate_",
        "up_": "mlp.up_",
        "down_": "mlp.down_",
    }
    renamed = []
    for name, twin in twins.items():
        for old, new in names.items():
            name = name.replace(old, new)
        renamed.append((name, twin))
    package = importlib.import_module("adam_mini")
    return package.Adam_mini(renamed, lr=0.01, weight_decay=0.1, verbose=False, **shape)


@every_backend
@pytest.mark.parametrize("from_model", [True, False])
def test_adam_mini_with_grouped_query_attention(backend, from_model):
    def ours(model):
        options = {"parameters": decay_groups(model), "weight_decay": 0.1, "backend": backend}
        if from_model:
            return AdamWMini.from_model(model, 0.01, **options)
        return AdamWMini(0.01, n_heads=HEADS, n_kv_heads=KV_HEADS, **options)

    assert relative_error(ours, official_adam_mini) < 2e-5


def test_one_scalar_a_tensor_is_not_adam_mini():
    def ours(model):
        return AdamWMini(0.01, parameters=decay_groups(model), weight_decay=0.1, partition="tensor")

    assert relative_error(ours, official_adam_mini) > 0.5


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("tests/kernels/gpu_check.py", [], "a replayed step matches"),
        ("benchmarks/gpu.py", ["--models", "1,000 small"], "| offloaded, int8, split24 |"),
    ],
)
def test_the_gpu_scripts_run_on_cpu_buffers_without_paddle(script, options, expected):
    code = """
        import runpy, sys
        sys.modules["paddle"] = None
        sys.argv.pop(0)
        sys.path.insert(0, sys.argv[0].rpartition("/")[0])
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    options = ["--device", "cpu", "--library", _kernels.__file__, *options]
    assert expected in run_python(code, Path(__file__).parents[2] / script, *options).stdout


@pytest.mark.parametrize("method", ["plain", "gram"])
def test_the_gpu_benchmark_times_muons_iteration(method):
    torch = importlib.import_module("torch")
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gpu_muon.py"))
    grad = np.random.default_rng(0).standard_normal((1, 8, 32))
    found = benchmark[method](torch.tensor(grad), torch.float64).numpy()
    np.testing.assert_allclose(0.2 * 2 * found, reference.orthogonalized(grad), atol=1e-9)
