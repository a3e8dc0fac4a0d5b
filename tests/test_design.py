import ast
from pathlib import Path

import lit_ft

PACKAGE = Path(lit_ft.__file__).parent
# A package imports only those on later lines.
LAYERS = [
    ["cli"],
    ["runs"],
    ["callbacks"],
    ["modules"],
    ["data"],
    ["training"],
    ["generation", "objectives", "reporting"],
    ["compute", "checkpoints"],
    ["models"],
    ["optim", "metrics", "processing"],
    ["parallel"],
    ["common"],
    ["_compat"],
]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}


def nodes(node):
    """Without what is imported for annotations alone."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from nodes(child)


def sources():
    for path in PACKAGE.glob("*/**/*.py"):
        yield path.relative_to(PACKAGE), ast.parse(path.read_text(encoding="utf-8"))


def imports():
    for path, tree in sources():
        for node in nodes(tree):
            if isinstance(node, ast.ImportFrom):
                yield from ((path.parts[0], f"{node.module}.{name.name}") for name in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path.parts[0], name.name) for name in node.names)


def test_one_package_knows_about_strategies():
    signs = ("deepspeed", "torch.distributed", "lightning.pytorch.strategies")
    assert {own for own, name in imports() if name.startswith(signs)} <= {"parallel", "_compat"}


def test_imports_point_down():
    pairs = {(own, name.split(".")[1]) for own, name in imports() if name.startswith("lit_ft.")}
    assert ("models", "optim") in pairs
    assert not {(own, other) for own, other in pairs if own != other and DEPTH[other] <= DEPTH[own]}
