"""The `lit-ft` command. It imports a command's code only once it knows the command, so that help is instant."""

import gc
import pkgutil
import sys
from collections.abc import Callable, Sequence

import lit_ft
from lit_ft.common.errors import UsageError, check_choice

_COMMANDS = {
    "fit": ("fit", "Fine-tune a model"),
    "validate": ("fit", "Score validation sets: loss, perplexity, token accuracy"),
    "test": ("fit", "Score test sets, generate their answers and score those"),
    "predict": ("fit", "Generate answers"),
    "sequence": ("sequence", "Train on tasks in turn, and score all of them after each"),
    "preview": ("preview", "Show what would be trained, without loading weights"),
    "plan": ("plan", "Work out a fit's memory, steps and checkpoints, without loading weights"),
    "chat": ("chat", "Talk to a model, an export or a run"),
    "export": ("export", "Turn a checkpoint into a Hugging Face folder or GGUF; merge, blend or push it"),
    "report": ("report", "Write report.html for a run that is live, killed or finished"),
}


def usage() -> str:
    commands = "\n".join(f"  {name:<10}{purpose}" for name, (_, purpose) in _COMMANDS.items())
    return (
        f"usage: lit-ft COMMAND [options]\n\n{lit_ft.__doc__}\n\n{commands}\n\n"
        "`lit-ft COMMAND --help` lists a command's options, and `lit-ft --version` the version. For example:\n\n"
        "  lit-ft fit --model.pretrained HuggingFaceTB/SmolLM2-135M --model.lora.r 16 --data.train chats.jsonl"
    )


def _import(module: str) -> Callable[[str, list[str]], None]:
    """Imports make a million objects that last, which the collector would otherwise go through again and again."""
    if is_new_process := "torch" not in sys.modules and gc.isenabled():
        gc.disable()
    try:
        pkgutil.resolve_name("lit_ft.common.console:quieten_dependencies")()
        return pkgutil.resolve_name(f"lit_ft.cli.{module}:main")
    finally:
        if is_new_process:
            gc.freeze()
            gc.enable()


def main(arguments: Sequence[str] | None = None) -> None:
    command, *options = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"lit-ft {lit_ft.__version__}" if command == "--version" else usage())
        return
    try:
        check_choice("The command", command, _COMMANDS)
        if (module := _COMMANDS[command][0]) in ("fit", "sequence", "preview", "plan"):
            pkgutil.resolve_name("lit_ft.cli.option_names:check")(options)
            pkgutil.resolve_name("lit_ft.cli.config_files:checked")(options)
        _import(module)(command, options)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
