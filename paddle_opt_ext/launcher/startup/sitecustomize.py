"""Python loads this at its start under the launcher, in the place of the user's own."""

import importlib.machinery
import importlib.util
import os
import sys


def _load_the_hidden_one() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


importlib.import_module("paddle_opt_ext_startup").await_paddle()
_load_the_hidden_one()
