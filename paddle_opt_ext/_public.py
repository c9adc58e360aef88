"""The public names, which the package imports when the first is asked for."""

from .backends import get_num_threads, set_num_threads
from .checkpoint.load import LoadReport
from .launcher.install import install
from .launcher.take_over import unpickle as _unpickle
from .optimizers.adam import Adam
from .optimizers.adamw import AdamWCustom
from .optimizers.adamw_mini import AdamWMini
from .optimizers.lamb import Lamb
from .optimizers.lion import Lion
from .optimizers.momentum import Momentum
from .optimizers.muon import Muon
from .optimizers.rmsprop import RMSProp
from .optimizers.sgd import SGD
from .state.quantization import PerChannelInt8, QuantizedWeight, WeightCodec
from .step.norms import Norms
from .step.report import StepReport
from .trainers.trainer import use_in_trainer
from .training.align import _patch_grads_for_step, patch_grads_for_step
from .training.callbacks import OptimizerLogger
from .training.ema import EMA
from .training.grad_scaler import GradScaler
from .training.groups import decay_groups, layerwise_groups
from .training.in_backward import step_in_backward
from .training.weight_average import WeightAverage

vars(install)["unpickle"] = _unpickle  # which the pickles of the launcher's optimizers call

# A pickle names each of them by its module, and only the package's own name is sure to stay.
for _name, _value in list(globals().items()):
    if not _name.startswith("_") and callable(_value):
        _value.__module__ = "paddle_opt_ext"
