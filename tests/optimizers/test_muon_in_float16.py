"""Muon's iteration as a GPU takes it, with float16 products that are rounded from float32 ones."""

import functools

import numpy as np
import paddle
import pytest
import reference
from helpers import every_backend, parameter, step_with, tensor, values

from paddle_opt_ext import Muon
from paddle_opt_ext.paddle_api import compat
from paddle_opt_ext.rules.muon import COEFFICIENTS, _coefficients

SPECTRA = {
    "flat": np.linspace(0.5, 1, 64),
    "ill-conditioned": np.logspace(0, -6, 64),
    "rank four": [1, 0.5, 0.2, 0.1],
    "rank one": [1],
}


@pytest.fixture
def multiplied(monkeypatch):
    """The dtype and the batch size of every product. The CPU has none in half precision."""
    seen = []

    def rounded(function):
        def run(*arguments, **keywords):
            dtype = compat.dtype_name(arguments[0])
            seen.append((dtype, arguments[0].shape[0]))
            wide = [x.astype("float32") if paddle.is_tensor(x) else x for x in arguments]
            # Not by astype, which truncates on the CPU of Paddle 2.6.
            return tensor(function(*wide, **keywords).numpy().astype(dtype))

        return run

    matmul, add = paddle.matmul, rounded(paddle.add)
    monkeypatch.setattr(compat, "has_float16_matmul", lambda place: True)
    monkeypatch.setattr(paddle, "matmul", rounded(matmul))
    monkeypatch.setattr(
        compat, "add_product", rounded(lambda c, a, b, beta, alpha: beta * c + alpha * matmul(a, b))
    )
    monkeypatch.setattr(paddle.Tensor, "add_", lambda x, y: x.copy_(add(x, y), True))
    return seen


def updates(grads, **options):
    """Returns the orthogonalized gradients, from a first step without decay or scale."""
    params = [parameter(np.zeros(grad.shape)) for grad in grads]
    options |= {"weight_decay": 0, "muon_version": 3, "muon_extra_scale_factor": 1}
    step_with(
        Muon(1.0, [(f"{n}.weight", p) for n, p in enumerate(params)], **options), params, grads
    )
    return np.array([-values(param) for param in params]) / np.sqrt(max(grads[0].shape))


@functools.cache
def gradients(shape):
    """Returns one of norm 1 for each spectrum."""
    random, grads = np.random.default_rng(0), []
    for sizes in SPECTRA.values():
        left, right = (np.linalg.qr(random.standard_normal((n, len(sizes))))[0] for n in shape)
        grads.append((left * sizes) @ right.T / np.linalg.norm(sizes))
    return np.array(grads)


def exact(grads, steps):
    return reference.orthogonalized(grads, 3, steps) / (0.2 * np.sqrt(max(grads.shape[1:])))


def in_bfloat16(grads, steps):
    """The plain iteration, as torch's and Paddle's Muon take it."""

    def rounded(x):
        return reference.from_stored(reference.to_stored(x, "bfloat16"))

    x = rounded(grads)
    for a, b, c in steps:
        gram = rounded(x @ x.swapaxes(1, 2))
        x = rounded(a * x + rounded(b * gram + c * gram @ gram) @ x)
    return x


def errors(found, wanted):
    return np.linalg.norm(found - wanted, axis=(1, 2)) / np.linalg.norm(wanted, axis=(1, 2))


def largest_singular_value(steps):
    """Of those that the exact steps can give."""
    sizes = np.geomspace(1e-60, 1, 50001)
    for a, b, c in steps:
        sizes = a * sizes + b * sizes**3 + c * sizes**5
    return sizes.max()


def check_against_bfloat16(kind, counts, shape):
    grads = gradients(shape)
    for count in counts:
        steps = _coefficients({"ns_coeff_type": kind, "ns_coeffs": None, "ns_steps": count})
        found, wanted = updates(grads, ns_coeff_type=kind, ns_steps=count), exact(grads, steps)
        assert np.linalg.norm(found, 2, (1, 2)).max() < 1.03 * largest_singular_value(steps), count

        # Enough steps raise any rounding to the size of the update, and then neither is nearer.
        ours, theirs = errors(found, wanted), errors(in_bfloat16(grads, steps), wanted)
        assert ((ours < theirs) | (theirs > 1)).all(), (count, ours, theirs)
        assert ((found * grads).sum((1, 2)) > 0).all(), count


@pytest.mark.parametrize("kind", COEFFICIENTS)
@pytest.mark.parametrize("shape", [(64, 256), (64, 64)], ids=["gram", "plain"])
def test_no_table_overflows_or_loses_to_bfloat16(kind, shape, multiplied):
    check_against_bfloat16(kind, range(1, 11), shape)
    assert {dtype for dtype, _ in multiplied} == {"float16"}
    multiplied.clear()
    check_against_bfloat16(kind, [11, 30], shape)
    assert {dtype for dtype, _ in multiplied} == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", COEFFICIENTS)
@pytest.mark.parametrize("shape", [(64, 256), (64, 64)], ids=["gram", "plain"])
def test_nor_at_any_other_number_of_steps(kind, shape, multiplied):
    check_against_bfloat16(kind, range(12, 101), shape)
    assert {dtype for dtype, _ in multiplied} == {"float32"}


@every_backend
@pytest.mark.parametrize("shape", [(96, 32), (32, 96), (1, 40)])
@pytest.mark.parametrize("method", ["auto", "plain", "gram"])
def test_gradients_that_float16_cannot_hold(shape, backend, method, multiplied):
    random = np.random.default_rng(0)
    grads = np.array([size * random.standard_normal(shape) for size in (1e-6, 1, 1e6, 1e21)])
    found = updates(grads, backend=backend, ns_method=method)
    assert set(multiplied) == {("float16", 4)}
    assert errors(found, exact(grads, COEFFICIENTS["simple"] * 5)).max() < 0.03


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"ns_matmul_dtype": "float32"}, "float32"),
        ({"ns_matmul_dtype": paddle.bfloat16}, "float16"),
        ({"ns_coeff_type": "custom", "ns_coeffs": [(1.5, -0.5, 0)]}, "float16"),
        ({"ns_coeff_type": "custom", "ns_coeffs": [(300, 0, 0)], "ns_steps": 2}, "float32"),
    ],
)
def test_what_stays_in_float32(options, dtype, multiplied):
    assert np.isfinite(updates(gradients((64, 64)), **options)).all()
    assert {each for each, _ in multiplied} == {dtype}


def test_ns_per_matrix_takes_no_batch(multiplied):
    grads = gradients((64, 256))[:2]
    found = updates(grads, ns_per_matrix=True)
    assert set(multiplied) == {("float16", 1)}
    assert errors(found, exact(grads, COEFFICIENTS["simple"] * 5)).max() < 0.03
