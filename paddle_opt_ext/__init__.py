"""Fused AdamW, Adam-mini and Lamb optimizers for PaddlePaddle."""

import importlib.util as _importlib_util

if _importlib_util.find_spec("paddle") is None:
    raise ImportError(
        "paddle_opt_ext needs PaddlePaddle, which is not installed. Run `pip install paddlepaddle` "
        "for the CPU, or install paddlepaddle-gpu as https://www.paddlepaddle.org.cn/install says."
    )

from . import functional
from .adamw import AdamWCustom
from .adamw_mini import AdamWMini
from .align import _patch_grads_for_step, patch_grads_for_step
from .amp import GradScaler
from .callbacks import OptimizerLogger
from .checkpoint.load import LoadReport
from .groups import decay_groups, layerwise_groups
from .lamb import Lamb
from .quantization import PerChannelInt8, QuantizedWeight, WeightCodec
from .report import StepReport
from .threads import get_num_threads, set_num_threads
from .trainer import use_in_trainer

__version__ = "0.1.0"

__all__ = [
    "AdamWCustom",
    "AdamWMini",
    "GradScaler",
    "Lamb",
    "LoadReport",
    "OptimizerLogger",
    "PerChannelInt8",
    "QuantizedWeight",
    "StepReport",
    "WeightCodec",
    "_patch_grads_for_step",
    "decay_groups",
    "functional",
    "get_num_threads",
    "layerwise_groups",
    "patch_grads_for_step",
    "set_num_threads",
    "use_in_trainer",
]
