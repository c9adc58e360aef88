"""The commands `info` and `check` of `python -m paddle_opt_ext`."""
