"""Using these optimizers in the Trainers of PaddleFormers and PaddleNLP."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import paddle

from ..adamw import AdamWCustom
from ..adamw_mini import AdamWMini
from ..checkpoint import sharded
from ..distributed.topology import single_rank_topology
from ..lamb import Lamb
from ..muon import Muon
from ..optimizer import FusedOptimizer, engine_of, run_of
from ..paddle_api.optimizers import innermost

_NEED_ONE_BUFFER = ("enable_zero_cost_checkpoint", "fuse_optimizer_states")
_NEED_FLOAT32_MASTERS = ("zcc_save_ema_coef", "sharded_model_from_ema")


def use_in_trainer(trainer: Any, optimizer_class: type[FusedOptimizer], **keywords: Any) -> None:
    """Makes a Trainer build `optimizer_class` in place of its own. Call it before `train()`.

    Rate, betas, epsilon, decay and clipping come from the Trainer's arguments, and `keywords`
    override or add to them. The Trainer still does the building, so its sharding works.
    """
    if not (
        isinstance(optimizer_class, type)
        and issubclass(optimizer_class, (AdamWCustom, AdamWMini, Lamb, Muon))
    ):
        raise TypeError("optimizer_class must be AdamWCustom, AdamWMini, Lamb or Muon")
    if trainer.optimizer is not None:
        raise ValueError("this Trainer already has an optimizer")
    check_arguments(trainer.args, keywords)

    def create_optimizer(lr_scheduler: Any = None) -> Any:
        if trainer.optimizer is None:
            rate = lr_scheduler or trainer.lr_scheduler
            arguments = {"learning_rate": rate, **_arguments(trainer, optimizer_class), **keywords}
            if hasattr(optimizer_class, "from_model"):
                trainer.optimizer = optimizer_class.from_model(trainer.model, **arguments)
            else:
                trainer.optimizer = optimizer_class(**arguments)
        return trainer.optimizer

    trainer.create_optimizer = create_optimizer
    adopt(trainer)


def check_arguments(args: Any, keywords: dict[str, Any]) -> None:
    """Raises for what would otherwise fail at the first save. `keywords` are the optimizer's."""

    def is_on(name: str) -> bool:
        return bool(getattr(args, name, None)) or f"enable_{name}" in str(
            getattr(args, "sharding_parallel_config", "")
        )

    for name in filter(is_on, _NEED_ONE_BUFFER):
        raise ValueError(f"{name} needs the state in one fused buffer, which ours is not: unset it")
    if keywords.get("master_format", "float32") != "float32":
        for name in filter(is_on, _NEED_FLOAT32_MASTERS):
            raise ValueError(f"{name} reads the masters: unset it, or use master_format='float32'")
    if keywords.get("amsgrad") and not _saves_flex(args):
        raise ValueError(
            "this checkpoint format has no place for the third moment of amsgrad: turn that off, "
            "or use save_checkpoint_format='flex_checkpoint'"
        )
    is_unified = getattr(args, "save_checkpoint_format", None) == "unified_checkpoint"
    is_sliced = is_unified and args.split_param and "stage1" in [o.value for o in args.sharding]
    keeps_slices = {"ignore_merge_optimizer", "gather_split_param"}
    if (
        is_sliced
        and args.sharding_parallel_size > 1
        and keeps_slices.isdisjoint(args.unified_checkpoint_config)
    ):
        raise ValueError(
            "with split_param, PaddleFormers files two ranks' slices under one key of a unified "
            "checkpoint, which then cannot be loaded: use flex_checkpoint, split_param=False, "
            "or unified_checkpoint_config='ignore_merge_optimizer'"
        )


def _saves_flex(args: Any) -> bool:
    return getattr(args, "save_checkpoint_format", None) == "flex_checkpoint"


def adopt(trainer: Any) -> None:
    """Prepares a Trainer's checks and flex checkpoints for one of our optimizers."""

    def wrap_model(*arguments: Any, **more: Any) -> Any:
        model = original_wrap(*arguments, **more)
        # Only now is it known what this rank holds.
        if run := trainer.optimizer and run_of(trainer.optimizer):
            for slot in run.trained:
                settings = run.engine.settings(slot, run.groups)
                if _saves_flex(trainer.args) and trainer.args.save_strategy != "no":
                    sharded.check_supported(slot, settings)
        return model

    def load_checkpoint(folder: str) -> None:
        optimizer, args = trainer.optimizer, trainer.args
        if engine_of(optimizer) is None:  # the launcher has left it to stock Paddle after all
            return original_load(folder)
        inner, saved_at = innermost(optimizer), Path(folder, "optimizer_state")
        method, bf16 = inner.sharded_state_dict, args.bf16
        if saved_at.exists() and not args.ignore_load_lr_and_optim:
            vars(optimizer)["sharded_state_dict"] = functools.partial(method, saved_at=saved_at)
        # With this flag it would skip bfloat16 weights, and make them from float32 masters.
        args.bf16 = bf16 and not _has_bfloat16_weights(Path(folder, "model_state"))
        try:
            with single_rank_topology():  # PaddleFormers 1.2 asks for fleet's, even on one rank
                original_load(folder)
        finally:
            args.bf16 = bf16
            vars(optimizer).pop("sharded_state_dict", None)
            if optimizer is not inner:
                vars(optimizer)["sharded_state_dict"] = method

    original_wrap, trainer._wrap_model = trainer._wrap_model, wrap_model
    if hasattr(trainer, "_load_flex_checkpoint"):  # PaddleNLP 3.0 has none
        original_load = trainer._load_flex_checkpoint
        trainer._load_flex_checkpoint = load_checkpoint


def _has_bfloat16_weights(folder: Path) -> bool:
    """The zero-cost checkpoints of stock Paddle have none."""
    saved = sharded.saved_entries(folder) if folder.exists() else {}
    return any(parts[0].dtype == "bfloat16" for parts in saved.values())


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

    clips, offload = args.max_grad_norm > 0, getattr(args, "tensorwise_offload_optimizer", False)
    prefix = "adam_" if issubclass(optimizer_class, Muon) else ""
    arguments = {
        "parameters": parameters,
        f"{prefix}beta1": args.adam_beta1,
        f"{prefix}beta2": args.adam_beta2,
        f"{prefix}epsilon": args.adam_epsilon,
        "lamb_weight_decay"
        if issubclass(optimizer_class, Lamb)
        else "weight_decay": args.weight_decay,
        "grad_clip": paddle.nn.ClipGradByGlobalNorm(args.max_grad_norm) if clips else None,
        "moment_format": "bfloat16"
        if getattr(args, "use_lowprecision_moment", False)
        else "float32",
    }
    if issubclass(optimizer_class, Muon):  # the one scaling that suits a rate meant for AdamW
        arguments["muon_version"] = 3
    if exempt and issubclass(optimizer_class, Lamb):
        arguments["exclude_from_weight_decay_fn"] = lambda param: param.name in exempt
    elif exempt:
        arguments["apply_decay_param_fun"] = lambda name: name not in exempt
    if issubclass(optimizer_class, AdamWCustom):
        config = getattr(trainer.model, "config", None)
        arguments["quantization_config"] = getattr(config, "quantization_config", None)
        arguments["tensorwise_offload_optimizer"] = offload
    elif offload:
        raise ValueError("tensorwise_offload_optimizer works only with AdamWCustom")
    return arguments
