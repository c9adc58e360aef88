import second_device

if second_device.IS_WANTED:
    second_device.enter()

import signal

import paddle
import pytest
from hypothesis import HealthCheck, settings
from sampling import pytest_collection_modifyitems  # noqa: F401

import paddle_opt_ext
from paddle_opt_ext import _kernels

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

HAS_GPU = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
DEFAULT_DEVICE = second_device.NAME if second_device.IS_WANTED else "cpu"
paddle.set_device(DEFAULT_DEVICE)


@pytest.fixture(params=[DEFAULT_DEVICE, "gpu"] if HAS_GPU else [DEFAULT_DEVICE])
def device(request):
    """Tests that take this fixture also run on a GPU when one is visible."""
    paddle.set_device(request.param)
    yield request.param
    paddle.set_device(DEFAULT_DEVICE)


@pytest.fixture(autouse=True)
def restore_kernel_settings():
    threads, instruction_set = paddle_opt_ext.get_num_threads(), _kernels.instruction_set()
    yield
    paddle_opt_ext.set_num_threads(threads)
    _kernels.instruction_set(instruction_set)
