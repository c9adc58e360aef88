"""Muon's Newton-Schulz iteration, on Paddle's batched matmul."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from ..common.request import Matrices
from ..paddle_api import compat


def orthogonalized(directions: Tensor, layout: Matrices) -> Tensor:
    """Returns the update for a stack of the matrices of any number of parameters of one layout."""
    if layout.split:
        return _by_users_function(directions, layout)
    if layout.widths:
        return _by_fused_parts(directions, layout)
    return _iterated(directions, layout)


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
    parts = [_iterated(part.reshape(as_matrix), layout).reshape(part.shape) for part in parts]
    return paddle.concat(parts, axis).reshape(directions.shape)


def _iterated(x: Tensor, layout: Matrices) -> Tensor:
    """Runs the iteration on a stack of matrices, and scales the result in its last step."""
    _, rows, columns = x.shape
    inputs, outputs = (columns, rows) if layout.outputs_first else (rows, columns)
    last_scale = layout.scale * update_scale(layout.version, inputs, outputs)
    is_tall = rows > columns  # it is then multiplied from the right, which saves transposing it
    for step, (a, b, c) in enumerate(layout.coefficients, 1):
        scale = last_scale if step == len(layout.coefficients) else 1.0
        gram = paddle.matmul(x, x, transpose_x=is_tall, transpose_y=not is_tall)
        norm = _norm_on_host(gram, rows * columns, layout.epsilon) if step == 1 else 1.0
        if norm is None:
            factor = _first_factor(gram, (a, b, c), layout.epsilon, scale)
            x = paddle.matmul(x, factor) if is_tall else paddle.matmul(factor, x)
        else:
            factor = compat.add_product(gram, gram, gram, b / norm**2, c / norm**4)
            pair = (x, factor) if is_tall else (factor, x)
            x = compat.add_product(x, *pair, a * scale / norm, scale / norm)
    return x


_MAY_SHARE_A_WAVE = 1 << 18  # elements: half a wave on the CPU


def _norm_on_host(gram: Tensor, elements: int, epsilon: float) -> float | None:
    """Returns ‖U‖ as a number, which the matmuls then divide by at no cost.

    It returns None for several matrices, on a device that the host would wait for, and where ‖U‖⁴
    is extreme. So it does for a small matrix, which must round alike whether or not it is alone.
    """
    if gram.shape[0] > 1 or elements <= _MAY_SHARE_A_WAVE or not gram.place.is_cpu_place():
        return None
    squares = paddle.trace(gram, 0, 1, 2).item()
    return max(math.sqrt(squares), epsilon) if 1e-12 < squares < 1e12 else None


def _first_factor(gram: Tensor, abc: tuple[float, ...], epsilon: float, scale: float) -> Tensor:
    """Returns (a + bA + cA²) / ‖U‖. The norm is in the trace, so U takes no pass to normalize."""
    a, b, c = abc
    real = "float64" if compat.dtype_name(gram) == "float64" else "float32"
    size, place = gram.shape[1], gram.place
    rows = compat.arange(size, place)
    on_diagonal = rows * compat.scalar_like(rows, size + 1)
    squares = paddle.gather(gram.reshape([-1, size * size]), on_diagonal, 1).astype(real)
    norms = squares.sum(1).sqrt().clip(min=max(epsilon, 1e-18))
    inverse = norms.reciprocal().reshape([-1, 1, 1])

    gram.multiply_(inverse.square().astype(gram.dtype))
    factor = compat.add_product(gram, gram, gram, b, c)
    factor.add_(paddle.diag(compat.full([size], a, real, place)).astype(gram.dtype))
    return factor.multiply_(compat.scaled(inverse, scale).astype(gram.dtype))
