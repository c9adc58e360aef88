"""The kernels' checks of dtype, shape and place, for the backends that go through Paddle."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import paddle
from paddle import Tensor

from ..common.request import FLOAT_DTYPES, WEIGHT_DTYPES, Batch, Refused, Spec, Update
from ..paddle_api import compat


def check_batch(batch: Batch) -> None:
    """Raises Refused for the first tensor that is not what its settings call for."""
    written = []
    for row, update in enumerate(batch.updates):
        _check_update(row, update)
        if 0 not in update.param.shape:
            written += [(row, tensor, True) for tensor in (update.param, *update.state.values())]
    check_overlap(written, "it shares memory with another tensor that the step writes")


def _check_update(row: int, update: Update) -> None:
    param, grad, state, settings = update
    shape, place = list(param.shape), compat.place_of(param)
    param_dtype, _ = WEIGHT_DTYPES[settings.weights]
    check_tensor(row, "parameter", param, (param_dtype, shape), [place])

    if not isinstance(grad, paddle.Tensor) or compat.dtype_name(grad) not in FLOAT_DTYPES:
        raise Refused(row, "the gradient is not a dense floating-point tensor")
    check_tensor(row, "gradient", grad, (compat.dtype_name(grad), shape), [place])

    specs = settings.specs(shape)
    places = [] if 0 in shape else [place, compat.offload_place(place)]
    for role in {**state, **specs}:
        if role not in specs:
            raise Refused(row, f"the {role} is present, expected absent")
        check_tensor(row, role, state.get(role), specs[role], places)


def check_tensor(
    row: int, name: str, tensor: object, spec: Spec, places: Sequence[compat.Place]
) -> None:
    """Raises Refused unless it fits the spec, and lies contiguous on one of the places, if any."""
    dtype, shape = spec
    if not isinstance(tensor, paddle.Tensor) or not tensor.is_dense():
        raise Refused(row, f"the {name} is not a dense tensor, expected {dtype}")
    if compat.dtype_name(tensor) != dtype:
        raise Refused(row, f"the {name} is {compat.dtype_name(tensor)}, expected {dtype}")
    if list(tensor.shape) != shape:
        raise Refused(row, f"the {name} has shape {list(tensor.shape)}, expected {shape}")
    if 0 in shape or not places:
        return
    if not compat.has_storage(tensor):
        raise Refused(row, f"the {name} has no dense storage")
    if not tensor.is_contiguous():
        raise Refused(row, f"the {name} is not contiguous")
    if not any(map(tensor.place._equals, places)):
        raise Refused(row, f"the {name} is on another device than the rest")


def check_overlap(uses: Iterable[tuple[int, Tensor, bool]], reason: str) -> None:
    """Raises Refused if a written tensor shares memory. A use is (row, tensor, is it written)."""
    extents = []
    for row, tensor, is_written in uses:
        if 0 not in tensor.shape:
            place, (begin, end) = str(tensor.place), compat.addresses_of(tensor)
            extents.append(((place, begin), (place, end), row, is_written))

    furthest_end = written_end = ("", 0)
    written_row = 0
    for start, stop, row, is_written in sorted(extents):
        if is_written and start < furthest_end:
            raise Refused(row, reason)
        if start < written_end:
            raise Refused(written_row, reason)
        if is_written:
            written_end, written_row = stop, row
        furthest_end = max(furthest_end, stop)
