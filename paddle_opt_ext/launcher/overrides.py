"""`overrides` and `--set`: keywords that go over those which the program gives its optimizers.

Those that stock's constructor takes go to it, since it deals them out to groups and parameters.
The others go to ours.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ..common.errors import Unsupported

_STOCKS_NAMES = {"adam_beta1": "beta1", "adam_beta2": "beta2", "adam_epsilon": "epsilon"}  # Muon's


def by_stocks_names(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {_STOCKS_NAMES.get(name, name): value for name, value in overrides.items()}


def call_with(
    overrides: Mapping[str, Any], function: Callable[..., None], /, *arguments: Any, **keywords: Any
) -> None:
    """Calls the function with those overrides that it takes, also over positional arguments."""
    if not overrides:
        return function(*arguments, **keywords)
    signature = inspect.signature(function)
    call = signature.bind_partial(*arguments, **keywords)
    call.arguments.update(
        {name: overrides[name] for name in overrides.keys() & signature.parameters}
    )
    return function(*call.args, **call.kwargs)


def check_names(overrides: Mapping[str, Any], ours: type) -> None:
    known = inspect.signature(ours).parameters
    for name in overrides:
        if name not in known:
            raise Unsupported(
                f"{name!r} of --set or overrides is no keyword of {ours.__name__}, which has "
                f"{', '.join(known)}"
            )


def left_for_ours(overrides: Mapping[str, Any], stock: type) -> dict[str, Any]:
    """Returns the overrides that stock's constructor has not taken."""
    taken = inspect.signature(stock).parameters
    return {
        name: overrides[name] for name in overrides if _STOCKS_NAMES.get(name, name) not in taken
    }
