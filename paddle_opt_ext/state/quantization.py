"""Weights that are stored quantized, and trained through a float32 master."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import paddle
from paddle import Tensor

from ..distributed.topology import hybrid_group
from ..paddle_api import compat


class WeightCodec(Protocol):
    """How a float32 weight becomes a stored weight and its scale, and back."""

    def quantize(self, master: Tensor) -> tuple[Tensor, Tensor]: ...

    def dequantize(self, weight: Tensor, scale: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class PerChannelInt8:
    """Symmetric int8, with one scale for each index of `axis`: by default a Linear's outputs."""

    axis: int = -1

    def quantize(self, master: Tensor) -> tuple[Tensor, Tensor]:
        others = [axis for axis in range(master.ndim) if axis != self.axis % master.ndim]
        peak = master.abs().max(axis=others, keepdim=True) if others else master.abs()
        scale = paddle.where(peak > 0, peak / 127, paddle.ones_like(peak))
        return (master / scale).round().clip(-127, 127).astype("int8"), scale.reshape([-1])

    def dequantize(self, weight: Tensor, scale: Tensor) -> Tensor:
        shape = [-1 if axis == self.axis % weight.ndim else 1 for axis in range(weight.ndim)]
        return weight.astype("float32") * scale.astype("float32").reshape(shape)


@dataclass(eq=False)
class QuantizedWeight:
    """A trainable quantized weight and the tensor that holds its scale.

    The step updates the dequantized master, then writes both anew. The gradient, in `main_grad` or
    `grad`, is that of the dequantized weight.
    """

    weight: Tensor
    scale: Tensor
    codec: WeightCodec = field(default_factory=PerChannelInt8)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles PaddleFormers' codec as its attributes, since its class is not public."""
        is_inner = isinstance(self.codec, _PaddleFormersCodec)
        return {**vars(self), "codec": vars(self.codec) if is_inner else self.codec}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["codec"], dict):
            self.codec = _PaddleFormersCodec(**state["codec"])

    def dequantized(self) -> Tensor:
        return self.codec.dequantize(self.weight.detach(), self.scale.detach()).astype("float32")

    def _encoded(self, master: Tensor) -> list[tuple[Tensor, Tensor]]:
        values = self.codec.quantize(compat.moved(master, self.weight.place))
        pairs = list(zip((self.weight, self.scale), values))
        for target, value in pairs:
            if value.size != target.size:
                shapes = f"{list(value.shape)} for {target.name} of shape {list(target.shape)}"
                raise ValueError(f"the codec returned shape {shapes}")
        return [(target, value.astype(target.dtype)) for target, value in pairs]

    def refresh(self, master: Tensor) -> None:
        """Makes the master follow the stored weight, if that was changed from outside."""
        for target, value in self._encoded(master):
            if (value.reshape(target.shape).astype("float32") != target.astype("float32")).any():
                compat.overwrite(master, self.dequantized())
                return

    def store(self, master: Tensor) -> None:
        for target, value in self._encoded(master):
            compat.overwrite(target, value)


@dataclass(frozen=True)
class _PaddleFormersCodec:
    config: Any
    weight_name: str
    scale_dtype: str

    def _functions(self) -> Any:
        """Returns the module `qat_utils` of the package that the config's class comes from."""
        modules = (base.__module__ for base in type(self.config).__mro__)
        homes = [name for name in modules if name.endswith(".quantization.quantization_config")]
        package = homes[-1].rpartition(".")[0] if homes else "paddleformers.quantization"
        return importlib.import_module(f"{package}.qat_utils")

    def quantize(self, master: Tensor) -> tuple[Tensor, Tensor]:
        # Which ranks share a scale is PaddleFormers' rule, told by the layer's name.
        algorithm = self.config.weight_quantize_algo
        own_scale = "row" in self.weight_name and algorithm != "fp8linear"
        shared = "parallel_quantization_linear" in self.weight_name and not own_scale
        return self._functions().quantize(
            master.astype(self.scale_dtype),
            algorithm,
            "weight",
            self.config,
            side="left",
            apply_hadamard=self.config.apply_hadamard,
            group=hybrid_group("model") if shared else None,
        )

    def dequantize(self, weight: Tensor, scale: Tensor) -> Tensor:
        dequantize = self._functions().dequantize
        algorithm, hadamard = self.config.weight_quantize_algo, self.config.apply_hadamard
        return dequantize(weight, scale, "weight", algorithm, self.config, hadamard, side="left")


def from_paddleformers(config: Any, by_name: Mapping[str, Tensor]) -> list[QuantizedWeight]:
    """Finds PaddleFormers' quantized weights, `…quantization_linear…w_0`, with scales `…w_1`."""
    found = []
    for name, weight in by_name.items():
        if "quantization_linear" not in name or not name.endswith("w_0") or weight.stop_gradient:
            continue
        if config.weight_quantize_algo not in ("a8w8linear", "a8w4linear", "fp8linear"):
            raise ValueError(
                f"weight_quantize_algo={config.weight_quantize_algo!r} is not trainable"
            )
        scale = by_name.get(name.removesuffix("w_0") + "w_1")
        if scale is None:
            raise ValueError(
                f"the scale of {name} is not among the parameters; pass frozen ones too"
            )
        codec = _PaddleFormersCodec(config, name, compat.dtype_name(scale))
        found.append(QuantizedWeight(weight, scale, codec))
    return found


def read_config(config: Any, by_name: Mapping[str, Tensor]) -> dict[str, QuantizedWeight]:
    """Returns the quantized weights by the names given, for a pickled parameter loses its own."""
    if hasattr(config, "weight_quantize_algo"):
        config = from_paddleformers(config, by_name)
    if config is None:
        return {}
    is_list = isinstance(config, (list, tuple))
    if not (is_list and all(isinstance(entry, QuantizedWeight) for entry in config)):
        raise TypeError(
            "quantization_config must be a list of QuantizedWeight or a QuantizationConfig"
        )
    names = {id(param): name for name, param in by_name.items()}
    for entry in config:
        if id(entry.weight) not in names:
            raise ValueError(
                f"quantization_config names {entry.weight.name}, which is not a parameter"
            )
        if entry.weight.is_dist():
            raise ValueError(f"quantization_config does not work on DistTensor {entry.weight.name}")
    return {names[id(entry.weight)]: entry for entry in config}
