"""`lit-ft chat`."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import Trainer
from torch import Tensor
from transformers import StoppingCriteria

from lit_ft.cli.parser import default_precision
from lit_ft.common.console import log, printable, quiet
from lit_ft.common.errors import UsageError, as_usage_error
from lit_ft.generation.generate import generation_settings
from lit_ft.models.source import resolve_path
from lit_ft.modules.answering import answer
from lit_ft.modules.causal import CausalLM
from lit_ft.modules.multimodal import MultimodalLM
from lit_ft.processing.chat import Chat, Message

_HELP = "/reset forgets the dialogue, `/tool TEXT` gives a tool's result, and Ctrl-D ends it."


def main(command: str, options: list[str]) -> None:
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
    parser.add_argument("--quantize", choices=["nf4", "int8"], help="Hold the weights in 4 or 8 bits.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the model.")
    parser.add_argument("--allow_pickle", action="store_true", help="Read weights that are not safetensors.")
    given = parser.parse_args(options)
    sampling = {"do_sample": True, "temperature": given.temperature} if given.temperature else {}
    settings = generation_settings({"max_new_tokens": given.max_new_tokens, **sampling})
    context = {"system": given.system, "tools": given.tools and _read_tools(given.tools)}
    if given.raw_prompts and any(context.values()):
        raise UsageError("--system and --tools need the chat template. Remove them, or --raw_prompts.")
    with quiet():
        _talk(
            [replace(one, raw_prompts=given.raw_prompts) for one in _speakers(given)],
            {name: value for name, value in context.items() if value},
            settings,
        )


@dataclass
class _Speaker:
    """A model and its own history."""

    label: str
    module: CausalLM
    mode: Callable[[], AbstractContextManager[Any]] = nullcontext
    raw_prompts: bool = False
    history: list[Message] = field(default_factory=list)

    def reply(self, message: Message, context: dict[str, Any], settings: dict[str, Any]) -> None:
        # A model without a template was trained on plain prompts, and so has no history.
        is_chat = (self.module.tokenizer.chat_template or context) and not self.raw_prompts
        row = {"messages": [*self.history, message], **context} if is_chat else {"prompt": message["content"]}
        print(self.label, end="", flush=True)
        with self.mode():
            stream = _Stream(self.module)
            [found] = answer(self.module, [row], {**settings, "stopping_criteria": [stream]}, 1, self.raw_prompts)
        stream.show(found.token_ids, is_last=True)
        print(flush=True)
        if found.finish_reason == "length":
            log.warning("The answer ran out of tokens. Raise --max_new_tokens, or /reset a long dialogue.")
        calls = [{"type": "function", "function": call} for call in found.tool_calls]
        self.history += [
            message,
            {"role": "assistant", "content": found.answer, **({"tool_calls": calls} if calls else {})},
        ]


class _Stream(StoppingCriteria):
    """Prints the text as it grows. Every way of decoding asks its criteria after each token."""

    def __init__(self, module: CausalLM) -> None:
        self._tokenizer, self._stops = module.tokenizer, Chat(module.tokenizer).stop_ids(module.engine.network.model)
        self._ids: list[int] = []
        self._shown = 0

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        if (token := int(input_ids[0, -1])) not in self._stops:
            self._ids.append(token)
            self.show(self._ids)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    def show(self, ids: list[int], is_last: bool = False) -> None:
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False).lstrip()
        text = text if is_last else text.rstrip("\ufffd")  # a character may take several tokens
        print(printable(text[self._shown :]), end="", flush=True)
        self._shown = max(self._shown, len(text))


def _speakers(given: argparse.Namespace) -> Iterator[_Speaker]:
    def made(name: str) -> CausalLM:
        kind = MultimodalLM if Path(resolve_path(name), "processor_config.json").is_file() else CausalLM
        return kind(name, **{key: getattr(given, key) for key in ("quantize", "trust_remote_code", "allow_pickle")})

    def loaded(module: CausalLM) -> CausalLM:
        module.trainer = Trainer(devices=1, precision=default_precision("auto"), barebones=True)  # type: ignore[arg-type]
        module.builder.never_train()
        module.setup("predict")
        module.configure_model()
        return module

    module = made(given.model)
    if given.compare is None:
        yield _Speaker("", loaded(module))
        return
    source, other = module.builder.source, given.compare or _starting_model(module)
    yield _Speaker("[this model] ", loaded(module))
    label = f"[{printable(given.compare) or 'at the start'}] "
    if source.adapter is not None and resolve_path(other) == source.base[0]:  # it needs no second copy of the weights
        yield _Speaker(label, module, module.model.disable_adapter)
    else:
        yield _Speaker(label, loaded(made(other)))


def _starting_model(module: CausalLM) -> str:
    source = module.builder.source
    with suppress(OSError, KeyError, TypeError, yaml.YAMLError):
        config = yaml.safe_load((Path(source.name).parent / "config.yaml").read_bytes())
        if Path(source.name).name == "model" and (start := config["model"]["init_args"]["pretrained"]):
            return start
    if source.adapter is None:
        raise UsageError(f"{source.name} doesn't say what it started from. Name that, as in --compare MODEL.")
    return source.base[0]


def _read_tools(path: Path) -> list[Any]:
    with as_usage_error(f"--tools: can't read {path}"):
        tools = json.loads(path.read_bytes())
    if not isinstance(tools, list):
        raise UsageError(f"--tools: {path} must hold a JSON list.")
    return tools


def _talk(speakers: list[_Speaker], context: dict[str, Any], settings: dict[str, Any]) -> None:
    if is_typed := sys.stdin.isatty():
        print(_HELP, file=sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input("> " * is_typed).strip()
            role, text = ("tool", line[6:]) if line.startswith("/tool ") else ("user", line)
            for speaker in speakers if line else ():
                if line == "/reset":
                    speaker.history.clear()
                    continue
                try:
                    speaker.reply({"role": role, "content": text}, context, settings)
                except UsageError as error:
                    if not is_typed:
                        raise
                    log.warning(f"error: {error}")
