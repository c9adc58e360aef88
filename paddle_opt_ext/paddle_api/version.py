"""The versions of Paddle that this package has been tested with."""

from __future__ import annotations

import functools
import re
import warnings

NEWEST_TESTED = (3, 3)


@functools.cache
def warn_if_untested(version: str) -> None:
    """Warns once of a newer Paddle, whose private methods may have changed without notice."""
    major, minor = map(int, re.findall(r"\d+", version)[:2])
    is_development_build = major == 0
    if is_development_build or (major, minor) > NEWEST_TESTED:
        warnings.warn(
            f"paddle_opt_ext has been tested up to Paddle {NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}, "
            f"and this is {version}. Run `python -m paddle_opt_ext check`, and compare a short "
            "distributed run with stock Paddle's before a long one.",
            stacklevel=4,
        )
