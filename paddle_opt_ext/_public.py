"""The public names, which the package imports when the first is asked for."""

from .adam import Adam
from .adamw import AdamWCustom
from .adamw_mini import AdamWMini
from .align import _patch_grads_for_step, patch_grads_for_step
from .amp import GradScaler
from .backends import get_num_threads, set_num_threads
from .callbacks import OptimizerLogger
from .checkpoint.load import LoadReport
from .ema import EMA
from .engine.report import StepReport
from .groups import decay_groups, layerwise_groups
from .in_backward import step_in_backward
from .integrations.install import install
from .integrations.trainer import use_in_trainer
from .lamb import Lamb
from .momentum import Momentum
from .muon import Muon
from .quantization import PerChannelInt8, QuantizedWeight, WeightCodec
from .rmsprop import RMSProp
from .sgd import SGD
