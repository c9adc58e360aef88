"""The one table of cases that every backend, instruction set, simulator and GPU is held to.

It needs no Paddle. A runner has `step(grads)`, and `read()`, which returns for each parameter its
tensors as stored, by role.
"""

import copy
import zlib
from dataclasses import dataclass

import numpy as np
import reference
from reference import Options

# Adam has AdamW's kernels, and Muon needs matrices, so those two have cases of their own.
RULES = tuple(rule for rule in reference.RULES if rule not in ("adam", "muon"))
WITH_BUFFERS = tuple(rule for rule in RULES if reference.buffers_of(rule))
DECOUPLED = tuple(rule for rule in RULES if not reference.RULES[rule].decay_is_coupled)
CHUNK = 16384
STEPS = 3
# Every buffer of any rule, and whether it is signed.
IS_SIGNED = {
    name: is_signed
    for rule in reference.RULES.values()
    for name, is_signed in rule.buffers(Options(amsgrad=True, centered=True)).items()
}


@dataclass(frozen=True)
class Tensor:
    shape: tuple
    partition: str = "tensor"  # for Adam-mini
    dtype: str = "float32"
    grad_dtype: str = ""
    weight_scale: float = 0.5
    grad_scale: float = 1.0
    offset: int = 0  # elements into its buffers, to make a misaligned view


@dataclass(frozen=True)
class Case:
    name: str
    tensors: tuple
    options: Options = Options()  # noqa: RUF009
    rules: tuple = RULES


def model(**fields):
    shapes = [((37, 48), "query"), ((70, 33), "row"), ((45,), "element"), ((7,), "tensor")]
    return tuple(Tensor(shape, partition, **fields) for shape, partition in shapes)


def edges(**fields):
    """Around every vector width, the group and the chunk, with an empty tensor last."""
    sizes = [n + d for n in (4, 8, 16, 32, CHUNK) for d in (-1, 0, 1)]
    return (Tensor((), **fields), *(Tensor((n,), **fields) for n in (1, *sizes, 0)))


def around_eight(*dtypes):
    """Sizes, widths and offsets around CUDA's pack, with own and with float32 gradients."""
    layouts = [
        ((7,), "element", 0),
        ((73,), "element", 8),
        ((10, 7), "column", 0),
        ((9, 8), "column", 4),
        ((9, 24), "column", 0),
        ((11, 9), "row", 0),
        ((3, 40), "row", 1),
    ]
    pairs = dict.fromkeys((dtype, grad) for dtype in dtypes for grad in (dtype, "float32"))
    return tuple(
        Tensor(shape, partition, *pair, offset=offset)
        for pair in pairs
        for shape, partition, offset in layouts
    )


PARTITIONS = (
    Tensor((5, 24), "query"),
    Tensor((130, 66), "key"),
    Tensor((9, 40), "qkv_interleaved"),
    Tensor((9, 40), "qkv_concatenated"),
    Tensor((261, 1030), "column"),
    Tensor((3, 4104), "column"),  # more than one panel
    Tensor((700, 3), "column"),
    Tensor((8320, 8), "column"),  # narrow ones are summed with several rows side by side
    Tensor((520, 40), "qkv_interleaved"),
    Tensor((1, 5), "column"),
    Tensor((3, 4, 2, 3), "column"),
    Tensor((3, 4100), "row"),
    Tensor((600, 29), "row"),
    Tensor((40, 1), "row"),
    Tensor((6, 3, 3, 3), "row"),
    Tensor((0, 4), "column"),
    Tensor((3, 5, 40), "expert_column"),
    Tensor((5, 2, 3), "expert_column"),  # a pack spans several experts
    Tensor((3, 260, 24), "expert_column"),
    Tensor((1, 4, 6), "expert_column"),
    Tensor((4, 3, 1), "expert_column"),
)
# Around the strips, panels and segments in which rows and columns are summed.
FACTORED = (
    *(Tensor(shape) for shape in [(2, 2), (9, 512), (17, 520), (10, 4609), (129, 40), (2070, 9)]),
    *(Tensor(shape) for shape in [(2, 300, 33), (40, 3, 8), (3, 1, 8), (2, 9, 1024)]),
    Tensor((9, 64), dtype="float64"),
    Tensor((3, 140, 24), dtype="bfloat16"),
)
DTYPES = ("float32", "float16", "bfloat16", "float64")
PAIRS = tuple(Tensor((9, 36), "column", p, g) for p in DTYPES for g in DTYPES)
BFLOAT16 = model(dtype="bfloat16")
WEIGHT_FORMATS = {
    "float32": (BFLOAT16 + around_eight("float32", "float16", "bfloat16"), {}),
    "no-master": (around_eight("float16", "bfloat16"), {"multi_precision": False}),
    **{
        master: (BFLOAT16 + around_eight("bfloat16"), {"master_format": master})
        for master in ("split32", "split24", "stochastic")
    },
}
EVERYTHING = {"caution": True, "maximize": True, "clip": ("global", 2.0), "l2": 0.01}
NOT_LAMB = ("adamw", "mini")

CASES = [
    Case("sizes", edges()),
    Case("sizes-clip-caution", edges(), Options(clip=("global", 1.0), caution=True)),
    Case("sizes-float16", edges(dtype="float16", grad_dtype="float32")),
    Case("sizes-float64", edges(dtype="float64"), Options(clip=("norm", 1.0))),
    Case(
        "sizes-compact",
        edges(dtype="bfloat16"),
        Options(moment_format="int8", master_format="split24"),
    ),
    Case("partitions", PARTITIONS, rules=("mini", "factored")),
    Case("partitions-factored", FACTORED, rules=("factored",)),
    Case("partitions-factored-options", FACTORED, Options(**EVERYTHING), ("factored",)),
    Case(
        "pooled-values", PARTITIONS[:4] + PARTITIONS[8:9], Options(value_blocks="matrix"), ("mini",)
    ),
    Case("tall", (Tensor((1600, 531), "row"),), rules=("mini",)),  # the CPU takes it in bands
    Case("partitions-options", PARTITIONS, Options(amsgrad=True, **EVERYTHING), ("mini",)),
    Case("dtype-pairs", PAIRS, Options(clip=("norm", 3.0))),
    Case("dtype-pairs-options", PAIRS, Options(**EVERYTHING)),
    Case("no-master", PAIRS, Options(multi_precision=False, learning_rate=0.1)),
    Case(
        "many-tensors", tuple(Tensor((3, 5), "row") for _ in range(90)), Options(clip=("global", 1))
    ),
    Case("misaligned", model(offset=1) + model(dtype="float16", offset=3)),
    Case("betas", model(), Options(beta1=0.5, beta2=0.8, epsilon=0.1), DECOUPLED),
    Case("zero-betas", model(), Options(beta1=0.0, beta2=0.0, momentum=0.0, weight_decay=0.0)),
    Case("amsgrad", model(), Options(amsgrad=True, beta2=0.5), NOT_LAMB),
    Case("coupled-decay", model() + BFLOAT16, Options(amsgrad=True, beta2=0.5), ("adam",)),
    Case("coupled-compact", BFLOAT16, Options(moment_format="int8", **EVERYTHING), ("adam",)),
    Case("nesterov", model() + BFLOAT16, Options(use_nesterov=True, momentum=0.8), ("momentum",)),
    Case("rescale", model(), Options(rescale_grad=0.3, clip=("norm", 4.0)), ("momentum",)),
    Case(
        "rescale-options",
        model(),
        Options(rescale_grad=0.3, l1=0.2, clip=("value", -0.3, 0.8), maximize=True),
        ("momentum",),
    ),
    Case("centered", model() + PAIRS, Options(centered=True, rho=0.8, epsilon=0.01), ("rmsprop",)),
    Case("centered-options", edges(), Options(centered=True, **EVERYTHING), ("rmsprop",)),
    Case(
        "centered-no-momentum",
        model() + BFLOAT16,
        Options(centered=True, momentum=0.0, **EVERYTHING),
        ("rmsprop",),
    ),
    *(
        Case(
            f"no-momentum-{moments}",
            BFLOAT16,
            Options(momentum=0.0, moment_format=moments),
            ("rmsprop",),
        )
        for moments in ("bfloat16", "int8")
    ),
    Case("caution", model(), Options(caution=True), WITH_BUFFERS),
    Case("maximize", model(), Options(maximize=True)),
    Case("corrected-decay", model(), Options(max_learning_rate=0.04, weight_decay=2.0), DECOUPLED),
    Case("global-clip", model(), Options(clip=("global", 0.5))),
    Case("global-clip-idle", model(), Options(clip=("global", 1e6))),
    Case("norm-clip", model(), Options(clip=("norm", 4.0))),
    Case("value-clip", model(), Options(clip=("value", -0.3, 0.8), maximize=True)),
    Case("value-clip-off-zero", model(), Options(clip=("value", 0.1, 0.8))),
    Case("l1", model(), Options(l1=0.3, clip=("global", 5.0))),
    Case("l2", model(dtype="bfloat16"), Options(l2=0.3)),
    Case("zero-weights", model(weight_scale=0.0)),
    Case("zero-gradients", model(grad_scale=0.0)),
    Case("huge-gradients", model(grad_scale=1e30), Options(clip=("global", 1.0))),
    # RMSProp would square their L2 term, which float32 cannot hold.
    Case("huge-weights", model(weight_scale=1e20), rules=(*DECOUPLED, "momentum", "sgd")),
    Case("tiny-weights", model(weight_scale=1e-25)),
    Case("trust-clip", model(weight_scale=3.0) + model(), Options(trust_clip=True), ("lamb",)),
    Case("norm-bounds", model(), Options(weight_norm_bounds=(2.0, 10.0)), ("lamb",)),
    *(
        Case(f"{moment}-{name}", tensors, Options(moment_format=moment, **options), rules)
        for moment, rules in {
            "float32": RULES,
            "bfloat16": WITH_BUFFERS,
            "int8": WITH_BUFFERS,
        }.items()
        for name, (tensors, options) in WEIGHT_FORMATS.items()
    ),
    Case("float64", around_eight("float64")),
    Case("l2-compact", BFLOAT16, Options(l2=0.3, moment_format="int8", master_format="split32")),
    Case("int8-options", model(grad_scale=1e-6), Options(moment_format="int8", caution=True)),
    Case("int8-amsgrad", model(), Options(moment_format="int8", amsgrad=True, beta2=0.5), NOT_LAMB),
]
MATRICES = tuple(
    Tensor(s) for s in [(40, 9), (9, 40), (24, 24), (1, 7), (3, 5, 8), (150, 130), (5,)]
)
MUON = {"momentum": 0.95, "use_nesterov": True}
CASES += [
    Case(f"matrices-{name}", tensors, Options(**{**MUON, **options}), ("muon",))
    for name, (tensors, options) in {
        "plain": (MATRICES + MATRICES[:2], {}),
        "gram": (MATRICES + MATRICES[:2], {"ns_method": "gram"}),
        "auto": (MATRICES, {"ns_method": "auto", "clip": ("global", 0.5), "muon_version": 3}),
        "gram-dtype-pairs": (PAIRS, {"ns_method": "gram"}),
        "heavy-ball": (MATRICES, {"use_nesterov": False, "muon_version": 2}),
        "global-clip": (MATRICES, {"clip": ("global", 0.5), "muon_version": 3, "l2": 0.01}),
        "norm-clip": (MATRICES * 2, {"clip": ("norm", 30.0), "maximize": True}),
        "value-clip": (MATRICES, {"clip": ("value", -0.3, 0.8), "l1": 0.1}),
        "zero-gradients": (model(grad_scale=0.0), {}),
        "dtype-pairs": (PAIRS, {}),
        **{
            f"{moment}-{name}": (tensors, {"moment_format": moment, **options})
            for moment, name in zip(["int8", "bfloat16", "float32"] * 2, WEIGHT_FORMATS)
            for tensors, options in [WEIGHT_FORMATS[name]]
        },
        "int8-split24": (BFLOAT16, {"moment_format": "int8", "master_format": "split24"}),
    }.items()
]
TABLE = [(case, rule) for case in CASES for rule in case.rules]
IDS = [f"{case.name}-{rule}" for case, rule in TABLE]
SLICED = [
    (c, r) for c, r in TABLE if c.name.startswith(("partitions", "pooled", "sizes-clip", "tall"))
]
# Every rule in every format, and the sizes, ranges and options that a sum could get wrong.
_TRACKED = (
    "sizes",
    "huge-",
    "tiny-",
    "tall",
    "misaligned",
    "coupled-",
    "matrices-",
    "dtype-pairs-o",
)
TRACKED = [
    (c, r) for c, r in TABLE if c.name.startswith(_TRACKED) or c.name.endswith((*WEIGHT_FORMATS,))
]
# AdamW's. Caution counts, but a count is exact in any order.
WITHOUT_REDUCTIONS = [c for c in CASES if "adamw" in c.rules and {*c.options.clip[:1]} <= {"value"}]


def _generator(case, purpose):
    return np.random.default_rng([zlib.crc32(case.name.encode()), purpose])


def initial_weights(case):
    random = _generator(case, 0)
    values = [random.standard_normal(t.shape) * t.weight_scale for t in case.tensors]
    return [reference.to_stored(value, t.dtype) for value, t in zip(values, case.tensors)]


def gradients(case, step):
    """Uneven across rows and columns, so that a wrong partition shows."""
    random, grads = _generator(case, step + 1), []
    for tensor in case.tensors:
        grad = random.standard_normal(tensor.shape) * tensor.grad_scale
        for axis, extent in enumerate(tensor.shape[:2]):
            spread = np.exp(np.sin(np.arange(extent) * 1.7 + axis))
            grad = grad * spread.reshape([-1] + [1] * (len(tensor.shape) - axis - 1))
        grads.append(reference.to_stored(grad, tensor.grad_dtype or tensor.dtype))
    return grads


def expected_parameters(case, rule):
    partitions = [t.partition if rule == "mini" else "element" for t in case.tensors]
    pooled = case.options.value_blocks == "matrix"
    weights = map(reference.from_stored, initial_weights(case))
    return [reference.Parameter(w, kind, pooled) for w, kind in zip(weights, partitions)]


def check(case, rule, runner, steps=STEPS):
    expected = expected_parameters(case, rule)
    for step in range(steps):
        check_step(case, rule, runner, expected, gradients(case, step))


def check_step(case, rule, runner, expected, grads):
    """Takes one step on both sides and compares every element.

    The reference then goes on from the stored state, so each step is held to the error of one
    step, also in the lossy formats.
    """
    before = copy.deepcopy(expected)
    runner.step(grads)
    true_grads = [None if grad is None else reference.from_stored(grad) for grad in grads]
    reference.step(rule, expected, true_grads, case.options)
    jumps = _jumps(case, rule, before, true_grads)
    # Arithmetic may cost 2e-6 of the largest term, about 30 roundings of float32. A norm shared
    # with float32 tensors brings their precision to the float64 ones.
    errors = [1e-13 if tensor.dtype == "float64" else 2e-6 for tensor in case.tensors]
    options = reference.in_effect(rule, case.options)
    for index, (p, stored) in enumerate(zip(expected, runner.read())):
        error = max(errors) if "global" in case.options.clip else errors[index]
        if p.w.size and p.t:
            # Each of Muon's five iterations may stretch an error by a = 3.4, in a few directions.
            stretch = 20 if rule == "muon" and reference.is_matrix(p.w.shape) else 1
            where = f"tensor {index}, step {p.t}"
            assert stored["step"].tolist() == [p.t], where
            change = np.abs(p.w - before[index].w).max()
            allowed = 2 * error * stretch * change + jumps[index]
            _compare_weight(options, p, before[index], stored, allowed, where)
            _compare_buffers(options, p, before[index], stored, error, where)


def _jumps(case, rule, before, grads):
    """Returns how far the gradient's last bits can move each weight, if its rule has a jump."""
    if not reference.RULES[rule].jumps:
        return [0] * len(before)
    above, below = copy.deepcopy(before), copy.deepcopy(before)
    reference.step(rule, above, grads, case.options, nudge=2e-6)
    reference.step(rule, below, grads, case.options, nudge=-2e-6)
    return [np.abs(one.w - other.w) for one, other in zip(above, below)]


def _compare_weight(options, p, old, stored, allowed, where):
    weight = reference.decode_weight(stored["param"], stored.get("master"))
    allowed = allowed + _weight_spacing(options, stored, p.w)
    _within(weight - old.w, p.w - old.w, allowed, f"weight change, {where}")
    if "master" in stored and stored["master"].dtype == np.float32:
        dtype = "bfloat16" if stored["param"].dtype == np.uint16 else "float16"
        np.testing.assert_array_equal(stored["param"], reference.to_stored(weight, dtype), where)
    p.w = weight


def _compare_buffers(options, p, old, stored, error, where):
    assert p.state.keys() == stored.keys() & IS_SIGNED.keys(), where
    for role, wanted in p.state.items():
        scale, is_signed = stored.get(f"{role}_scale"), IS_SIGNED[role]
        found = reference.decode_moment(stored[role], scale).reshape(wanted.shape)
        terms = np.abs(wanted) + np.abs(old.state.get(role, 0)) if is_signed else wanted
        # A regularizer's term may cancel the gradient.
        allowed = error * (terms.max() if options.l1 or options.l2 else terms)
        if scale is not None:
            allowed = allowed + reference.code_error(wanted, is_signed)
        elif stored[role].dtype == np.uint16:
            allowed = allowed + np.abs(wanted) * 2.0**-7
        _within(found, wanted, allowed, f"{role}, {where}")
        p.state[role] = found


def _weight_spacing(options, stored, weight):
    """What storing a weight may cost: half a last bit to nearest, a whole one stochastically."""
    kept = stored.get("master", stored["param"]).dtype.name
    bits = {"float64": 52, "float32": 24, "int16": 24, "int8": 15, "float16": 11, "uint16": 8}[kept]
    if kept == "uint16" and options.master_format == "stochastic":
        bits = 7
    smallest = 2.0**-25 if kept == "float16" else 0
    return np.abs(weight) * (2.0**-bits + 2.0**-24 * (bits < 24)) + smallest


def _within(found, wanted, allowed, what):
    wrong = ~(np.abs(found - wanted) <= allowed)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0])
        raise AssertionError(
            f"{what}: {wrong.sum()} of {wrong.size} elements are wrong, the first at {at}: "
            f"{found[at]!r}, expected {wanted[at]!r}"
        )


def assert_same_bits(first, second):
    """Two results of `read()`."""
    assert len(first) == len(second)
    for index, (one, other) in enumerate(zip(first, second)):
        assert one.keys() == other.keys()
        for role in one:
            assert one[role].tobytes() == other[role].tobytes(), f"{role} of tensor {index}"


def run(case, runner):
    for step in range(STEPS):
        runner.step(gradients(case, step))
    return runner.read()


def check_norms(case, make_runner):
    """Tracked norms are NumPy's of what is stored, and tracking changes no bit of that."""
    untracked, runner = make_runner(), make_runner()
    weights = list(map(reference.from_stored, initial_weights(case)))
    for step in range(2):
        grads = gradients(case, step)
        untracked.step(grads)
        found = runner.tracked_step(grads)
        stored = runner.read()
        assert_same_bits(untracked.read(), stored)
        assert len(found) == len(stored)
        for index, (each, grad) in enumerate(zip(stored, map(reference.from_stored, grads))):
            old = weights[index]
            if old.size:
                weights[index] = reference.decode_weight(each["param"], each.get("master"))
            expected = [np.linalg.norm(np.ravel(x)) for x in (grad, weights[index] - old, old)]
            rtol = 1e-13 if case.tensors[index].dtype == "float64" else 2e-6
            np.testing.assert_allclose(found[index], expected, rtol, err_msg=f"tensor {index}")
