"""Muon."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, cast

import paddle
from paddle import Tensor

from ..checkpoint.load import DefaultVersion
from ..common import checks
from ..common.errors import Unsupported
from ..common.request import Matrices
from ..rules.muon import MUON
from ..rules.muon_router import MuonRouter
from ..state.inventory import Inventory, naming
from ..state.parameters import Slot
from . import arguments as args
from .arguments import Arguments, documented
from .base import FusedOptimizer, own_core
from .from_model import as_table, built_from_model, shown_model, with_shown_model

_LARGE_SHARE = 0.1  # of the elements that are trained
_DEFAULT_VERSION = DefaultVersion(3)
_QKV_MODES = ("split_head", "split_qkv", "fused_qkv")


@documented
class Muon(FusedOptimizer):
    """Muon (Jordan et al., 2024) for hidden matrices, and AdamW for all else, in one step.

        M ← μM + (1−μ)G        U = (1−μ)G + μM        X = U / max(‖U‖, ε)
        ns_steps times:  A = XXᵀ,  X ← aX + (bA + cA²)X
        W ← W·(1 − ηλ) − η·s·X

    It finds the hidden matrices itself, and `from_model` the parts of fused ones: see docs/muon.md.

    Args:
        momentum: μ.
        adam_beta1: AdamW's β₁.
        adam_beta2: AdamW's β₂.
        ns_steps: The number of Newton-Schulz steps.
        ns_coeff_type: Their (a, b, c): "simple", "quintic", "polar_express", "aol", "deepseekv4",
            or "custom" for ns_coeffs.
        ns_coeffs: A list of (a, b, c), which is repeated if there are more steps.
        nesterov: With False, U is M.
        adam_epsilon: AdamW's ε.
        muon_epsilon: The ε above; by default AdamW's.
        muon_version: s is √max(1, out/in) for 1, √(out/in) for 2, and √max(in, out) for 3.
            Unless it is given, a resumed run keeps the version of its checkpoint.
        muon_exclude_patterns: A parameter with one of these in a name is left to AdamW.
        muon_extra_scale_factor: A factor on s.
        muon_param_info_map: By either name of a parameter, an object whose `use_muon` decides, and
            whose `split_concat_func(matrix, orthogonalize)`, if it has one, does the splitting.
        ns_matmul_dtype: float32 keeps the iteration out of half precision. Otherwise GPUs from
            sm_70 on take float16, also for bfloat16, which is no faster and rounds more.
        ns_method: "gram" takes the same steps on the small matrix XXᵀ, which saves flops if X is
            far from square; "plain" takes them as above. "auto" takes the one with fewer flops.
        ns_per_matrix: Iterate on one matrix at a time, so that no batch has a say in its rounding.
        muon_qkv_update_mode: As in PaddleFormers, "split_head" makes each attention head a matrix,
            "split_qkv" the queries, the keys and the values, and "fused_qkv" splits nothing. None
            is "split_qkv" that also takes apart the keys and values of latent attention.
        muon_ffn_split: Whether the gate and up parts of a fused weight are a matrix each.

    Example:
        >>> import paddle
        >>> from paddle_opt_ext import Muon
        >>> model = paddle.nn.Sequential(paddle.nn.Linear(4, 8), paddle.nn.Linear(8, 2))
        >>> optimizer = Muon.from_model(model)
        parameter  shape   rule   role    matrices
        0.weight   [4, 8]  Muon   matrix  1 of 4x8
        0.bias     [8]     AdamW  bias
        1.weight   [8, 2]  AdamW  head
        1.bias     [2]     AdamW  bias
        >>> model(paddle.ones([3, 4])).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        learning_rate: args.Rate = 0.001,
        parameters: args.Parameters = None,
        momentum: args.Number = 0.95,
        adam_beta1: args.Number = 0.9,
        adam_beta2: args.Number = 0.95,
        weight_decay: args.Number | None = 0.01,
        ns_steps: int = 5,
        ns_coeff_type: str = "simple",
        ns_coeffs: Sequence[Sequence[float]] | None = None,
        nesterov: bool = True,
        adam_epsilon: args.Number = 1e-9,
        muon_epsilon: float | None = None,
        grad_clip: args.GradClip = None,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        muon_version: int = _DEFAULT_VERSION,
        muon_exclude_patterns: Sequence[str] | None = None,
        muon_extra_scale_factor: args.Number = 0.2,
        muon_param_info_map: Mapping[str, Any] | None = None,
        ns_matmul_dtype: str | paddle.dtype | None = None,
        multi_precision: bool = True,
        name: str | None = None,
        *,
        ns_method: Literal["auto", "plain", "gram"] = "auto",
        ns_per_matrix: bool = False,
        muon_qkv_update_mode: Literal["split_head", "split_qkv", "fused_qkv"] | None = None,
        muon_ffn_split: bool = True,
        maximize: bool = False,
        skip_nonfinite: bool = False,
        backend: args.BackendName = "auto",
        moment_format: args.MomentFormat = "float32",
        master_format: args.MasterFormat = "float32",
        rounding_seed: int = 0,
    ) -> None:
        orders = _orders(muon_param_info_map or {})
        routing = {
            "muon_exclude_patterns": _checked_patterns(muon_exclude_patterns),
            "in_float32": _checked_matmul_dtype(ns_matmul_dtype) == "float32",
            "per_matrix": checks.flag("ns_per_matrix", ns_per_matrix),
            "qkv_mode": muon_qkv_update_mode
            and checks.choice("muon_qkv_update_mode", muon_qkv_update_mode, _QKV_MODES),
            "splits_ffn": checks.flag("muon_ffn_split", muon_ffn_split),
            "orders": orders,
        }
        given = {**locals(), "caution": False}
        super().__init__(with_shown_model(Arguments.of(MUON, given, routing=routing)))
        if isinstance(muon_version, DefaultVersion):  # which the checks have made a plain number
            own_core(self).groups.set_default("muon_version", muon_version)

        inventory = own_core(self).inventory
        if (shown := shown_model()) is not None:
            _router(inventory).look_at([shown], shown.parameters())
        inventory.router.meet([slot.param for slot in inventory.registry.slots])
        self.routing_summary()  # which raises for an order that does not fit
        if inventory.registry.slots:
            _check_orders(inventory.registry.slots, orders)
            _warn_of_unknown_weights(inventory)

    @classmethod
    def from_model(cls, model: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Muon:
        """Reads names, layer types and head counts from `model`, and prints what it made of them.

        The rest is as in the constructor; `parameters` defaults to all of the model's.
        """
        optimizer = built_from_model(cls, Muon, model, arguments, keywords)
        if paddle.distributed.get_rank() == 0:
            print(optimizer.routing_summary())
        return optimizer

    def routing_summary(self) -> str:
        """Returns a table of each parameter's rule, the reason for it, and its matrices."""
        inventory = own_core(self).inventory
        header = ("parameter", "shape", "rule", "role", "matrices")
        rows = [_describe(inventory, slot) for slot in inventory.registry.slots]
        return as_table([header, *rows])


def _router(inventory: Inventory) -> MuonRouter:
    return cast(MuonRouter, inventory.router)


def _explain(inventory: Inventory, slot: Slot) -> tuple[list[int], str, Matrices | None]:
    """Returns the parameter's shape over all ranks, its role, and its matrices if it has any."""
    shape = inventory.adapter.piece_of(slot.param).shape
    with naming(slot):
        return shape, *_router(inventory).explain(slot, shape)


def _describe(inventory: Inventory, slot: Slot) -> tuple[str, ...]:
    name = slot.structured_name or _router(inventory).model_names.get(slot.name, slot.name)
    shape, role, layout = _explain(inventory, slot)
    if layout is None:
        return name, str(shape), "AdamW", role, ""
    matrices = "{} of {}x{}".format(*layout.shape)
    if layout.by_head:
        matrices += f", by heads of {' + '.join(map(str, layout.widths))}"
    elif layout.widths:
        matrices += f", in {len(layout.turns_of_weights)} parts"
    if layout.split:
        matrices += ", split by its function"
    return name, str(shape), "Muon", role, matrices


def _warn_of_unknown_weights(inventory: Inventory) -> None:
    """Warns if much of the model goes to AdamW only because its layout is unknown."""
    total = 0
    unknown = {}
    for slot in inventory.registry.slots:
        if slot.param.stop_gradient:
            continue
        shape, role, layout = _explain(inventory, slot)
        total += math.prod(shape)
        if role == "other" and layout is None:
            unknown[f"{slot.label} {shape}"] = math.prod(shape)
    if sum(unknown.values()) > _LARGE_SHARE * total:
        warnings.warn(
            f"Muon leaves {sum(unknown.values()) / total:.0%} of the model to AdamW, because it "
            f"does not know the layout of weights such as {max(unknown, key=unknown.__getitem__)}. "
            "If they are stacks of matrices, give them use_muon in muon_param_info_map; if not, "
            "name them in muon_exclude_patterns.",
            stacklevel=3,
        )


def _checked_patterns(patterns: Sequence[str] | None) -> tuple[str, ...]:
    texts = tuple(patterns or ())
    if isinstance(patterns, str) or not all(isinstance(text, str) for text in texts):
        raise Unsupported(f"muon_exclude_patterns must be a list of strings, not {patterns!r}")
    return texts


def _checked_matmul_dtype(dtype: str | paddle.dtype | None) -> str:
    name = str(dtype or "float16").removeprefix("paddle.")
    return checks.choice("ns_matmul_dtype", name, ("float32", "float16", "bfloat16"))


def _check_orders(slots: list[Slot], orders: Mapping[str, Any]) -> None:
    if orders and not any({slot.name, slot.structured_name} & orders.keys() for slot in slots):
        raise Unsupported(
            f"no key of muon_param_info_map, such as {next(iter(orders))!r}, names a parameter, "
            f"such as {slots[0].label}"
        )


def _orders(infos: Mapping[str, Any]) -> dict[str, tuple[bool, Any]]:
    orders = {}
    for name, info in infos.items():
        what = f"muon_param_info_map[{name!r}]"
        if getattr(info, "use_hyperball", False):
            raise Unsupported(f"{what} asks for use_hyperball, which this Muon does not have")
        orders[name] = (
            checks.flag(f"{what}.use_muon", getattr(info, "use_muon", None)),
            checks.function(f"{what}.split_concat_func", getattr(info, "split_concat_func", None)),
        )
    return orders
