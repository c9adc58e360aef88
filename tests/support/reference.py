"""The rules and the storage formats in float64 NumPy, written from the manual."""

import math
from dataclasses import dataclass, replace

import numpy as np

N_HEADS, N_KV_HEADS = 4, 2


@dataclass(frozen=True)
class Options:
    learning_rate: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    momentum: float = 0.9
    use_nesterov: bool = False
    rho: float = 0.95
    centered: bool = False
    rescale_grad: float = 1.0
    weight_decay: float = 0.1
    max_learning_rate: float = 0.0  # turns on corrected weight decay
    amsgrad: bool = False
    caution: bool = False
    maximize: bool = False
    clip: tuple = ()  # ("global", limit), ("norm", limit) or ("value", low, high)
    l1: float = 0.0
    l2: float = 0.0
    trust_clip: bool = False
    weight_norm_bounds: tuple = None
    value_blocks: str = "column"
    muon_version: int = 1
    ns_method: str = "plain"
    multi_precision: bool = True
    moment_format: str = "float32"
    master_format: str = "float32"


def in_effect(rule, o):
    """Returns the options as that rule takes them."""
    if rule == "sgd":  # which has no momentum to be cautious with
        o = replace(o, caution=False)
    if (
        rule == "rmsprop"
    ):  # whose ε is under the root, so that it needs a larger one to the same end
        o = replace(o, epsilon=math.sqrt(o.epsilon))
    if rule not in ("adam", "momentum", "sgd", "rmsprop"):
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
        self.labels = block_labels(partition, self.w.shape, pooled).reshape(-1)
        self.m = np.zeros_like(self.w)
        self.v = np.zeros(self.labels.max(initial=-1) + 1)
        self.v_max = np.zeros_like(self.v)
        self.mean_grad = np.zeros_like(self.w)
        self.t = 0


def norm(x):
    return math.sqrt(np.sum(np.square(x)))


def adam_direction(p, g, o):
    p.m = o.beta1 * p.m + (1 - o.beta1) * g
    mean_squares = np.bincount(p.labels, (g * g).reshape(-1)) / np.bincount(p.labels)
    p.v = o.beta2 * p.v + (1 - o.beta2) * mean_squares
    p.v_max = np.maximum(p.v_max, p.v)
    v = (p.v_max if o.amsgrad else p.v)[p.labels].reshape(p.w.shape)
    return (p.m / (1 - o.beta1**p.t)) / (np.sqrt(v / (1 - o.beta2**p.t)) + o.epsilon)


def momentum_direction(p, g, o):
    p.m = o.momentum * p.m + g
    return g + o.momentum * p.m if o.use_nesterov else p.m


def rmsprop_direction(p, g, o):
    """Paddle's momentum includes the rate, which the step multiplies by again."""
    p.v = o.rho * p.v + (1 - o.rho) * (g * g).reshape(-1)
    if o.centered:
        p.mean_grad = o.rho * p.mean_grad + (1 - o.rho) * g
    variance = p.v.reshape(g.shape) - p.mean_grad**2
    p.m = o.momentum * p.m + o.learning_rate * g / np.sqrt(variance + o.epsilon)
    return p.m / o.learning_rate


DIRECTIONS = {
    "momentum": momentum_direction,
    "rmsprop": rmsprop_direction,
    "sgd": lambda p, g, o: g,
}


def is_matrix(shape):
    """Those of the table's tensors that go to Muon."""
    return len(shape) > 1 and 0 not in shape


def muon_momentum(p, g, o):
    p.m = o.momentum * p.m + (1 - o.momentum) * g
    return (1 - o.momentum) * g + o.momentum * p.m if o.use_nesterov else p.m


def orthogonalized(u, version=1, coefficients=((3.4445, -4.7750, 2.0315),) * 5, epsilon=1e-8):
    """Through the singular values, on which alone the iteration acts."""
    left, values, right = np.linalg.svd(u, full_matrices=False)
    values = values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), epsilon)
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    inputs, outputs = u.shape[-2:]
    scale = {1: max(1, outputs / inputs), 2: outputs / inputs, 3: max(inputs, outputs)}[version]
    return 0.2 * math.sqrt(scale) * (left * values[..., None, :]) @ right


def step(rule, parameters, grads, o):
    """A gradient of None leaves its parameter alone."""
    o = in_effect(rule, o)
    total = math.sqrt(sum(norm(g) ** 2 for g in grads if g is not None))
    decay = o.weight_decay * (o.learning_rate / o.max_learning_rate if o.max_learning_rate else 1)
    for p, g in zip(parameters, grads):
        if g is None:
            continue
        if o.clip and o.clip[0] == "value":
            g = np.clip(g, *o.clip[1:])
        elif o.clip:
            g = g * o.clip[1] / max(total if o.clip[0] == "global" else norm(g), o.clip[1])
        g = o.rescale_grad * ((-g if o.maximize else g) + o.l1 * np.sign(p.w)) + o.l2 * p.w

        p.t += 1
        if rule.startswith("muon") and is_matrix(g.shape):
            r = muon_momentum(p, g, o)
            r = orthogonalized(r, o.muon_version, epsilon=o.epsilon) if rule == "muon" else r
        else:
            r = DIRECTIONS.get(rule, adam_direction)(p, g, o)
        if o.caution and g.size:
            agreeing = p.m * g > 0
            r = r * agreeing / max(agreeing.mean(), 1e-3)

        if rule == "lamb":
            u, ratio = r + decay * p.w, 1
            if norm(p.w) > 0 and norm(u) > 0:
                ratio = np.clip(norm(p.w), *(o.weight_norm_bounds or (0, math.inf))) / norm(u)
            p.w = p.w - o.learning_rate * (min(ratio, 1) if o.trust_clip else ratio) * u
        else:
            p.w = p.w * (1 - o.learning_rate * decay) - o.learning_rate * r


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
