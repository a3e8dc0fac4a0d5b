"""Turns jsonargparse's error messages into one line, with a suggestion where the option is unknown."""

import difflib
import inspect
import re
from collections.abc import Sequence

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

import lit_ft
from lit_ft.cli.other_tools import OUR_NAMES
from lit_ft.common.errors import UsageError, first_line
from lit_ft.data.finetune import FineTuneData
from lit_ft.models.lora import LoRA
from lit_ft.modules.causal import CausalLM
from lit_ft.objectives.objective import Objective
from lit_ft.optim.options import Optim

# The default class behind each group of options. A mistyped option is compared with their arguments.
_OPTION_GROUPS = {"model": CausalLM, "data": FineTuneData, "trainer": Trainer, "model.lora": LoRA, "model.optim": Optim}
# The base class of each option that takes one of lit-ft's classes by its short name.
_BASE_CLASSES = {
    "model": LightningModule,
    "data": LightningDataModule,
    "model.objective": Objective,
    "trainer.callbacks": Callback,
}
_FLAGS_THAT_MAY_CHOOSE_A_CLASS = {"-c", "--config", "--model", "--data", "--ckpt_path"}

# Each of the nested parsers that an error passes through adds its own key to the message, the outermost first.
_PARSER_KEY = re.compile(r'Parser key "([^"]+)"')
_UNKNOWN_OPTION = re.compile(
    r"(?:option|key) '([\w.+-]+)' is not (?:accepted|expected)"
    r"|not accept option '([\w.+-]+)'"
    r"|unrecognized arguments: (\S+)",
    re.IGNORECASE,
)
_UNKNOWN_CLASS = re.compile(r"Expected a dot import path string: (\w+)")
_LINE_PREFIX = re.compile(r'^(- )?(Parser key "[^"]+":)?')
# Lines that begin like this only list the types that were tried.
_NOISE = (
    "Does not validate",
    "Subtypes:",
    "Errors:",
    "Given value",
    "Expected a <class 'NoneType'>",
    "Problem with given",
    "Subclass types expect",
    "a class path (str)",
    "a dict with",
)
# These say only that a value is not of one of a union's types, so any other cause says more.
_WRONG_TYPE = ("Expected a <class", "Expected a collections", "Expected an iterable", "Not a valid subclass")


def shorten_parser_error(message: str) -> str:
    """Return the option at fault and the cause, in place of the parser's tree of all the types that it tried."""
    message = message.replace("init_args.", "")  # the parser's own level between a class and its arguments
    keys = [key for key in dict.fromkeys(_PARSER_KEY.findall(message)) if key != "value"]

    if match := _UNKNOWN_OPTION.search(message):
        argument = next(group for group in match.groups() if group)
        name = argument.lstrip("-").partition("=")[0].removesuffix("+")
        if "class_path 'lit_ft.Objective'" in message:  # the base class, which stands in while none is chosen
            choices = ", ".join(_our_subclasses(Objective))
            return f"model.objective.{name} needs an objective. Put --model.objective before it, with one of {choices}."
        return _unknown_option_message(".".join([*keys, name]))

    option = ".".join(keys)
    if (match := _UNKNOWN_CLASS.search(message)) and option in _BASE_CLASSES:
        return _unknown_class_message(option, match[1])

    causes = _causes_in(message)
    return f"{option}: {causes}" if keys else causes


def describe_failed_build(error: Exception) -> str:
    """Return what a constructor raised, which for an option of several types the parser hides among their errors."""
    message = str(error)
    if not message.startswith("Does not validate"):
        return f"{first_line(error)}."

    _, _, value = message.rpartition("Given value:")
    class_names = re.findall(r"class_path='(?:[\w.]+\.)?(\w+)'", value)
    return f"Can't build {' or '.join(class_names) or 'an option'}: {_causes_in(message).rstrip('.')}."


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
    causes = [cause for cause in causes if not cause.startswith(_WRONG_TYPE)] or causes
    return re.sub(r"<class '([\w.]+)'>", r"\1", "; ".join(causes))


def _our_subclasses(base: type) -> list[str]:
    """Return the names of the public classes that derive from `base`."""
    public = {name: getattr(lit_ft, name) for name in lit_ft.__all__}
    return [name for name, cls in public.items() if isinstance(cls, type) and issubclass(cls, base) and cls is not base]


def _unknown_class_message(option: str, name: str) -> str:
    """Return the error for a class's short name that the parser doesn't know, with lit-ft's classes for the option."""
    choices = _our_subclasses(_BASE_CLASSES[option])
    close_names = difflib.get_close_matches(name.lower(), [choice.lower() for choice in choices], n=1)
    hint = "".join(f" Did you mean {choice}?" for choice in choices if choice.lower() in close_names)
    return f"{option}: {name!r} is not one of {', '.join(choices)}, or another class's import path.{hint}"


def _first_unknown_name(option: str) -> str:
    """Return the part of a dotted option that is wrong, which is a group's name in `model.lorra.r`."""
    names = option.split(".")
    for index, name in enumerate(names):
        group = _OPTION_GROUPS.get(".".join(names[:index]))
        if group is not None and name not in inspect.signature(group).parameters:
            return name
    return names[-1]


def _unknown_option_message(option: str) -> str:
    """Return the error for an unknown option, with our name for another tool's option or else the closest spelling."""
    name = _first_unknown_name(option).replace("-", "_")
    if OUR_NAMES.get(name, option) != option:
        return f"Unknown option {option}. Did you mean --{OUR_NAMES[name]}?"

    known_names = {argument for cls in _OPTION_GROUPS.values() for argument in inspect.signature(cls).parameters}
    if close_names := difflib.get_close_matches(name, known_names - {name}, n=1):
        return f"Unknown option {option}. Did you mean {close_names[0]}?"
    return f"Unknown option {option}. See `lit-ft fit --help`."
