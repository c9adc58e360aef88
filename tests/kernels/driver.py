"""Runs the case table on the extension alone, with NumPy or torch buffers and no Paddle."""

import copy
import ctypes
import dataclasses
import math

import cases
import numpy as np
import reference

CPU, CUDA, PINNED = 1, 2, 3
NO_KERNEL_IMAGE, UNSUPPORTED_PTX, OUT_OF_MEMORY = 4, 5, 6  # the simulator's cudaError_t


request = reference.load("request", reference.PACKAGE / "common/request.py")
CODES = {**request.DTYPE_CODES, "uint16": request.DTYPE_CODES["bfloat16"]}


class Host:
    """NumPy buffers, each allocated to the byte so that a sanitizer sees any overrun."""

    memory, stream = CPU, 0

    def __init__(self, library):
        self.kernels = reference.load("_kernels", library)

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


def blocks_of(tensor, pooled=False):
    shape, kind = tensor.shape, tensor.partition
    if kind == "element" or 0 in shape:
        return None
    if kind == "expert_column":
        return request.Blocks(True, shape[2], stacks=shape[0])
    if kind in ("tensor", "row"):
        return request.Blocks(False, shape[0] if kind == "row" else 1)
    columns, queries, keys = math.prod(shape[1:]), reference.N_HEADS, reference.N_KV_HEADS
    heads = {"column": shape[1], "query": queries, "key": keys}.get(kind, queries + 2 * keys)
    width = columns // heads
    pattern = {
        "qkv_interleaved": (queries // keys + 1, width, pooled),
        "qkv_concatenated": (queries + keys, keys * width, pooled),
    }.get(kind, ())
    return request.Blocks(True, columns, width, *pattern)


def factored_blocks_of(tensor):
    if shape := reference.equations.factored_shape(tensor.shape):
        stacks, rows, columns = shape
        return request.Blocks(True, columns, stacks=stacks, rows=rows)


def kernel_of(rule, o, has_blocks):
    """Returns its number, buffers and constants."""
    row = reference.RULES[rule]
    buffers = tuple(
        request.Buffer(name, signed, for_blocks=has_blocks and not signed)
        for name, signed in row.buffers(o).items()
    )
    return row.kernel, buffers, row.constants(o)


def clip_of(o):
    if not o.clip:
        return request.Clip()
    kind = {"global": "GLOBAL_NORM"}.get(o.clip[0], o.clip[0].upper())
    return request.Clip(request.ClipKind[kind], 1, o.clip[1], o.clip[-1])


def settings_of(tensor, rule, options, position):
    o, weights = reference.in_effect(rule, options), tensor.dtype
    if tensor.dtype in ("float16", "bfloat16") and o.multi_precision:
        weights = f"{tensor.dtype}_master" if o.master_format == "float32" else o.master_format
    blocks = None
    if rule == "mini":
        blocks = blocks_of(tensor, o.value_blocks == "matrix")
    if rule == "factored":
        blocks = factored_blocks_of(tensor)
    is_stacked = blocks and (blocks.stacks > 1 or blocks.rows)
    stack_size = math.prod(tensor.shape) // blocks.stacks if is_stacked else 0
    is_matrix = rule == "muon" and reference.is_matrix(tensor.shape)
    if (reference.RULES[rule].has_blocks and not blocks) or (rule == "muon" and not is_matrix):
        rule = "adamw"
    return request.Settings(
        *kernel_of(rule, o, bool(blocks)),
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
        adapt=reference.RULES[rule].has_trust_ratio,
        clip=clip_of(o),
        blocks=blocks,
        lines=request.Lines(0, blocks.lines if blocks else 0, stack_size=stack_size),
        matrices=request.Matrices(tensor.shape) if is_matrix else None,
    )


class Runner:
    def __init__(self, case, rule, device):
        self.device, self.options, o = device, case.options, case.options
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
        flags = (b.device_rate, b.found_inf, b.loss_scale, b.measure, b.skip_nonfinite, b.tracks)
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
        if any(each.matrices for each in self.batch.table.settings):
            self.take_muons_passes()

    def tracked_step(self, grads):
        """Returns each tensor's gradient, update and weight norms."""
        self.batch.tracks = True
        self.step(grads)
        gradient, weight, change = np.sqrt(self.device.get(self.sums)[self.tracked_sums()])
        return list(zip(gradient, change, weight))

    def tracked_sums(self):
        first = self.batch.index_of(request.TensorSum.TRACKED_GRADIENT)
        return np.arange(first, self.batch.block_sums).reshape(3, -1)

    def take_muons_passes(self):
        """With the reference's iteration between them, and only Muon's tensors in the table."""
        whole, device, o = self.batch, self.device, self.options
        rows = [row for row, update in enumerate(whole.updates) if update.settings.matrices]
        updates, sums, all_sums = (
            [whole.updates[row] for row in rows],
            device.get(self.sums),
            self.sums,
        )
        for update in updates:
            empty = np.full(update.settings.matrices.shape, np.nan)
            update.state["direction"] = device.put(reference.to_stored(empty, update.settings.real))
        self.batch = dataclasses.replace(whole, table=request.Table.of(updates))
        own = [*range(whole.index_of(0)), *(whole.index_of(0, row) for row in rows)]
        self.sums = device.put(np.append(sums[own], np.zeros(self.batch.sums_size)))
        self.launch(2, 2)
        directions = [device.get(update.state["direction"]) for update in updates]
        for update, direction in zip(updates, directions):
            x = reference.orthogonalized(reference.from_stored(direction), o.muon_version)
            device.assign(
                update.state.pop("direction"), reference.to_stored(x, update.settings.real)
            )
        self.launch(3, 3)
        tracked = device.get(self.sums)[self.tracked_sums()[1:]]
        self.batch, self.sums = whole, all_sums
        sums[self.tracked_sums()[1:, rows]] = tracked
        device.assign(self.sums, sums)

    def read(self):
        buffers = [{"param": update.param, **update.state} for update in self.batch.updates]
        return [{role: self.device.get(b) for role, b in each.items()} for each in buffers]


class SlicedRunner:
    """Each tensor is cut into flat slices, as three ranks would hold them. The last is padded."""

    def __init__(self, case, rule, device):
        self.device, self.whole = device, Runner(case, rule, device)
        self.ranks = [copy.copy(self.whole) for _ in range(3)]
        stored = self.whole.read()
        for rank, runner in enumerate(self.ranks):
            updates = [self.sliced(u, s, rank) for u, s in zip(self.whole.batch.updates, stored)]
            runner.batch = dataclasses.replace(runner.batch, table=request.Table.of(updates))
            runner.sums = device.put(np.zeros(runner.batch.sums_size))

    @staticmethod
    def elements(size, rank):
        cuts = [0, size // 3 + 1, 2 * size // 3 + 1, size]
        return range(min(cuts[rank], size), min(cuts[rank + 1], size))

    def cut(self, array, rank):
        own = array.reshape(-1)[self.elements(array.size, rank)]
        return np.append(own, np.full(5 * (rank == 2), 77, own.dtype))

    def sliced(self, update, stored, rank):
        s, tensors = update.settings, {**stored, "grad": self.device.get(update.grad)}
        own = self.elements(s.total_size, rank)
        lines = s.lines.sliced(s.blocks, s.total_size, own) if s.blocks else s.lines
        settings = dataclasses.replace(
            s, first_element=own.start, padding=5 * (rank == 2), lines=lines
        )
        for role, array in tensors.items():
            is_cut = role in ("param", "grad") or s.is_elementwise(role)
            tensors[role] = self.device.put(self.cut(array, rank) if is_cut else array)
        return request.Update(tensors.pop("param"), tensors.pop("grad"), tensors, settings)

    def step(self, grads):
        batch = self.whole.batch
        added = [
            slice(batch.CLIP_TOTALS, batch.index_of(1)),
            np.r_[batch.index_of(1) : batch.index_of(2), batch.block_sums : batch.sums_size],
            slice(batch.index_of(2), batch.index_of(4)),
            slice(0),
        ]
        for rank, runner in enumerate(self.ranks):
            runner.set_gradients([self.cut(grad, rank) for grad in grads])
        for stage, part in enumerate(added):
            for runner in self.ranks:
                runner.launch(stage, stage)
            each = [self.device.get(runner.sums) for runner in self.ranks]
            total = sum(sums[part] for sums in each)
            for runner, sums in zip(self.ranks, each):
                sums[part] = total
                self.device.assign(runner.sums, sums)

    def read(self):
        found = []
        for update, *parts in zip(self.whole.batch.updates, *(r.read() for r in self.ranks)):
            found.append(stored := dict(parts[0]))
            for role in stored:
                if role == "param" or update.settings.is_elementwise(role):
                    joined = np.concatenate([part[role] for part in parts])
                    assert (joined[-5:] == 77).all(), "the padding was written"
                    stored[role] = joined[:-5].reshape(self.device.get(update.param).shape)
        return found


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
