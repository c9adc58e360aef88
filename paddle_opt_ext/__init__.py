"""Fused optimizers for PaddlePaddle."""

import importlib.util as _importlib_util

if _importlib_util.find_spec("paddle") is None:
    raise ImportError(
        "paddle_opt_ext needs PaddlePaddle, which is not installed. Run `pip install paddlepaddle` "
        "for the CPU, or install paddlepaddle-gpu as https://www.paddlepaddle.org.cn/install says."
    )

from . import functional
from .adam import Adam
from .adamw import AdamWCustom
from .adamw_mini import AdamWMini
from .align import _patch_grads_for_step, patch_grads_for_step
from .amp import GradScaler
from .callbacks import OptimizerLogger
from .checkpoint.load import LoadReport
from .engine.report import StepReport
from .groups import decay_groups, layerwise_groups
from .integrations.trainer import use_in_trainer
from .lamb import Lamb
from .momentum import Momentum
from .muon import Muon
from .quantization import PerChannelInt8, QuantizedWeight, WeightCodec
from .threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Adam",
    "AdamWCustom",
    "AdamWMini",
    "GradScaler",
    "Lamb",
    "LoadReport",
    "Momentum",
    "Muon",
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
