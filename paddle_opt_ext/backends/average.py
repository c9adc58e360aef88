"""Moving averages toward their tensors, in one fused pass or in Paddle ops."""

from __future__ import annotations

import functools
from itertools import compress
from typing import NamedTuple

import paddle
from paddle import Tensor

from .. import formats
from ..common.request import FLOAT_DTYPES, WEIGHT_DTYPES, Refused
from ..paddle_api import compat
from . import BackendName, Composite, choose, native
from .check import check_overlap, check_tensor

COPIED_DTYPES = ("int8", "uint8", "int16", "int32", "int64", "bool")
_SQUARINGS = 12  # which are worth 4,096 power iterations


class Columns(NamedTuple):
    """Three lists with an entry for each average."""

    averages: list[Tensor]
    tensors: list[Tensor]
    masters: list[Tensor | None]


def average_dtype(tensor: Tensor) -> str:
    """Returns the dtype in which the tensor's average is kept."""
    dtype = compat.dtype_name(tensor)
    return "float32" if dtype in ("float16", "bfloat16") else dtype


class Averager:
    """Runs the pass where the tensor `home` is. It checks every tensor in the call that uses it."""

    def __init__(self, backend: BackendName, home: Tensor) -> None:
        self._home = home  # a place cannot be copied or pickled
        self.is_fused = not isinstance(choose(backend, {compat.device_of(self.place)}), Composite)
        self._memo = bytearray()  # see bindings/views.h

    @property
    def place(self) -> compat.Place:
        return compat.place_of(self._home)

    def check(self, columns: Columns) -> None:
        """Raises Refused if `run` would."""
        if self.is_fused:
            self._call_kernels(columns, 1.0, 0.0, only_check=True)
        else:
            _check(columns, self.place)

    def is_capturing(self) -> bool:
        """Returns whether the pass would be recorded into a CUDA graph."""
        stream = native.stream_of(self.place) if self.is_fused else None
        return stream is not None and native.kernels.is_capturing(stream)

    def move(self, columns: Columns, decay: float) -> None:
        """Runs the pass with that decay. Its ends are exact, though 0 times infinity is NaN."""
        if decay in (0, 1):
            self.check(columns)
        if decay == 0:
            for average in columns.averages:
                if 0 not in average.shape:
                    average.detach().zero_()
        if decay == 1:  # only what is copied changes
            is_copied = [compat.dtype_name(each) in COPIED_DTYPES for each in columns.tensors]
            columns = Columns(*(list(compress(column, is_copied)) for column in columns))
        self.run(columns, decay, 1 - decay)

    def run(self, columns: Columns, keep: float, take: float) -> None:
        """Sets each average to keep·average + take·weight, or raises Refused and changes none."""
        if self.is_fused:
            return self._call_kernels(columns, keep, take, only_check=False)
        _check(columns, self.place)
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            for average, tensor, master in zip(*columns):
                if 0 not in average.shape:
                    compat.overwrite(average, _blended(average, tensor, master, keep, take))

    def _call_kernels(self, columns: Columns, keep: float, take: float, only_check: bool) -> None:
        stream = native.stream_of(self.place) or 0
        kernels = native.kernels
        try:
            kernels.average(compat.VIEWER, self._memo, *columns, keep, take, only_check, stream)
        except kernels.Refused as refusal:
            raise Refused(*refusal.args) from None


def singular_vectors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the left and the right vector of the matrix's largest singular value.

    It squares the Gram matrix, which takes a few products where a decomposition takes seconds.
    """
    if matrix.shape[0] > matrix.shape[1]:
        right, left = singular_vectors(matrix.T)
        return left, right
    normalize = functools.partial(paddle.nn.functional.normalize, axis=0, epsilon=1e-30)
    gram = paddle.matmul(matrix, matrix, transpose_y=True)
    for _ in range(_SQUARINGS):
        gram = gram / gram.abs().max().clip(min=1e-30)
        gram = paddle.matmul(gram, gram)
    left = normalize(paddle.gather(gram, gram.diagonal().argmax().reshape([1])).flatten())
    return left, normalize(paddle.matmul(left, matrix))


def _blended(
    average: Tensor, tensor: Tensor, master: Tensor | None, keep: float, take: float
) -> Tensor:
    """The twin of custom_ops/core/average.h."""
    if compat.dtype_name(tensor) in COPIED_DTYPES:
        return tensor.detach()
    if master is None:
        weight = compat.cast(tensor.detach(), average_dtype(tensor))
    else:
        stored = formats.weight_format_storing(compat.dtype_name(master))
        weight = stored.decode(tensor.detach().reshape([-1]), master.reshape([-1]))
        weight = weight.reshape(tensor.shape)
    return compat.scaled(average, keep) + compat.scaled(weight, take)


def _check(columns: Columns, place: compat.Place) -> None:
    """The checks of custom_ops/core/average_plan.cc."""
    uses = []
    for row, (average, tensor, master) in enumerate(zip(*columns)):
        dtype, shape = compat.dtype_name(tensor), list(tensor.shape)
        if master is not None and (dtype, compat.dtype_name(master)) not in WEIGHT_DTYPES.values():
            raise Refused(row, "the master's dtype does not fit the tensor's")
        if dtype not in (*FLOAT_DTYPES, *COPIED_DTYPES) or not tensor.is_dense():
            raise Refused(row, "the tensor is not a dense tensor of real numbers")
        for name, each in (("average", average), ("tensor", tensor), ("master", master)):
            if each is None:
                continue
            if list(each.shape) != shape:
                raise Refused(row, f"the {name} has another shape than the tensor")
            is_written = name == "average"
            wanted = average_dtype(tensor) if is_written else compat.dtype_name(each)
            check_tensor(row, name, each, (wanted, shape), [place])
            uses.append((row, each, is_written))
    check_overlap(uses, "the average shares memory with another tensor")
