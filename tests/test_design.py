"""The shape of the package: which way its imports point, and what its core may know."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest

import lit_ft
from lit_ft import parallel

PACKAGE = Path(lit_ft.__file__).parent
# A package imports only those on later lines.
LAYERS = [
    ["cli"],
    ["runs"],
    ["callbacks"],
    ["modules"],
    ["training"],
    ["data"],
    ["objectives"],
    ["rewards"],
    ["generation", "reporting"],
    ["compute", "checkpoints"],
    ["models"],
    ["optim", "metrics", "processing"],
    ["parallel"],
    ["common"],
    ["_compat"],
]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}
CORE = ("modules", "training", "data", "generation", "compute", "checkpoints", "models")
VAGUE_NAMES = {"one", "own", "given", "found", "part"}
MOST_USES_OF_ANY = 200


@functools.cache
def sources():
    """Return the path and the syntax tree of each file in a package of lit_ft."""
    paths = PACKAGE.glob("*/**/*.py")
    return [(path.relative_to(PACKAGE), ast.parse(path.read_text(encoding="utf-8"))) for path in paths]


def imported_names(tree):
    """Yield the full name of everything that a file imports: for types alone, and inside functions, too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would not be seen"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imports():
    """Yield each package with each name that it imports."""
    for path, tree in sources():
        yield from ((path.parts[0], name) for name in imported_names(tree))


def strings_in_code(tree):
    """Yield a file's string literals, without its docstrings and without messages, which have spaces."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            yield node.value


def test_one_package_imports_strategies():
    libraries = ("deepspeed", "torch.distributed", "lightning.pytorch.strategies")
    assert {package for package, name in imports() if name.startswith(libraries)} <= {"parallel", "_compat"}


def test_imports_point_down():
    edges = {(package, name.split(".")[1]) for package, name in imports() if name.startswith("lit_ft.")}
    assert ("models", "optim") in edges
    assert not {(user, used) for user, used in edges if user != used and DEPTH[used] <= DEPTH[user]}


def test_no_files_import_each_other_in_a_circle():
    trees = {".".join(("lit_ft", *path.with_suffix("").parts)): tree for path, tree in sources()}
    trees = {module.removesuffix(".__init__"): tree for module, tree in trees.items()}

    def defining_module(name):
        return name if name in trees else name.rpartition(".")[0]

    graph = {module: {defining_module(name) for name in imported_names(tree)} for module, tree in trees.items()}
    assert "lit_ft.compute.network" in graph["lit_ft.compute.engine"]
    graphlib.TopologicalSorter(graph).prepare()  # its error names the circle


@pytest.mark.parametrize("pattern", [r"EWC|LwF|Drift|(val/)?drift|EarlyStop\w*", r".*(sdp|deepspeed|stage_\d).*|ddp"])
def test_the_core_names_no_callback_or_strategy(pattern):
    named = {
        (str(path), text)
        for path, tree in sources()
        if path.parts[0] in CORE
        for text in strings_in_code(tree)
        if re.fullmatch(pattern, text)
    }
    assert not named


def test_a_package_has_all_that_it_exports():
    for package in (lit_ft, parallel):
        assert all(hasattr(package, name) for name in package.__all__)


def test_every_class_has_a_docstring():
    classes = [(path, node) for path, tree in sources() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert not [f"{path}: {node.name}" for path, node in classes if not ast.get_docstring(node)]


def test_variables_say_what_they_hold():
    vague = {
        f"{path}:{node.lineno}"
        for path, tree in sources()
        for node in ast.walk(tree)
        if isinstance(node, ast.Name | ast.arg) and (node.id if isinstance(node, ast.Name) else node.arg) in VAGUE_NAMES
    }
    assert not vague


def test_any_is_rare():
    names = [node.id for _, tree in sources() for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assert 0 < names.count("Any") <= MOST_USES_OF_ANY
