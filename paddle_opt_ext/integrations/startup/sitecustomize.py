"""Python loads this at its start under the launcher. It acts once the program imports Paddle."""

import importlib.machinery
import importlib.util
import os
import sys
import warnings
from typing import Any


class _AfterPaddle:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "paddle":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterPaddle))
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                execute(module)
                _install()

            spec.loader.exec_module = execute_and_install
        return spec


def _install() -> None:
    if importlib.util.find_spec("paddle_opt_ext") is None:
        warnings.warn(f"paddle_opt_ext is not installed for {sys.executable}", stacklevel=1)
    else:
        importlib.import_module("paddle_opt_ext.integrations.install").install_for_launcher()


def _load_the_hidden_one() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _AfterPaddle())
_load_the_hidden_one()
