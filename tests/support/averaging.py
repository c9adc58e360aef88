"""Weight averages in every format, with NumPy's results. It needs no Paddle."""

from typing import NamedTuple, Optional

import numpy as np
import reference

DECAY = 0.9
SHAPES = [(), (5, 9), (0, 3), (16384 * 2 + 37,)]
COPIED = ["int8", "uint8", "int16", "int32", "int64", "bool"]


class Row(NamedTuple):
    average: np.ndarray
    tensor: np.ndarray
    master: Optional[np.ndarray]
    expected: np.ndarray
    offset: int


def _stored_weights(fine):
    """Yields each format's tensor and master, and the weight that they stand for."""
    yield fine, None, fine
    yield fine.astype("float64") / 3, None, fine.astype("float64") / 3
    is_stale = np.arange(fine.size) % 7 == 3  # these weights were set from outside
    for dtype in ("float16", "bfloat16"):
        half = reference.to_stored(np.where(is_stale, fine + 1, fine), dtype)
        coarse = reference.from_stored(half).astype("float32")
        yield half, None, coarse
        yield half, fine, np.where(is_stale, coarse, fine)
    bits = fine.view("int32")
    upper = (bits + 0x8000) & -0x10000
    half, rest = (upper >> 16).astype("uint16"), bits - upper
    yield half, rest.astype("int16"), fine
    yield half, (rest >> 8).astype("int8"), (bits & -0x100).view("float32")


def rows():
    random, found = np.random.default_rng(0), []
    for shape in SHAPES:
        size, flat = int(np.prod(shape)), []
        for tensor, master, weight in _stored_weights(random.standard_normal(size, "float32")):
            real = weight.dtype.type
            average = random.standard_normal(size).astype(real)
            flat.append((average, tensor, master, real(DECAY) * average + real(1 - DECAY) * weight))
        for dtype in COPIED:
            tensor = random.integers(-(2**62), 2**62, size) * (random.random(size) < 0.7)
            flat.append((np.ones(size, dtype), tensor.astype(dtype), None, tensor.astype(dtype)))
        for offset in (0, 1):
            for arrays in flat:
                shaped = [None if each is None else each.reshape(shape) for each in arrays]
                found.append(Row(*shaped, offset))
    return found


def put(device, some_rows):
    """Returns the averages, tensors and masters as buffers of a device of tests/kernels."""
    return [
        [None if row[column] is None else device.put(row[column], row.offset) for row in some_rows]
        for column in range(3)
    ]


def run(device, averages, tensors, masters):
    lists, factors = (averages, tensors, masters), (DECAY, 1 - DECAY)
    device.kernels.average(device.viewer(), bytearray(), *lists, *factors, False, device.stream)


def check(device):
    table = rows()
    averages, tensors, masters = put(device, table)
    run(device, averages, tensors, masters)
    for row, average, tensor in zip(table, averages, tensors):
        np.testing.assert_array_equal(device.get(average), row.expected)
        np.testing.assert_array_equal(device.get(tensor), row.tensor)
