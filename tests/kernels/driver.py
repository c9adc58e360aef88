"""Runs the case table on the extension alone, with NumPy or torch buffers and no Paddle."""

import ctypes
import importlib.util
import math
import sys
from pathlib import Path

import cases
import numpy as np
import reference

CPU, CUDA, PINNED = 1, 2, 3
NO_KERNEL_IMAGE, UNSUPPORTED_PTX, OUT_OF_MEMORY = 4, 5, 6  # the simulator's cudaError_t


def load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    if str(path).endswith(".py"):
        sys.modules[name] = module  # dataclasses look their module up
    spec.loader.exec_module(module)
    return module


# By path, because importing the package would import Paddle.
request = load("request", Path(__file__).parents[2] / "paddle_opt_ext/request.py")
CODES = {**request.DTYPE_CODES, "uint16": request.DTYPE_CODES["bfloat16"]}


class Host:
    """NumPy buffers, each allocated to the byte so that a sanitizer sees any overrun."""

    memory, stream = CPU, 0

    def __init__(self, library):
        self.kernels = load("_kernels", library)

    def put(self, array, offset=0):
        buffer = np.empty(array.size + offset, array.dtype)[offset:].reshape(array.shape)
        buffer[...] = array
        return buffer

    def assign(self, buffer, array):
        buffer[...] = array

    def get(self, buffer):
        return buffer.copy()

    def describe(self, buffer):
        shape, contiguous = list(buffer.shape), buffer.flags.c_contiguous
        return buffer.ctypes.data, CODES[buffer.dtype.name], shape, contiguous, self.memory, 0

    def viewer(self):
        return self.describe, None, False

    def capture(self, work):
        return work


class Simulator(Host):
    memory = CUDA

    def __init__(self, library):
        super().__init__(library)
        self.controls = ctypes.CDLL(str(library))
        self.controls.simulator_reset()

    def capture(self, work):
        self.controls.simulator_capture(True)
        try:
            work()
        finally:
            self.controls.simulator_capture(False)
        return self.controls.simulator_replay


def blocks_of(tensor):
    shape, kind = tensor.shape, tensor.partition
    if kind == "element" or 0 in shape:
        return None
    if kind in ("tensor", "row"):
        return request.Blocks(False, shape[0] if kind == "row" else 1)
    columns, queries, keys = math.prod(shape[1:]), reference.N_HEADS, reference.N_KV_HEADS
    heads = {"column": shape[1], "query": queries, "key": keys}.get(kind, queries + 2 * keys)
    width = columns // heads
    pattern = {
        "qkv_interleaved": (queries // keys + 1, width),
        "qkv_concatenated": (queries + keys, keys * width),
    }.get(kind, ())
    return request.Blocks(True, columns, width, *pattern)


def rule_of(rule, o, has_blocks):
    """Its number, buffers and constants, as custom_ops/core/rules has them."""
    if rule == "momentum":
        return 3, (request.Buffer("velocity", True),), (o.momentum, o.use_nesterov)
    second = [request.Buffer(name, False, has_blocks) for name in ("moment2", "moment2_max")]
    buffers = (request.Buffer("moment1", True), *second[: 1 + o.amsgrad])
    trust = (*(o.weight_norm_bounds or (0, math.inf)), 1 if o.trust_clip else math.inf)
    return 2 if rule == "lamb" else int(has_blocks), buffers, (o.beta1, o.beta2, o.epsilon, *trust)


def clip_of(o):
    if not o.clip:
        return request.Clip()
    kind = {"global": "GLOBAL_NORM"}.get(o.clip[0], o.clip[0].upper())
    return request.Clip(request.ClipKind[kind], 1, o.clip[1], o.clip[-1])


def settings_of(tensor, rule, options, position):
    o, weights = reference.in_effect(rule, options), tensor.dtype
    if tensor.dtype in ("float16", "bfloat16") and o.multi_precision:
        weights = f"{tensor.dtype}_master" if o.master_format == "float32" else o.master_format
    blocks = blocks_of(tensor) if rule == "mini" else None
    return request.Settings(
        *rule_of(rule, o, bool(blocks)),
        request.Weights[weights.upper()],
        request.Moments[o.moment_format.upper()],
        math.prod(tensor.shape),
        noise_key=position,
        weight_decay=o.weight_decay,
        peak_rate=o.max_learning_rate,
        grad_factor=-o.rescale_grad if o.maximize else o.rescale_grad,
        l1=o.l1 * o.rescale_grad,
        l2=o.l2,
        caution=o.caution,
        adapt=rule == "lamb",
        clip=clip_of(o),
        blocks=blocks,
        lines=request.Lines(0, blocks.lines if blocks else 0),
    )


class Runner:
    def __init__(self, case, rule, device):
        self.device, o = device, case.options
        settings = [settings_of(t, rule, o, i) for i, t in enumerate(case.tensors)]
        specs = [
            each.specs(list(t.shape))
            | {"param": (t.dtype, t.shape), "grad": (t.grad_dtype or t.dtype, t.shape)}
            for t, each in zip(case.tensors, settings)
        ]
        updates = [
            request.Update(buffers.pop("param"), buffers.pop("grad"), buffers, each)
            for buffers, each in zip(self.make_buffers(case, specs), settings)
        ]
        self.batch = request.Batch(request.Table.of(updates), o.learning_rate, [clip_of(o)])
        self.sums = device.put(np.zeros(self.batch.sums_size))
        self.workspace = None

    def make_buffers(self, case, specs):
        for tensor, weight, each in zip(case.tensors, cases.initial_weights(case), specs):
            arrays = {role: reference.to_stored(np.zeros(s), d) for role, (d, s) in each.items()}
            if "master" in arrays and arrays["master"].dtype == np.float32:
                arrays["master"] = reference.from_stored(weight).astype("float32")
            arrays["param"] = weight
            yield {role: self.device.put(array, tensor.offset) for role, array in arrays.items()}

    def set_gradients(self, grads):
        for update, grad in zip(self.batch.updates, grads):
            self.device.assign(update.grad, grad)

    def launch(self, first=0, last=3, has_table=False):
        b, device = self.batch, self.device
        flags = (b.device_rate, b.found_inf, b.loss_scale, b.measure, b.skip_nonfinite)
        while needed := device.kernels.run(
            device.viewer(),
            bytearray(),
            b.table.columns,
            b.table.settings.packed,
            b.clip_groups,
            self.sums,
            self.workspace,
            b.rate,
            *flags,
            first,
            last,
            has_table,
            device.stream,
        ):
            # Not zeros: no pass may count on what it did not write.
            self.workspace = device.put(np.full(needed, 0xFF, "uint8"))

    def step(self, grads):
        self.set_gradients(grads)
        self.launch()

    def read(self):
        buffers = [{"param": update.param, **update.state} for update in self.batch.updates]
        return [{role: self.device.get(b) for role, b in each.items()} for each in buffers]


def check_graph_replay(device, rule):
    """A captured step follows new gradients, rates and overflow flags, and counts its steps."""
    options = cases.Options(clip=("global", 1.0), master_format="split24")
    case = cases.Case("graph", cases.model(dtype="bfloat16"), options)
    eager, replayed = Runner(case, rule, device), Runner(case, rule, device)
    replayed.batch.device_rate = device.put(np.array([options.learning_rate]))
    replayed.batch.found_inf = device.put(np.array([False]))
    for runner in (eager, replayed):
        runner.step(cases.gradients(case, 0))
    replay = device.capture(replayed.launch)
    for step, overflow in enumerate([False, True, False], 1):
        eager.batch.rate, grads = 0.1 / step, cases.gradients(case, step)
        if not overflow:
            eager.step(grads)
        replayed.set_gradients(grads)
        device.assign(replayed.batch.device_rate, np.array([eager.batch.rate]))
        device.assign(replayed.batch.found_inf, np.array([overflow]))
        replay()
    cases.assert_same_bits(eager.read(), replayed.read())
    assert replayed.read()[0]["step"].tolist() == [3]
