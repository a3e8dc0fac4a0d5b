"""`lit-ft chat`: a dialogue with a model in the terminal, and optionally with a second model beside it."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from lightning.pytorch import Trainer
from transformers import PreTrainedTokenizerBase

from lit_ft.cli.parser import default_precision
from lit_ft.common.console import escape_control_characters, log, quiet
from lit_ft.common.errors import UsageError, as_usage_error
from lit_ft.generation.checks import check_can_generate
from lit_ft.generation.generate import generation_settings
from lit_ft.generation.sampler import Settings
from lit_ft.models.source import resolve_path
from lit_ft.modules.answering import answer
from lit_ft.modules.causal import CausalLM
from lit_ft.modules.multimodal import MultimodalLM
from lit_ft.processing.chat import Message

_HELP = "/reset forgets the dialogue, `/tool TEXT` gives a tool's result, and Ctrl-D ends it."
_TOOL_COMMAND = "/tool "
_INCOMPLETE_CHARACTER = "\ufffd"  # what a tokenizer decodes the first bytes of a character as


def main(command: str, options: list[str]) -> None:
    """Load the model that the command line names, and answer each line of the standard input.

    `command` is unused. The dispatcher passes the subcommand's name to every `main`.
    """
    arguments = _parser().parse_args(options)

    sampling = {"do_sample": True, "temperature": arguments.temperature} if arguments.temperature else {}
    settings = generation_settings({"max_new_tokens": arguments.max_new_tokens, **sampling})
    check_can_generate(settings)

    columns = {"system": arguments.system, "tools": arguments.tools and _read_tools(arguments.tools)}
    columns = {name: value for name, value in columns.items() if value}
    if arguments.raw_prompts and columns:
        raise UsageError("--system and --tools need the chat template. Remove them, or --raw_prompts.")

    with quiet():
        _talk(_load_speakers(arguments), _ReplyOptions(settings, columns, arguments.raw_prompts))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lit-ft chat", description=f"Talk to a model, one message a line. {_HELP}")
    parser.add_argument("model", help="A Hub id, or the folder of a model, an adapter or a run.")
    parser.add_argument("--system", help="The system prompt.")
    parser.add_argument("--tools", type=Path, metavar="FILE", help="A JSON list of tools.")
    parser.add_argument(
        "--compare", nargs="?", const="", metavar="MODEL", help="Show the starting model's answers too, or this one's."
    )
    parser.add_argument("--raw_prompts", action="store_true", help="For a model that was trained with that option.")
    parser.add_argument("--max_new_tokens", type=int, default=1024)
    parser.add_argument("--temperature", type=float, default=0.0, help="At 0, it takes the likeliest token.")
    parser.add_argument(
        "--quantize",
        choices=["nf4", "int8", "none"],
        help="Hold the weights in 4 or 8 bits. By default, an adapter's base is held as it was in training.",
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the model.")
    parser.add_argument("--allow_pickle", action="store_true", help="Read weights that are not safetensors.")
    return parser


@dataclass
class _ReplyOptions:
    """What the command line says about every reply.

    Attributes:
        settings: The generation settings.
        columns: What goes with the messages in the row that is answered: any `system` prompt and `tools`.
        raw_prompts: Whether a message is given to the model as it is, without the chat template.
    """

    settings: Settings
    columns: dict[str, object]
    raw_prompts: bool


@dataclass
class _Speaker:
    """A model and its own history of the dialogue.

    Attributes:
        label: What is printed before each of its replies.
        module: The model.
        mode: Returns the context in which it replies, such as one that switches its adapter off.
        history: The messages so far.
    """

    label: str
    module: CausalLM
    mode: Callable[[], AbstractContextManager[object]] = nullcontext
    history: list[Message] = field(default_factory=list)

    def reply(self, message: Message, options: _ReplyOptions) -> None:
        """Print the model's reply to the message as it is generated, and add both to the history."""
        # A model without a chat template was trained on plain prompts, so it is shown only the latest message.
        is_chat = (self.module.tokenizer.chat_template or options.columns) and not options.raw_prompts
        row = {"messages": [*self.history, message], **options.columns} if is_chat else {"prompt": message["content"]}

        print(self.label, end="", flush=True)
        printer = _TokenPrinter(self.module.tokenizer)
        with self.mode():
            [prediction] = answer(self.module, [row], options.settings, 1, options.raw_prompts, on_token=printer.add)
        printer.finish()
        if prediction.finish_reason == "length":
            log.warning("The answer ran out of tokens. Raise --max_new_tokens, or /reset a long dialogue.")

        reply: Message = {"role": "assistant", "content": prediction.answer}
        if prediction.tool_calls:
            reply["tool_calls"] = [{"type": "function", "function": call} for call in prediction.tool_calls]
        self.history += [message, reply]


class _TokenPrinter:
    """Prints the text of a reply as its tokens arrive."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._token_ids: list[int] = []
        self._printed_characters = 0

    def add(self, token: int) -> None:
        """Print the text that the token adds. A character that takes several tokens waits for its last one."""
        self._token_ids.append(token)
        self._print_new(self._text().rstrip(_INCOMPLETE_CHARACTER))

    def finish(self) -> None:
        """Print whatever has been held back, and end the line."""
        self._print_new(self._text())
        print(flush=True)

    def _text(self) -> str:
        return self._tokenizer.decode(self._token_ids, clean_up_tokenization_spaces=False).lstrip()

    def _print_new(self, text: str) -> None:
        """Print the end of the reply's `text` that has not been printed yet."""
        print(escape_control_characters(text[self._printed_characters :]), end="", flush=True)
        self._printed_characters = max(self._printed_characters, len(text))


def _load_speakers(arguments: argparse.Namespace) -> list[_Speaker]:
    """Return the model to talk to, and after it the one that `--compare` asks for, if any."""
    module = _new_module(arguments.model, arguments)
    if arguments.compare is None:
        return [_Speaker("", _load_weights(module, arguments))]

    other_name = arguments.compare or _starting_model(module)
    speaker = _Speaker("[this model] ", _load_weights(module, arguments))
    other_label = f"[{escape_control_characters(arguments.compare) or 'at the start'}] "

    source = module.spec.source
    if source.adapter is not None and resolve_path(other_name) == source.base[0]:
        # An adapter's base needs no second copy of the weights.
        return [speaker, _Speaker(other_label, module, module.model.disable_adapter)]
    return [speaker, _Speaker(other_label, _load_weights(_new_module(other_name, arguments), arguments))]


def _new_module(name: str, arguments: argparse.Namespace) -> CausalLM:
    """Return a module, not yet loaded, for a Hub id or a folder. It is multimodal if the folder has a processor."""
    module_class = MultimodalLM if Path(resolve_path(name), "processor_config.json").is_file() else CausalLM
    return module_class(
        name,
        quantize=None if arguments.quantize == "none" else arguments.quantize,
        trust_remote_code=arguments.trust_remote_code,
        allow_pickle=arguments.allow_pickle,
    )


def _load_weights(module: CausalLM, arguments: argparse.Namespace) -> CausalLM:
    """Load the module's weights for one device, as `lit-ft predict` would, and return the module."""
    module.trainer = Trainer(devices=1, precision=default_precision("auto"), barebones=True)  # type: ignore[arg-type]
    module.never_train(restore_quantization=arguments.quantize is None)
    module.setup("predict")
    module.configure_model()
    return module


def _starting_model(module: CausalLM) -> str:
    """Return the name of the model that this one was trained from, for a `--compare` that names no model.

    It is read from the `config.yaml` of the run that exported this model, or else it is the adapter's base model.
    """
    source = module.spec.source
    with suppress(OSError, KeyError, TypeError, yaml.YAMLError):
        config = yaml.safe_load((Path(source.name).parent / "config.yaml").read_bytes())
        if Path(source.name).name == "model" and (start := config["model"]["init_args"]["pretrained"]):
            return start

    if source.adapter is None:
        raise UsageError(f"{source.name} doesn't say what it started from. Name that, as in --compare MODEL.")
    return source.base[0]


def _read_tools(path: Path) -> list[object]:
    with as_usage_error(f"--tools: can't read {path}"):
        tools = json.loads(path.read_bytes())
    if not isinstance(tools, list):
        raise UsageError(f"--tools: {path} must hold a JSON list.")
    return tools


def _talk(speakers: list[_Speaker], options: _ReplyOptions) -> None:
    """Have every speaker reply to each line of the standard input, until it ends."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        print(_HELP, file=sys.stderr)

    with suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input("> " if is_interactive else "").strip()
            if not line:
                continue

            for speaker in speakers:
                if line == "/reset":
                    speaker.history.clear()
                    continue
                try:
                    speaker.reply(_message_of(line), options)
                except UsageError as error:
                    if not is_interactive:
                        raise
                    log.warning(f"error: {error}")


def _message_of(line: str) -> Message:
    """Return a line of input as a tool's result if it starts with `/tool`, or else as the user's message."""
    if line.startswith(_TOOL_COMMAND):
        return {"role": "tool", "content": line.removeprefix(_TOOL_COMMAND)}
    return {"role": "user", "content": line}
