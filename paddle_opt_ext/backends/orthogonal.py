"""Muon's Newton-Schulz iteration, on Paddle's batched matmul.

The steps are taken in stretches. A stretch forms the small, square matrix XXᵀ, takes its steps on
that, and multiplies X by the outcome. The plain iteration has one step in each stretch. The Gram
iteration has several, which pays if X is far from square.
"""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from ..common.request import Matrices
from ..paddle_api import compat
from ..rules.muon import Triples

WRONG_SPLIT = "its split_concat_func must keep its shape, and split it into matrices"
# Rounding gives XXᵀ negative eigenvalues, which grow in every step. So the Gram iteration starts
# anew from X after its first two steps, and after every three that follow.
_FIRST_STRETCH, _STRETCH = 2, 3
# A stretch magnifies its rounding errors by the product of its a. Three "simple" steps give 41.
_MOST_GROWTH = 42
_SMALLEST_NORM = 1e-18  # whose square float32 still holds
_LARGEST_ELEMENT = 2.0**20  # so that float32 holds the sum of the squares of any matrix
_LARGEST_IN_COMPANY = 1 << 18  # elements; a larger matrix shares no wave on the CPU


def orthogonalized(directions: Tensor, layout: Matrices) -> Tensor:
    """Returns the update for a stack of the matrices of any number of parameters of one layout."""
    if layout.split:
        return _by_users_function(directions, layout)
    if layout.by_head:
        return _by_heads(directions, layout)
    if layout.widths:
        return _by_fused_parts(directions, layout)
    return _iterated(directions, layout)


def flops_of(layout: Matrices) -> int:
    """Returns the flops of the matmuls for one parameter. A user's function counts as no split."""
    count, rows, columns = layout.shape
    outputs, inputs = (rows, columns) if layout.outputs_first else (columns, rows)
    widths = [sum(layout.widths[at] for at in own) for own in layout.turns_of_weights] or [outputs]
    if layout.by_head:
        count, outputs = count * outputs // sum(widths), sum(widths)
    total = 0
    for width in widths:
        short, long = sorted([inputs, outputs * width // sum(widths)])
        total += _flops(_stretches(layout, short, long), short, long)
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


def _by_heads(directions: Tensor, layout: Matrices) -> Tensor:
    """Makes each turn along the outputs a matrix of its own, and each part of a turn."""
    count, rows, columns = directions.shape
    turn = sum(layout.widths)
    iterate = _by_fused_parts if len(layout.widths) > 1 else _iterated
    if layout.outputs_first:
        return iterate(directions.reshape([-1, turn, columns]), layout).reshape(directions.shape)
    heads = directions.reshape([count, rows, -1, turn]).transpose([0, 2, 1, 3])
    updates = iterate(heads.reshape([-1, rows, turn]), layout).reshape(heads.shape)
    return updates.transpose([0, 2, 1, 3]).reshape(directions.shape)


def _iterated(x: Tensor, layout: Matrices) -> Tensor:
    """Runs the iteration on a stack of matrices, and scales the result."""
    count, rows, columns = x.shape
    inputs, outputs = (columns, rows) if layout.outputs_first else (rows, columns)
    scale = layout.scale * update_scale(layout.version, inputs, outputs)
    stretches = _stretches(layout, min(rows, columns), max(rows, columns))
    epsilon = max(layout.epsilon, _SMALLEST_NORM)

    may_use_halves = compat.dtype_name(x) == "float32" and not layout.in_float32
    uses_halves = may_use_halves and compat.has_float16_matmul(x.place)
    iterate = _in_float16 if uses_halves else _at_full_precision
    if layout.batch == "alone" and count > 1:
        return paddle.concat([iterate(each, stretches, epsilon, scale) for each in x.split(count)])
    return iterate(x, stretches, epsilon, scale)


def _shrink_if_huge(x: Tensor) -> None:
    """Shrinks the matrices whose norm might overflow, and multiplies the others by exactly 1."""
    largest = paddle.linalg.norm(x.reshape([x.shape[0], -1]), math.inf, axis=1)
    excess = (largest / _LARGEST_ELEMENT).clip(min=1.0, max=math.inf)
    x.multiply_(excess.reciprocal().reshape([-1, 1, 1]))


def _stretches(layout: Matrices, short: int, long: int) -> list[Triples]:
    """Returns the steps from each start to the next, for a matrix with those sides."""
    steps = layout.coefficients
    plain: list[Triples] = [(step,) for step in steps]
    later_starts = range(_FIRST_STRETCH, len(steps), _STRETCH)
    gram = [steps[:_FIRST_STRETCH], *(steps[start : start + _STRETCH] for start in later_starts)]
    if layout.method != "auto":
        return gram if layout.method == "gram" else plain

    growth = max(math.prod(a for a, _, _ in stretch) for stretch in gram)
    is_faster = _flops(gram, short, long) < _flops(plain, short, long)
    return gram if is_faster and growth <= _MOST_GROWTH else plain


def _flops(stretches: list[Triples], short: int, long: int) -> int:
    return sum(4 * short**2 * long + (8 * len(steps) - 6) * short**3 for steps in stretches)


def _at_full_precision(x: Tensor, stretches: list[Triples], epsilon: float, scale: float) -> Tensor:
    """Finds ‖U‖ in the trace of UUᵀ. On the host, a large matrix's products divide by it."""
    if x.shape[0] == 1 and x.place.is_cpu_place() and math.prod(x.shape) > _LARGEST_IN_COMPANY:
        gram = _gram_of(x)
        squares = _traces(gram).item()
        if 1e-12 < squares < 1e12:  # or float32 could not hold the factor 1 / ‖U‖⁴
            return _after_stretches(x, gram, stretches, max(math.sqrt(squares), epsilon), scale)

    _shrink_if_huge(x)
    gram = _gram_of(x)
    inverse = _traces(gram).sqrt().clip(min=epsilon).reciprocal()
    gram.multiply_(inverse.square())
    return _after_stretches(x.multiply_(inverse), gram, stretches, 1.0, scale)


def _in_float16(x: Tensor, stretches: list[Triples], epsilon: float, scale: float) -> Tensor:
    """Normalizes U first and scales the result last, since float16 has little range."""
    _shrink_if_huge(x)
    norms = x.square().sum([1, 2], keepdim=True).sqrt().clip(min=epsilon)
    x = (x / norms).astype("float16")
    with compat.summing_products_in_float32(x.place):
        x = _after_stretches(x, _gram_of(x), stretches, 1.0, 1.0)
    return x.astype("float32").scale_(scale)


def _after_stretches(
    x: Tensor, gram: Tensor, stretches: list[Triples], norm: float, scale: float
) -> Tensor:
    """Iterates on X / norm, given XXᵀ, and multiplies the result by `scale`."""
    for number, steps in enumerate(stretches, 1):
        if number > 1:
            gram, norm = _gram_of(x), 1.0
        size = (scale if number == len(stretches) else 1.0) / norm
        if len(steps) == 1:  # then the products themselves scale, and add aX
            a, b, c = steps[0]
            z = compat.add_product(gram, gram, gram, b / norm**2, c / norm**4)
            x = compat.add_product(x, *_in_order(z, x), a * size, size)
        else:
            q = _factor_of_steps(_scaled_in_place(gram, norm**-2), steps)
            x = paddle.matmul(*_in_order(_scaled_in_place(q, size), x))
    return x


def _scaled_in_place(matrices: Tensor, factor: float) -> Tensor:
    return matrices if factor == 1 else matrices.multiply_(compat.scalar_like(matrices, factor))


def _gram_of(x: Tensor) -> Tensor:
    """Returns XXᵀ with X's short side first."""
    is_tall = x.shape[1] > x.shape[2]
    return paddle.matmul(x, x, transpose_x=is_tall, transpose_y=not is_tall)


def _in_order(factor: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Puts the factor on X's short side, which saves transposing a tall one."""
    is_tall = x.shape[1] > x.shape[2]
    return (x, factor) if is_tall else (factor, x)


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


def _traces(matrices: Tensor) -> Tensor:
    """Returns each trace, shaped to broadcast. Paddle's own copies its strides to the device."""
    count, size, _ = matrices.shape
    diagonals = matrices.reshape([count, size * size])[:, :: size + 1]
    return diagonals.sum(1).reshape([count, 1, 1])
