"""Turns jsonargparse's error messages into one line, with a suggestion where the option is unknown."""

import difflib
import inspect
import re
from collections.abc import Sequence

from lightning.pytorch import Trainer

from lit_ft.cli.other_tools import OUR_NAMES
from lit_ft.common.errors import UsageError
from lit_ft.data.finetune import FineTuneData
from lit_ft.models.lora import LoRA
from lit_ft.modules.causal import CausalLM
from lit_ft.optim.options import Optim

# The default class behind each group of options. A mistyped option is compared with their arguments.
_OPTION_GROUPS = {"model": CausalLM, "data": FineTuneData, "trainer": Trainer, "model.lora": LoRA, "model.optim": Optim}
_FLAGS_THAT_MAY_CHOOSE_A_CLASS = {"-c", "--config", "--model", "--data", "--ckpt_path"}

# Each of the nested parsers that an error passes through adds its own key to the message, the outermost first.
_PARSER_KEY = re.compile(r'Parser key "([^"]+)"')
_UNKNOWN_OPTION = re.compile(
    r"(?:option|key) '([\w.+-]+)' is not (?:accepted|expected)"
    r"|not accept option '([\w.+-]+)'"
    r"|unrecognized arguments: (\S+)",
    re.IGNORECASE,
)
_LINE_PREFIX = re.compile(r'^(- )?(Parser key "[^"]+":)?')
# Lines that begin like this only list the types that were tried.
_NOISE = (
    "Does not validate",
    "Subtypes:",
    "Errors:",
    "Given value",
    "Expected a <class 'NoneType'>",
    "Problem with given",
)


def shorten_parser_error(message: str) -> str:
    """Return the option at fault and the cause, in place of the parser's tree of all the types that it tried."""
    message = message.replace("init_args.", "")  # the parser's own level between a class and its arguments
    keys = [key for key in dict.fromkeys(_PARSER_KEY.findall(message)) if key != "value"]

    if match := _UNKNOWN_OPTION.search(message):
        argument = next(group for group in match.groups() if group)
        name = argument.lstrip("-").partition("=")[0].removesuffix("+")
        return _unknown_option_message(".".join([*keys, name]))

    causes = _causes_in(message)
    return f"{'.'.join(keys)}: {causes}" if keys else causes


def refuse_unknown_flags(arguments: Sequence[str]) -> None:
    """Raise a `UsageError` for the first flag, such as `--model.use_peft`, that its group's default class lacks.

    It is called when the parser says that a flag lacks its value, which it says of a mistyped flag too. Nothing is
    checked if the command line may choose other classes, which have other arguments.
    """
    flags = [argument.partition("=")[0] for argument in arguments if argument.startswith("-")]
    if _FLAGS_THAT_MAY_CHOOSE_A_CLASS.intersection(flags):
        return

    for flag in flags:
        option = flag.lstrip("-").removesuffix("+")
        group, _, name = option.rpartition(".")
        if group in _OPTION_GROUPS and name not in inspect.signature(_OPTION_GROUPS[group]).parameters:
            raise UsageError(_unknown_option_message(option))


def _causes_in(message: str) -> str:
    """Return the distinct lines of a parser's error that say what is wrong, joined by semicolons."""
    causes = []
    for line in message.splitlines():
        cause = _LINE_PREFIX.sub("", line.strip()).strip()
        if cause and not cause.startswith(_NOISE) and cause not in causes:
            causes.append(cause)
    return re.sub(r"<class '([\w.]+)'>", r"\1", "; ".join(causes))


def _unknown_option_message(option: str) -> str:
    """Return the error for an unknown option, with our name for another tool's option or else the closest spelling."""
    name = option.rpartition(".")[2].replace("-", "_")
    if name in OUR_NAMES:
        return f"Unknown option {option}. Did you mean --{OUR_NAMES[name]}?"

    known_names = {argument for cls in _OPTION_GROUPS.values() for argument in inspect.signature(cls).parameters}
    if close_names := difflib.get_close_matches(name, known_names, n=1):
        return f"Unknown option {option}. Did you mean {close_names[0]}?"
    return f"Unknown option {option}. See `lit-ft fit --help`."
