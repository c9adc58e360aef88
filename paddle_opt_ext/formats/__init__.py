"""How state is stored. A format only encodes and decodes, and knows nothing of any rule."""

import math

import numpy as np

from ..common.request import Spec
from .moments import (
    MOMENT_FORMATS,
    MomentFormat,
    is_moment_dtype,
    moment_format,
    moment_format_storing,
)
from .weights import (
    MASTER_DTYPES,
    MASTER_FORMAT_NAMES,
    choose_weight_format,
    is_plain_master,
    master_dtype_of_key,
    weight_format,
    weight_format_storing,
)


def bytes_of(spec: Spec) -> int:
    dtype, shape = spec
    return math.prod(shape) * np.dtype(dtype.replace("bfloat16", "float16")).itemsize
