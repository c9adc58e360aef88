"""Muon's Newton-Schulz iteration, on Paddle's batched matmul."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from ..paddle_api import compat
from ..request import Matrices


def orthogonalized(directions: Tensor, layout: Matrices) -> Tensor:
    """`directions` stacks the matrices of any number of parameters of that layout."""
    count, rows, columns = directions.shape
    if layout.split:
        split, shape = layout.split

        def of_part(part: Tensor) -> Tensor:
            return _iterated(part.reshape([-1, *part.shape[-2:]]), layout).reshape(part.shape)

        results = [split(each, of_part) for each in directions.reshape([-1, *shape]).unbind()]
        return paddle.stack(results).astype(directions.dtype).reshape(directions.shape)
    if not layout.widths:
        return _iterated(directions, layout)

    turn = sum(layout.widths)
    if layout.outputs_first:
        axis, in_turns, as_matrix = 2, [count, -1, turn, columns], [count, -1, columns]
    else:
        axis, in_turns, as_matrix = 3, [count, rows, -1, turn], [count, rows, -1]
    parts = directions.reshape(in_turns).split(list(layout.widths), axis)
    parts = [_iterated(part.reshape(as_matrix), layout).reshape(part.shape) for part in parts]
    return paddle.concat(parts, axis).reshape(directions.shape)


def splits_rightly(layout: Matrices, dtype: str) -> bool:
    """Tries the user's function, which in a step runs only after the momentum has been written."""
    if not layout.split:
        return True
    (split, shape), parts = layout.split, []

    def noted(part: Tensor) -> Tensor:
        parts.append(part.shape)
        return part

    joined = split(paddle.zeros(shape, dtype), noted)
    are_matrices = all(len(part) > 1 and 0 not in part for part in parts)
    return are_matrices and tuple(getattr(joined, "shape", ())) == shape


def _iterated(x: Tensor, layout: Matrices) -> Tensor:
    """A tall matrix is multiplied from the right, which saves transposing it."""
    inputs, outputs = x.shape[:0:-1] if layout.outputs_first else x.shape[1:]
    area = (max(1, outputs / inputs), outputs / inputs, max(inputs, outputs))[layout.version - 1]
    is_tall = x.shape[1] > x.shape[2]
    for step, (a, b, c) in enumerate(layout.coefficients, 1):
        scale = layout.scale * math.sqrt(area) if step == len(layout.coefficients) else 1.0
        gram = paddle.matmul(x, x, transpose_x=is_tall, transpose_y=not is_tall)
        if norm := (1.0 if step > 1 else _plain_norm(gram, layout.epsilon)):
            factor = compat.add_product(gram, gram, gram, b / norm**2, c / norm**4)
            pair = (x, factor) if is_tall else (factor, x)
            x = compat.add_product(x, *pair, a * scale / norm, scale / norm)
        else:
            factor = _first_factor(gram, (a, b, c), layout.epsilon, scale)
            x = paddle.matmul(x, factor) if is_tall else paddle.matmul(factor, x)
    return x


def _plain_norm(gram: Tensor, epsilon: float) -> float | None:
    """‖U‖ as a number, which the matmuls then divide by at no cost.

    None for several matrices, on a device that the host would wait for, and where ‖U‖⁴ is extreme.
    """
    if gram.shape[0] > 1 or not gram.place.is_cpu_place():
        return None
    squares = paddle.trace(gram, 0, 1, 2).item()
    return max(math.sqrt(squares), epsilon) if 1e-12 < squares < 1e12 else None


def _first_factor(gram: Tensor, abc: tuple[float, ...], epsilon: float, scale: float) -> Tensor:
    """(a + bA + cA²) / ‖U‖. The norm is in the trace, so U itself takes no pass to normalize."""
    (a, b, c), real = abc, "float64" if compat.dtype_name(gram) == "float64" else "float32"
    size = gram.shape[1]
    on_diagonal = paddle.arange(0, size * size, size + 1)
    squares = paddle.gather(gram.reshape([-1, size * size]), on_diagonal, 1).astype(real)
    inverse = squares.sum(1).sqrt().clip(min=max(epsilon, 1e-18)).reciprocal().reshape([-1, 1, 1])
    gram.multiply_(inverse.square().astype(gram.dtype))
    factor = compat.add_product(gram, gram, gram, b, c)
    factor.add_(paddle.diag(paddle.full([size], a, real)).astype(gram.dtype))
    return factor.multiply_((inverse * paddle.full([1], scale, real)).astype(gram.dtype))
