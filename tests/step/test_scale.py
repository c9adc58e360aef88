"""Long runs, many tensors and very large ones. Costs are counted, never timed."""

import gc
import sys
import weakref

import numpy as np
import paddle
import pytest
from helpers import CLASSES, every_optimizer, make_clip, parameter, run_python, step_with, wrap


def test_10000_steps_do_not_grow_memory():
    code = """
        import gc, os, sys, numpy as np, paddle
        from helpers import CLASSES, make_clip, parameter

        def memory():
            gc.collect()
            pages = int(open("/proc/self/statm").read().split()[1])
            return np.array([pages * os.sysconf("SC_PAGESIZE"), sys.getallocatedblocks()])

        for cls in CLASSES.values():
            params = [parameter(np.ones((8, 8)), dtype) for dtype in ("float32", "bfloat16")]
            optimizer = cls(parameters=params, grad_clip=make_clip("global", 1))
            for step in range(10_500):
                before = memory() if step == 500 else before if step > 500 else None
                for param in params[: 1 + step // 100 % 2]:
                    param.grad = paddle.ones([8, 8])
                optimizer.step()
                optimizer.clear_grad(set_to_zero=False)
            print(*memory() - before)
    """
    for line in run_python(code).stdout.splitlines():
        grown_bytes, grown_objects = map(int, line.split())
        assert grown_bytes < 200_000 and grown_objects < 500  # one object a step would be 10,000


def lines_run_for(cls, count):
    """Counts the lines of Python that building, stepping, saving and loading execute."""
    first, second = ([parameter([[1.0, 2.0]]) for _ in range(count)] for _ in range(2))
    grads, lines = [paddle.ones([1, 2])] * count, [0]

    def trace(frame, event, argument):
        lines[0] += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        optimizer = cls(parameters=[{"params": [param]} for param in first])
        step_with(optimizer, first, grads)
        step_with(optimizer, first, grads)
        cls(parameters=second).set_state_dict(optimizer.state_dict())
    finally:
        sys.settrace(previous)
    return lines[0]


@every_optimizer
def test_work_is_linear_in_the_number_of_tensors(cls):
    assert lines_run_for(cls, 300) <= 10.1 * lines_run_for(cls, 30)


@every_optimizer
def test_no_gradient_outlives_its_step(cls):
    param, grad = parameter(np.ones(4)), paddle.ones([4])
    optimizer, references = cls(parameters=[param]), sys.getrefcount(grad)
    for _ in range(2):
        step_with(optimizer, [param], [grad])
        optimizer.clear_grad(set_to_zero=False)
        assert sys.getrefcount(grad) == references


@every_optimizer
def test_a_deleted_optimizer_frees_its_state_without_the_collector(cls):
    param = parameter(np.ones((2, 2)), "float16")
    step_with(optimizer := cls(parameters=[param]), [param], [np.ones((2, 2))])
    master = weakref.ref(optimizer._master_weights[param.name])
    gc.disable()
    try:
        del optimizer
        assert master() is None
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("rule", CLASSES)
def test_more_than_2_to_the_31_elements(rule):
    shape = [2**16 + 1, 2**15]
    param = wrap(paddle.full(shape, 1.0, "bfloat16"))
    param.main_grad = paddle.full(shape, 1.0, "bfloat16")
    formats = {"moment_format": "int8", "multi_precision": False}
    optimizer = CLASSES[rule](
        0.5, parameters=[("weight", param)], grad_clip=make_clip("global", 1e9), **formats
    )
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(np.prod(shape) ** 0.5)
    bits = np.ctypeslib.as_array(
        (np.ctypeslib.ctypes.c_uint16 * (shape[0] * shape[1])).from_address(param.data_ptr())
    )
    assert bits.min() == bits.max()
    assert param[-1, -1].astype("float32").item() == pytest.approx(0.5, abs=0.006)
