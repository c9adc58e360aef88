"""The exception for what this package refuses on purpose."""


class Unsupported(ValueError):
    """An argument, tensor, checkpoint or wrapper that cannot be served. Nothing has changed.

    The launcher leaves an optimizer to stock Paddle for this exception alone, so that a bug of
    ours is never taken for a refusal.
    """
