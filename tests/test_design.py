import ast
from pathlib import Path

import lit_ft

PACKAGE = Path(lit_ft.__file__).parent
LAYERS = {"cli": 0, "runs": 0, "callbacks": 1, "models": 2, "data": 2, "record": 3, "optim": 3, "strategies": 4}


def imports():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((own, f"{node.module}.{name.name}") for name in node.names)
            elif isinstance(node, ast.Import):
                yield from ((own, name.name) for name in node.names)


def test_imports_point_down():
    pairs = {
        (own, name.split(".")[1]) for own, name in imports() if name.startswith("lit_ft.") and not own.startswith("__")
    }
    assert ("models", "optim") in pairs
    assert not {(a, b) for a, b in pairs if a != b and b in LAYERS and LAYERS[b] <= LAYERS.get(a, 5)}


def test_one_package_knows_about_strategies():
    signs = ("deepspeed", "torch.distributed", "lightning.pytorch.strategies")
    assert {own for own, name in imports() if name.startswith(signs)} == {"strategies"}
