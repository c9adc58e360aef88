"""A step and the storage formats in float64 NumPy, written from the manual."""

import importlib.util
import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

N_HEADS, N_KV_HEADS = 4, 2
PACKAGE = Path(__file__).resolve().parents[2] / "paddle_opt_ext"


def load(name, path):
    """Imports a module by its path, because the package needs Paddle and some tests have none."""
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    if str(path).endswith(".py"):
        sys.modules[name] = module  # dataclasses look their module up
    spec.loader.exec_module(module)
    return module


equations = load("equations", PACKAGE / "commands/equations.py")
RULES = equations.RULES
is_matrix, norm, orthogonalized = equations.is_matrix, equations.norm, equations.orthogonalized


@dataclass(frozen=True)
class Options(equations.Options):
    rescale_grad: float = 1.0
    max_learning_rate: float = 0.0  # turns on corrected weight decay
    maximize: bool = False
    clip: tuple = ()  # ("global", limit), ("norm", limit) or ("value", low, high)
    l1: float = 0.0
    l2: float = 0.0
    value_blocks: str = "column"
    ns_method: str = "plain"
    multi_precision: bool = True
    moment_format: str = "float32"
    master_format: str = "float32"


def buffers_of(rule):
    """Returns its usual buffers, and for each whether it is signed."""
    return RULES[rule].buffers(Options())


def in_effect(rule, o):
    """Returns the options as that rule takes them."""
    if not buffers_of(rule):  # so it has no momentum to be cautious with
        o = replace(o, caution=False)
    if rule == "rmsprop":  # whose ε is under the root, so that it needs a larger one
        o = replace(o, epsilon=math.sqrt(o.epsilon))
    if not RULES[rule].decay_is_coupled:
        return o
    # Their weight_decay is an L2 term, unless the parameter has its own.
    return replace(o, weight_decay=0.0, l2=o.l2 if o.l1 or o.l2 else o.weight_decay)


def block_labels(partition, shape, pooled=False):
    """For each element, the number of its Adam-mini block."""
    if partition == "element" or 0 in shape:
        return np.arange(math.prod(shape)).reshape(shape)
    if partition == "tensor":
        return np.zeros(shape, int)
    if partition == "expert_column":
        expert, _, column = np.indices(shape)
        return expert * shape[2] + column
    if partition in ("row", "column"):
        return np.indices(shape)[int(partition == "column")]
    sharing = N_HEADS // N_KV_HEADS
    layout = {
        "query": "q" * N_HEADS,
        "key": "k" * N_KV_HEADS,
        "qkv_interleaved": ("q" * sharing + "kv") * N_KV_HEADS,
        "qkv_concatenated": "q" * N_HEADS + "k" * N_KV_HEADS + "v" * N_KV_HEADS,
    }[partition]
    starts = [head == "v" or i == 0 for head in layout for i in range(shape[1] // len(layout))]
    labels = np.cumsum(starts) - 1
    if pooled:
        is_value = np.repeat([head == "v" for head in layout], shape[1] // len(layout))
        labels = np.unique(np.where(is_value, shape[1], labels), return_inverse=True)[1]
    return np.broadcast_to(labels, shape)


class Parameter:
    def __init__(self, weight, partition="element", pooled=False):
        self.w = np.array(weight, "float64")
        self.blocks = block_labels(partition, self.w.shape, pooled)
        self.state = {}
        self.t = 0


def step(rule, parameters, grads, o, nudge=0.0):
    """A gradient of None leaves its parameter alone. `nudge` is a relative error in each g."""
    o = in_effect(rule, o)
    total = math.sqrt(sum(norm(g) ** 2 for g in grads if g is not None))
    if o.max_learning_rate:
        o = replace(o, weight_decay=o.weight_decay * o.learning_rate / o.max_learning_rate)
    for p, g in zip(parameters, grads):
        if g is None:
            continue
        if o.clip and o.clip[0] == "value":
            g = np.clip(g, *o.clip[1:])
        elif o.clip:
            g = g * o.clip[1] / max(total if o.clip[0] == "global" else norm(g), o.clip[1])
        g = g * (1 + nudge)
        g = o.rescale_grad * ((-g if o.maximize else g) + o.l1 * np.sign(p.w)) + o.l2 * p.w
        p.t += 1
        p.w, p.state = RULES[rule].step(g, equations.Before(p.w, p.state, p.t, p.blocks), o)


def to_stored(values, dtype):
    """Rounds to nearest even. bfloat16 is held as uint16 bits, as Paddle's numpy() gives it."""
    if dtype != "bfloat16":
        return np.asarray(values).astype(dtype)
    fraction, exponent = np.frexp(np.asarray(values, "float64"))
    rounded = np.asarray(np.ldexp(np.rint(fraction * 256), exponent - 8), "float32")
    return np.asarray(rounded.view("uint32") >> 16).astype("uint16")


def from_stored(array):
    if array.dtype == np.uint16:
        array = np.asarray(array.astype("uint32") << np.uint32(16)).view("float32")
    return array.astype("float64")


def decode_weight(param, master):
    if master is None or master.dtype == np.float32:
        return from_stored(param if master is None else master)
    rest = master.astype("int64") * (1 if master.dtype == np.int16 else 256)
    bits = np.asarray(param.astype("int64") * 65536 + rest).astype("uint32")
    return bits.view("float32").astype("float64")


def for_each_element(headers, moment):
    return np.repeat(headers, 32)[: moment.size].reshape(moment.shape).astype("int64")


def decode_moment(moment, headers):
    if headers is None:
        return from_stored(moment)
    code, header = moment.astype("int64"), for_each_element(headers, moment)
    if moment.dtype == np.uint8:
        bits = (code + (header & 0x3FFF) - 255) << (17 + (header >> 14))
        return np.where(code == 0, 0, from_stored(np.asarray(bits, "uint32").view("float32")))
    binade, eighths = np.divmod(np.abs(code), 8)
    bottom = 2.0 ** ((header >> 7) - 127 - 15)
    size = bottom * np.where(binade, 2.0**binade / 2 * (1 + eighths / 8), eighths / 8)
    return np.sign(code) * np.where(
        size < 2.0**128, size, np.where(size == 2.0**128, np.inf, np.nan)
    )


def code_error(wanted, signed):
    """What the 8-bit code may cost each element: one code, or the way up to the lowest."""
    groups = np.abs(np.append(wanted, np.zeros(-wanted.size % 32))).reshape(-1, 32)
    peak = groups.max(1, keepdims=True)
    if signed:  # the power of two is at most 2.14 times the peak
        errors = np.maximum(groups / 8, np.maximum(2.14 * peak, 2.0**-107) * 2.0**-18)
    else:
        least = np.where(groups > 0, groups, np.inf).min(1, keepdims=True)
        binades = np.log2(np.maximum(peak / least, 1))
        share = np.select([binades < 3.8, binades < 7.7, binades < 15.6], [64, 32, 16], 8)
        errors = np.maximum(groups / share, np.maximum(peak * 2.0**-31.5, 2.0**-126) * (groups > 0))
    return errors.reshape(-1)[: wanted.size].reshape(wanted.shape)


def decode_moment_of_format_1(moment, scales):
    scale = np.repeat(from_stored(scales), 32)[: moment.size].reshape(moment.shape)
    if moment.dtype == np.uint8:
        return (scale * moment / 255) ** 2
    return scale * np.sign(moment) * (moment / 127) ** 2
