"""The 8-bit code of checkpoint format 1, which version 0.1.0 wrote."""

from __future__ import annotations

from paddle import Tensor

from ...common.request import State, scale_role
from ...distributed import dist_tensors
from ...formats import convert, int8
from ...paddle_api import compat


def decode_moment(stored: Tensor, scales: Tensor | None) -> Tensor:
    """Returns m = scale (code / 127) |code / 127|, or v = (scale code / 255)², from flat codes."""
    if scales is None:
        return convert.decode_moment(stored, None)
    code = int8.in_groups(stored.astype("float32"))
    scale = scales.astype("float32").unsqueeze(1)
    if compat.dtype_name(stored) == "uint8":
        values = (code * (scale * (1 / 255))).square()
    else:
        values = code * (scale * (1 / 127**2)) * code.abs()
    return values.reshape([-1])[: stored.shape[0]]


def recoded(state: State) -> State:
    """Returns the state with its 8-bit buffers in today's code."""
    new = dict(state)
    place = compat.place_of(state["step"])
    for role in state:
        if scale_role(role) in state:
            old = dist_tensors.local(state[role])  # an 8-bit DistTensor is always a replica
            parts = convert.decoded_parts(old, state[scale_role(role)], place, decode_moment)
            dtype = compat.dtype_name(old)
            new[role], new[scale_role(role)] = convert.encoded(parts, old.shape, dtype, place)
    return new
