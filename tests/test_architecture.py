"""The layers of docs/architecture.md, and the documentation of the public arguments."""

import ast
import inspect
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from helpers import ALL_CLASSES, parameter, step_with

import paddle_opt_ext
from paddle_opt_ext import functional

PACKAGE = Path(paddle_opt_ext.__file__).parent
LAYERS = [  # from the top
    "__main__",
    "__init__",
    "commands",
    "_public",
    "launcher",
    "trainers",
    "functional training",
    "optimizers",
    "checkpoint",
    "step",
    "state",
    "distributed",
    "backends",
    "rules",
    "formats",
    "paddle_api",
    "common",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
MODULES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module, tree):
    """The package's modules that it imports anywhere, also under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = [PACKAGE.name, *module][: -node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            paths = [[*base, alias.name] for alias in node.names]
        else:
            continue
        for path in (path[1:] for path in paths if path[0] == PACKAGE.name):
            prefixes = (tuple(path[:length]) for length in range(len(path), -1, -1))
            options = (each for prefix in prefixes for each in (prefix, (*prefix, "__init__")))
            yield next(each for each in options if each in MODULES)


def upward_imports(modules):
    return [
        (module, target)
        for module, tree in modules.items()
        for target in imports_of(module, tree)
        if target[0] != module[0] and DEPTH[target[0]] <= DEPTH[module[0]]
    ]


def test_every_import_runs_down_the_layers():
    assert upward_imports(MODULES) == []


@pytest.mark.parametrize(
    "line",
    [
        "if TYPE_CHECKING:\n from ..optimizers.base import FusedOptimizer",
        "def f():\n from .. import checkpoint",
        "import paddle_opt_ext.optimizers.lamb",
    ],
)
def test_an_upward_import_is_noticed(line):
    assert upward_imports({("step", "run"): ast.parse(line)})


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imports_of(module, tree)) - {module} for module, tree in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_import_hides_from_those_tests_in_a_string():
    """Only the public names are imported so, on their first use."""
    by_text = re.compile(r"""(import_module|__import__)\(f?['"](\.|paddle_opt_ext\.(?!_kernels))""")
    found = {module for module, tree in MODULES.items() if by_text.search(ast.unparse(tree))}
    assert found == {("__init__",)}


def test_few_modules_read_private_attributes_of_an_optimizer():
    private = set()
    for cls in ALL_CLASSES.values():
        step_with(optimizer := cls(parameters=[param := parameter([1.0])]), [param], [[1]])
        private |= {name for name in dir(optimizer) if name[0] == "_" and name[-1] != "_"}

    def reads(tree):
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        bases = " ".join(ast.unparse(base) for node in classes for base in node.bases)
        self_counts = re.search(
            r"FusedOptimizer|ModelAware|Persistent|PassHooks|optimizer\.", bases
        )
        keys = [node.slice for node in ast.walk(tree) if isinstance(node, ast.Subscript)]
        return any(isinstance(key, ast.Constant) and key.value in private for key in keys) or any(
            isinstance(node, ast.Attribute)
            and node.attr in private
            and (self_counts or ast.unparse(node.value) != "self")
            for node in ast.walk(tree)
        )

    readers = {module for module, tree in MODULES.items() if reads(tree)}
    assert ("optimizers", "base") in readers and len(readers) <= 5, readers


PUBLIC = [*ALL_CLASSES.values(), *(getattr(functional, name) for name in functional.__all__)]


@pytest.mark.parametrize("target", PUBLIC, ids=lambda target: target.__name__)
def test_each_argument_is_spelled_out_and_documented(target):
    for argument in inspect.signature(target).parameters.values():
        assert argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
        assert argument.annotation != "Any"
        assert f"\n    {argument.name}: " in target.__doc__
