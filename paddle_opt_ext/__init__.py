"""Fused optimizers for PaddlePaddle."""

import importlib as _importlib
import importlib.util as _importlib_util
import pkgutil as _pkgutil
import sys as _sys
import typing as _typing

from .checkpoint.legacy.modules import FormerModules as _FormerModules

if _importlib_util.find_spec("paddle") is None:
    raise ImportError(
        "paddle_opt_ext needs PaddlePaddle, which is not installed. Run `pip install paddlepaddle` "
        "for the CPU, or install paddlepaddle-gpu as https://www.paddlepaddle.org.cn/install says."
    )

# In the source folder Python finds this copy first, and only the installed one has the kernels.
__path__ = _pkgutil.extend_path(__path__, __name__)

if _typing.TYPE_CHECKING:
    from . import functional
    from ._public import *

__version__ = "0.4.0"

__all__ = [
    "EMA",
    "SGD",
    "Adam",
    "AdamWCustom",
    "AdamWMini",
    "GradScaler",
    "Lamb",
    "Lion",
    "LoadReport",
    "Momentum",
    "Muon",
    "Norms",
    "OptimizerLogger",
    "PerChannelInt8",
    "QuantizedWeight",
    "RMSProp",
    "StepReport",
    "WeightAverage",
    "WeightCodec",
    "_patch_grads_for_step",
    "decay_groups",
    "functional",
    "get_num_threads",
    "install",
    "layerwise_groups",
    "patch_grads_for_step",
    "set_num_threads",
    "step_in_backward",
    "use_in_trainer",
]

_sys.meta_path.append(_FormerModules())  # for the pickles of earlier releases


def __getattr__(name: str) -> _typing.Any:
    """Imports a public name when it is first used.

    Importing Paddle edits the environment, which the launcher must pass on as it is.
    """
    if name == "functional":
        return _importlib.import_module(".functional", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(_importlib.import_module("._public", __name__), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
