"""Using these optimizers in PaddleFormers' Trainer."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import paddle

from ..adamw import AdamWCustom
from ..adamw_mini import AdamWMini
from ..distributed.topology import single_rank_topology
from ..lamb import Lamb
from ..optimizer import FusedOptimizer
from ..paddle_api.optimizers import innermost


def use_in_trainer(trainer: Any, optimizer_class: type[FusedOptimizer], **keywords: Any) -> None:
    """Makes a Trainer build `optimizer_class` in place of its own. Call it before `train()`.

    Rate, betas, epsilon, decay and clipping come from the Trainer's arguments, and `keywords`
    override or add to them. The Trainer still does the building, so its sharding works.
    """
    if not (
        isinstance(optimizer_class, type)
        and issubclass(optimizer_class, (AdamWCustom, AdamWMini, Lamb))
    ):
        raise TypeError("optimizer_class must be AdamWCustom, AdamWMini or Lamb")
    if trainer.optimizer is not None:
        raise ValueError("this Trainer already has an optimizer")

    def create_optimizer(lr_scheduler: Any = None) -> Any:
        if trainer.optimizer is None:
            rate = lr_scheduler or trainer.lr_scheduler
            arguments = {"learning_rate": rate, **_arguments(trainer, optimizer_class), **keywords}
            if issubclass(optimizer_class, AdamWMini):
                trainer.optimizer = optimizer_class.from_model(trainer.model, **arguments)
            else:
                trainer.optimizer = optimizer_class(**arguments)
        return trainer.optimizer

    def wrap_model(*arguments: Any, **more: Any) -> Any:
        model = original_wrap(*arguments, **more)
        # Fleet's sharding wrapper would parse the state's keys itself, and knows only Paddle's.
        inner = trainer.optimizer and innermost(trainer.optimizer)
        if isinstance(inner, FusedOptimizer) and inner is not trainer.optimizer:
            vars(trainer.optimizer)["sharded_state_dict"] = inner.sharded_state_dict
        return model

    def load_checkpoint(folder: str) -> None:
        optimizer = trainer.optimizer
        method = innermost(optimizer).sharded_state_dict
        stock = _saved_by_stock(folder) and not trainer.args.ignore_load_lr_and_optim
        vars(optimizer)["sharded_state_dict"] = functools.partial(method, stock_keys=stock)
        try:
            # PaddleFormers 1.2 asks for fleet's topology here, but sets none up on one rank.
            with single_rank_topology():
                original_load(folder)
        finally:
            vars(optimizer)["sharded_state_dict"] = method

    original_wrap, original_load = trainer._wrap_model, trainer._load_flex_checkpoint
    trainer.create_optimizer, trainer._wrap_model = create_optimizer, wrap_model
    trainer._load_flex_checkpoint = load_checkpoint


def _saved_by_stock(folder: str) -> bool:
    files = Path(folder).glob("optimizer_state/*.metadata")
    keys = [key for file in files for key in paddle.load(str(file)).state_dict_metadata]
    return bool(keys) and not any(key.endswith(".record_0") for key in keys)


def _arguments(trainer: Any, optimizer_class: type[FusedOptimizer]) -> dict[str, Any]:
    args, named = trainer.args, list(trainer.model.named_parameters())
    names = {id(param): name for name, param in named}
    exempt = {param.name for name, param in named if "bias" in name or "norm" in name}
    parameters = trainer.optimizer_grouped_parameters

    def with_names(params: Any) -> list[Any]:
        return [(names[id(param)], param) if id(param) in names else param for param in params]

    if parameters is None:
        # A quantized weight's scale is frozen, but the optimizer rewrites it.
        parameters = [
            (n, p) for n, p in named if not p.stop_gradient or "quantization_linear" in p.name
        ]
    elif isinstance(parameters[0], dict):
        parameters = [{**group, "params": with_names(group["params"])} for group in parameters]
        exempt = set()  # as in the Trainer, groups decide their own decay
    else:
        parameters = with_names(parameters)

    clips = args.max_grad_norm > 0
    arguments = {
        "parameters": parameters,
        "beta1": args.adam_beta1,
        "beta2": args.adam_beta2,
        "epsilon": args.adam_epsilon,
        "lamb_weight_decay"
        if issubclass(optimizer_class, Lamb)
        else "weight_decay": args.weight_decay,
        "grad_clip": paddle.nn.ClipGradByGlobalNorm(args.max_grad_norm) if clips else None,
        "moment_format": "bfloat16" if args.use_lowprecision_moment else "float32",
    }
    if exempt and issubclass(optimizer_class, Lamb):
        arguments["exclude_from_weight_decay_fn"] = lambda param: param.name in exempt
    elif exempt:
        arguments["apply_decay_param_fun"] = lambda name: name not in exempt
    if issubclass(optimizer_class, AdamWCustom):
        config = getattr(trainer.model, "config", None)
        arguments["quantization_config"] = getattr(config, "quantization_config", None)
        arguments["tensorwise_offload_optimizer"] = args.tensorwise_offload_optimizer
    elif args.tensorwise_offload_optimizer:
        raise ValueError("tensorwise_offload_optimizer works only with AdamWCustom")
    return arguments
