"""Muon's Newton-Schulz iteration, on Paddle's batched matmul.

The plain iteration multiplies the whole matrix X twice in every step. The Gram iteration gives the
same result from products of the small, square matrix XXᵀ, which pays if X is far from square.
"""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from ..common.request import Matrices
from ..paddle_api import compat

WRONG_SPLIT = "its split_concat_func must keep its shape, and split it into matrices"
_GRAM_FROM_RATIO = 2  # of the long side to the short one
# Rounding gives XXᵀ negative eigenvalues, which grow in every step. So the Gram iteration starts
# anew from X after its first two steps, and after every three that follow.
_FIRST_STRETCH, _STRETCH = 2, 3

Triples = tuple[tuple[float, ...], ...]


def orthogonalized(directions: Tensor, layout: Matrices) -> Tensor:
    """Returns the update for a stack of the matrices of any number of parameters of one layout."""
    if layout.split:
        return _by_users_function(directions, layout)
    if layout.widths:
        return _by_fused_parts(directions, layout)
    return _iterated(directions, layout)


def direction_dtype(layout: Matrices, real: str, place: compat.Place) -> str:
    """Returns the dtype in which `orthogonalized` takes the directions."""
    if layout.method != "gram" and _multiplies_halves(layout, real, place):
        return "bfloat16"
    return real


def flops_of(layout: Matrices, dtype: str) -> int:
    """Returns the flops of the matmuls for one parameter. A user's function counts as no split."""
    count, rows, columns = layout.shape
    outputs, inputs = (rows, columns) if layout.outputs_first else (columns, rows)
    widths = [sum(layout.widths[at] for at in own) for own in layout.turns_of_weights] or [outputs]
    steps = len(layout.coefficients)
    total = 0
    for width in widths:
        short, long = sorted([inputs, outputs * width // sum(widths)])
        if _takes_gram(layout, short, long, dtype):
            stretches = len(_stretches(layout.coefficients))
            total += 4 * stretches * short**2 * long + (8 * steps - 6 * stretches) * short**3
        else:
            total += steps * (4 * short**2 * long + 2 * short**3)
    return count * total


def splits_rightly(layout: Matrices, dtype: str) -> bool:
    """Tries the user's function, which in a step runs only after the momentum has been written."""
    if not layout.split:
        return True
    split, shape = layout.split
    part_shapes = []

    def note_shape(part: Tensor) -> Tensor:
        part_shapes.append(part.shape)
        return part

    joined = split(paddle.zeros(shape, dtype), note_shape)
    are_matrices = all(len(each) > 1 and 0 not in each for each in part_shapes)
    return are_matrices and tuple(getattr(joined, "shape", ())) == shape


def update_scale(version: int, inputs: int, outputs: int) -> float:
    """Returns the factor that gives an orthogonal update its size; see docs/muon.md."""
    if version == 1:
        return math.sqrt(max(1, outputs / inputs))
    if version == 2:
        return math.sqrt(outputs / inputs)
    return math.sqrt(max(inputs, outputs))


def _by_users_function(directions: Tensor, layout: Matrices) -> Tensor:
    assert layout.split is not None
    split, shape = layout.split

    def of_part(part: Tensor) -> Tensor:
        return _iterated(part.reshape([-1, *part.shape[-2:]]), layout).reshape(part.shape)

    results = [split(each, of_part) for each in directions.reshape([-1, *shape]).unbind()]
    return paddle.stack(results).astype(directions.dtype).reshape(directions.shape)


def _by_fused_parts(directions: Tensor, layout: Matrices) -> Tensor:
    """Takes apart the weights that take turns along the outputs, such as Q, K and V."""
    count, rows, columns = directions.shape
    turn = sum(layout.widths)
    if layout.outputs_first:
        axis, in_turns, as_matrix = 2, [count, -1, turn, columns], [count, -1, columns]
    else:
        axis, in_turns, as_matrix = 3, [count, rows, -1, turn], [count, rows, -1]
    parts = directions.reshape(in_turns).split(list(layout.widths), axis)
    for own in layout.turns_of_weights:
        weight = parts[own[0]] if len(own) == 1 else paddle.concat([parts[at] for at in own], axis)
        update = _iterated(weight.reshape(as_matrix), layout).reshape(weight.shape)
        widths = [layout.widths[at] for at in own]
        for at, part in zip(own, [update] if len(own) == 1 else update.split(widths, axis)):
            parts[at] = part
    return paddle.concat(parts, axis).reshape(directions.shape)


def _iterated(x: Tensor, layout: Matrices) -> Tensor:
    """Runs the iteration on a stack of matrices, and scales the result."""
    _, rows, columns = x.shape
    inputs, outputs = (columns, rows) if layout.outputs_first else (rows, columns)
    scale = layout.scale * update_scale(layout.version, inputs, outputs)
    if _takes_gram(layout, min(rows, columns), max(rows, columns), compat.dtype_name(x)):
        return _gram_iteration(x, layout, scale)
    return _plain_iteration(x, layout, scale)


def _takes_gram(layout: Matrices, short: int, long: int, dtype: str) -> bool:
    if layout.method == "auto":
        return long >= _GRAM_FROM_RATIO * short and dtype != "bfloat16"
    return layout.method == "gram"


def _multiplies_halves(layout: Matrices, real: str, place: compat.Place) -> bool:
    return real == "float32" and not layout.in_float32 and compat.has_bfloat16_matmul(place)


# The Gram iteration.


def _gram_iteration(x: Tensor, layout: Matrices, scale: float) -> Tensor:
    """Divides by ‖U‖ and scales the result by way of the small matrices, at no pass over X."""
    if _multiplies_halves(layout, compat.dtype_name(x), x.place):
        return _gram_iteration_in_float16(x, layout, scale)
    stretches = _stretches(layout.coefficients)
    for number, coefficients in enumerate(stretches, 1):
        gram = _gram_of(x)
        size = compat.scalar_like(x, scale if number == len(stretches) else 1.0)
        if number == 1:
            inverse = _inverse_norms(gram, layout.epsilon)
            gram.multiply_(inverse.square())
            size = inverse * size
        x = _times(_factor_of_steps(gram, coefficients).multiply_(size), x)
    return x


def _gram_iteration_in_float16(x: Tensor, layout: Matrices, scale: float) -> Tensor:
    """It is not stable in bfloat16. Since float16 has little range, U is normalized before."""
    norms = x.square().sum([1, 2], keepdim=True).sqrt().clip(min=max(layout.epsilon, 1e-18))
    x = (x / norms).astype("float16")
    for coefficients in _stretches(layout.coefficients):
        x = _times(_factor_of_steps(_gram_of(x), coefficients), x)
    return compat.scaled(x.astype("float32"), scale)


def _gram_of(x: Tensor) -> Tensor:
    """Returns XXᵀ with X's short side first."""
    is_tall = x.shape[1] > x.shape[2]
    return paddle.matmul(x, x, transpose_x=is_tall, transpose_y=not is_tall)


def _times(factor: Tensor, x: Tensor) -> Tensor:
    """Multiplies X on its short side, which saves transposing a tall one."""
    is_tall = x.shape[1] > x.shape[2]
    return paddle.matmul(x, factor) if is_tall else paddle.matmul(factor, x)


def _stretches(coefficients: Triples) -> list[Triples]:
    """Returns the steps from each start to the next."""
    later_starts = range(_FIRST_STRETCH, len(coefficients), _STRETCH)
    later = [coefficients[start : start + _STRETCH] for start in later_starts]
    return [coefficients[:_FIRST_STRETCH], *later]


def _factor_of_steps(r: Tensor, coefficients: Triples) -> Tensor:
    """Returns the Q for which QX is the result of those steps, given R = XXᵀ.

    Z = bR + cR²      Q ← QZ + aQ      T = RZ + aR      R ← ZT + aT
    """
    q = None  # the identity
    for step, (a, b, c) in enumerate(coefficients, 1):
        z = compat.add_product(r, r, r, b, c)
        if step < len(coefficients):
            t = compat.add_product(r, r, z, a, 1.0)
            r = compat.add_product(t, z, t, a, 1.0)
        q = _add_to_diagonal(z, a) if q is None else compat.add_product(q, q, z, a, 1.0)
    return q


def _add_to_diagonal(matrices: Tensor, value: float) -> Tensor:
    real = "float64" if compat.dtype_name(matrices) == "float64" else "float32"
    diagonal = compat.full([matrices.shape[1]], value, real, matrices.place)
    matrices.add_(paddle.diag(diagonal).astype(matrices.dtype))
    return matrices


# The plain iteration.


def _plain_iteration(x: Tensor, layout: Matrices, last_scale: float) -> Tensor:
    _, rows, columns = x.shape
    is_tall = rows > columns  # it is then multiplied from the right, which saves transposing it
    for step, (a, b, c) in enumerate(layout.coefficients, 1):
        scale = last_scale if step == len(layout.coefficients) else 1.0
        gram = _gram_of(x)
        norm = _norm_on_host(gram, layout.epsilon) if step == 1 else 1.0
        if norm is None:
            factor = _first_factor(gram, (a, b, c), layout.epsilon, scale)
            x = _times(factor, x)
        else:
            factor = compat.add_product(gram, gram, gram, b / norm**2, c / norm**4)
            pair = (x, factor) if is_tall else (factor, x)
            x = compat.add_product(x, *pair, a * scale / norm, scale / norm)
    return x


def _norm_on_host(gram: Tensor, epsilon: float) -> float | None:
    """Returns ‖U‖ as a number, which the matmuls then divide by at no cost.

    It returns None for several matrices, on a device that the host would wait for, and where ‖U‖⁴
    is extreme.
    """
    if gram.shape[0] > 1 or not gram.place.is_cpu_place():
        return None
    squares = paddle.trace(gram, 0, 1, 2).item()
    return max(math.sqrt(squares), epsilon) if 1e-12 < squares < 1e12 else None


def _first_factor(gram: Tensor, abc: tuple[float, ...], epsilon: float, scale: float) -> Tensor:
    """Returns (a + bA + cA²) / ‖U‖."""
    a, b, c = abc
    inverse = _inverse_norms(gram, epsilon)
    gram.multiply_(inverse.square().astype(gram.dtype))
    factor = _add_to_diagonal(compat.add_product(gram, gram, gram, b, c), a)
    return factor.multiply_(compat.scaled(inverse, scale).astype(gram.dtype))


def _inverse_norms(gram: Tensor, epsilon: float) -> Tensor:
    """Returns each 1 / ‖U‖. The norm is in the trace of UUᵀ, so U takes no pass to normalize."""
    real = "float64" if compat.dtype_name(gram) == "float64" else "float32"
    size = gram.shape[1]
    rows = compat.arange(size, gram.place)
    on_diagonal = rows * compat.scalar_like(rows, size + 1)
    squares = paddle.gather(gram.reshape([-1, size * size]), on_diagonal, 1).astype(real)
    norms = squares.sum(1).sqrt().clip(min=max(epsilon, 1e-18))
    return norms.reciprocal().reshape([-1, 1, 1])
