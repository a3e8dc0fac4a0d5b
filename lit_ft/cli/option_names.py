"""The names of the options, read from the source, so that a mistyped one is refused before torch is imported."""

import ast
import difflib
import importlib.util
from pathlib import Path

from lit_ft.cli.other_tools import OUR_NAMES
from lit_ft.common.errors import UsageError

_CLASSES = {
    "model": ("lit_ft", "modules/causal.py", "CausalLM"),
    "data": ("lit_ft", "data/finetune.py", "FineTuneData"),
    "trainer": ("lightning", "pytorch/trainer/trainer.py", "Trainer"),
    "model.lora": ("lit_ft", "models/lora.py", "LoRA"),
    "model.optim": ("lit_ft", "optim/options.py", "Optim"),
}
_CHOOSE_A_CLASS = {"-c", "--config", "--model", "--data", "--ckpt_path"}
_OF_THE_PARSER = {"class_path", "init_args", "dict_kwargs", "help"}


def names_in(group: str) -> set[str]:
    package, file, name = _CLASSES[group]
    source = Path(importlib.util.find_spec(package).origin).parent / file  # type: ignore[arg-type, union-attr]
    [found] = (node for node in ast.parse(source.read_bytes()).body if getattr(node, "name", None) == name)
    body = list(ast.iter_child_nodes(found))
    for node in body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            return {one.arg for one in (*node.args.args[1:], *node.args.kwonlyargs)}
    return {ast.unparse(node.target) for node in body if isinstance(node, ast.AnnAssign)}


def unknown(option: str) -> str:
    last = option.rpartition(".")[2].replace("-", "_")
    names = {name for group in _CLASSES for name in names_in(group)}
    close = [f"--{OUR_NAMES[last]}"] if last in OUR_NAMES else difflib.get_close_matches(last, names, n=1)
    return f"Unknown option {option}. " + (f"Did you mean {close[0]}?" if close else "See `lit-ft fit --help`.")


def check(options: list[str]) -> None:
    """Only where the default classes are sure to be used. The parser checks the rest."""
    flags = [option.partition("=")[0] for option in options if option.startswith("-")]
    if _CHOOSE_A_CLASS.intersection(flags) or any(_OF_THE_PARSER.intersection(flag.split(".")) for flag in flags):
        return
    for option in (flag[2:].removesuffix("+") for flag in flags if flag.startswith("--")):
        parts = option.split(".")
        groups = ((".".join(parts[:depth]), name) for depth, name in enumerate(parts))
        if option in OUR_NAMES or any(group in _CLASSES and name not in names_in(group) for group, name in groups):
            raise UsageError(unknown(option))
