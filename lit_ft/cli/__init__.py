"""The entry point of the `lit-ft` command, which hands the arguments to one subcommand's module.

A subcommand's module is imported only once it has been chosen, so `lit-ft --help` doesn't wait for torch.
"""

import atexit
import gc
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import lit_ft
from lit_ft.common.errors import UsageError, check_choice

_USAGE_ERROR_STATUS = 2  # as argparse's


class _Subcommand(NamedTuple):
    """The module in `lit_ft.cli` whose `main` runs a subcommand, and the subcommand's line in the help."""

    module: str
    summary: str


_SUBCOMMANDS = {
    "fit": _Subcommand("fit", "Fine-tune a model"),
    "validate": _Subcommand("fit", "Score validation sets: loss, perplexity, token accuracy"),
    "test": _Subcommand("fit", "Score test sets, generate their answers and score those"),
    "predict": _Subcommand("fit", "Generate answers"),
    "sequence": _Subcommand("sequence", "Train on tasks in turn, and score all of them after each"),
    "preview": _Subcommand("preview", "Show what would be trained, without training"),
    "plan": _Subcommand("plan", "Work out a fit's memory, steps and checkpoints, without loading weights"),
    "chat": _Subcommand("chat", "Talk to a model, an export or a run"),
    "export": _Subcommand("export", "Turn a checkpoint into a Hugging Face folder or GGUF; merge, blend or push it"),
    "compare": _Subcommand("compare", "Set runs side by side: their options, scores, curves and answers"),
    "merge": _Subcommand("merge", "Combine adapters or fine-tunes of one base model into one model"),
    "report": _Subcommand("report", "Write report.html for a run that is live, killed or finished"),
}
_MODULES_WITH_CONFIG_FILES = ("fit", "sequence", "preview", "plan")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `lit-ft` with these arguments, or with the process's own.

    An error that the user can fix is printed without a traceback, and ends the process.
    """
    if arguments is None:
        arguments = sys.argv[1:]
    command, *options = arguments or ["--help"]

    if command == "--version":
        print(f"lit-ft {lit_ft.__version__}")
        return
    if command in ("-h", "--help"):
        print(_usage())
        return

    try:
        _run_subcommand(command, options)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_USAGE_ERROR_STATUS)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # compared by name, since torch isn't imported here
            raise
        sys.exit(f"error: {error}")
    except BrokenPipeError:
        # The reader has gone, as under `| head`. Python would fail again when it flushes stdout at exit.
        sys.stdout = None


def _usage() -> str:
    """Return the text of `lit-ft --help`."""
    commands = "\n".join(f"  {name:<10}{subcommand.summary}" for name, subcommand in _SUBCOMMANDS.items())
    return (
        f"usage: lit-ft COMMAND [options]\n\n{lit_ft.__doc__}\n\n{commands}\n\n"
        "`lit-ft COMMAND --help` lists a command's options, and `lit-ft --version` the version. For example:\n\n"
        "  lit-ft fit --model.pretrained HuggingFaceTB/SmolLM2-135M --model.lora.r 16 --data.train chats.jsonl"
    )


def _run_subcommand(command: str, options: list[str]) -> None:
    """Check the subcommand's name and its config files, which is quick, and then import it and run it."""
    check_choice("The command", command, _SUBCOMMANDS)
    module = _SUBCOMMANDS[command].module

    if module in _MODULES_WITH_CONFIG_FILES:
        from lit_ft.cli.config_files import resolve_configs

        resolve_configs(options)

    subcommand_main = _import_main(module)
    subcommand_main(command, options)


def _import_main(module: str) -> Callable[[str, list[str]], None]:
    """Import a subcommand's module and return its `main`, with garbage collection paused for the import.

    Importing torch and transformers makes a million long-lived objects, which the collector would go through again and
    again. They are frozen afterwards, so that later collections skip them too. If torch has been imported already, the
    collector is left alone.
    """
    pauses_collector = "torch" not in sys.modules and gc.isenabled()
    if pauses_collector:
        gc.disable()
    try:
        from lit_ft.common.console import quieten_dependencies
        from lit_ft.common.versions import warn_of_untested_versions

        quieten_dependencies()
        warn_of_untested_versions()  # before the imports, which are where such a version may fail
        return importlib.import_module(f"lit_ft.cli.{module}").main
    finally:
        if pauses_collector:
            gc.freeze()
            gc.enable()
            atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    """Let the last collection free Triton's objects, since its bindings list each one that is left as a leak."""
    if "triton" in sys.modules:
        gc.unfreeze()
