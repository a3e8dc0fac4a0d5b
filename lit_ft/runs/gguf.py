"""Convert a Hugging Face folder to `model.gguf` with llama.cpp's own converter, and write a `Modelfile` for Ollama."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.options import as_list
from lit_ft.generation.sampler import Settings
from lit_ft.processing.chat import PROBE, Chat, start_ids

CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")
"""The GGUF types that the converter writes directly."""
QUANTIZER_TYPES = ("q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k")
"""The GGUF types that `llama-quantize` makes from the converter's output."""
_CONVERTER = "convert_hf_to_gguf.py"
# The sampling settings that leave a model's distribution as it is, by Ollama's names. The servers' defaults don't.
_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}
_GGUF_NAMES = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}


class Converter:
    """A function that adds `model.gguf` and a `Modelfile` to a Hugging Face folder.

    The constructor looks for llama.cpp's programs, so that a missing one is known before any weights load.

    Args:
        gguf_type: The type of the written weights, from `CONVERTER_TYPES` or `QUANTIZER_TYPES`.
        clone: A clone of llama.cpp. The default is `$LLAMA_CPP`. The `PATH` is searched after it.
    """

    def __init__(self, gguf_type: str, clone: Path | None) -> None:
        search_path = os.environ.get("PATH", "")
        if llama_cpp := clone or os.environ.get("LLAMA_CPP"):
            search_path = os.pathsep.join([str(llama_cpp), f"{llama_cpp}/build/bin", search_path])

        self._gguf_type = gguf_type
        self._script = shutil.which(_CONVERTER, os.R_OK, search_path)
        self._quantizer = shutil.which("llama-quantize", path=search_path)
        if self._script is None:
            raise UsageError(
                f"--gguf needs llama.cpp's {_CONVERTER}. Run `git clone https://github.com/ggml-org/llama.cpp` and "
                "`pip install sentencepiece`, and name the clone with --llama_cpp."
            )
        if gguf_type in QUANTIZER_TYPES and self._quantizer is None:
            raise UsageError(f"--gguf {gguf_type} needs llama.cpp's llama-quantize on the PATH. q8_0 does without it.")

    def __call__(self, folder: Path, trust_remote_code: bool) -> None:
        """Write `model.gguf` and a `Modelfile` into `folder`, from the model that it holds."""
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        generation_config = json.loads((folder / "generation_config.json").read_bytes())
        sampling = _sampling_settings(generation_config)

        gguf_file = folder / "model.gguf"
        with _end_of_turn_as_eos(folder, tokenizer):
            if self._gguf_type in CONVERTER_TYPES:
                self._convert(folder, gguf_file, self._gguf_type, sampling)
            else:
                unquantized = folder / "unquantized.gguf"
                self._convert(folder, unquantized, "bf16", sampling)
                _run_llama_cpp(self._quantizer, unquantized, gguf_file, self._gguf_type)
                unquantized.unlink()

        stop_ids = as_list(generation_config.get("eos_token_id"))
        (folder / "Modelfile").write_text(ollama_modelfile(tokenizer, stop_ids, generation_config), encoding="utf-8")

    def _convert(self, folder: Path, gguf_file: Path, gguf_type: str, sampling: Mapping[str, float]) -> None:
        """Run llama.cpp's converter on the model in `folder`, and have it store `sampling` as the server's defaults."""
        metadata = {f"general.sampling.{_GGUF_NAMES.get(name, name)}": value for name, value in sampling.items()}
        with TemporaryDirectory() as scratch:
            metadata_file = Path(scratch, "metadata.json")
            metadata_file.write_text(json.dumps(metadata), encoding="utf-8")
            # Without `--model-name` the model is named after the folder, which has a temporary name at this point.
            options = ("--outfile", gguf_file, "--outtype", gguf_type, "--model-name", "model")
            _run_llama_cpp(sys.executable, self._script, folder, *options, "--metadata", metadata_file)


def _sampling_settings(generation_config: Settings) -> dict[str, float]:
    """Return a generation config's sampling settings by Ollama's names. Greedy decoding is a temperature of 0."""
    chosen = {**generation_config, "repeat_penalty": generation_config.get("repetition_penalty")}
    if not generation_config.get("do_sample"):
        chosen["temperature"] = 0.0
    return {name: neutral if chosen.get(name) is None else chosen[name] for name, neutral in _NEUTRAL_SAMPLING.items()}


@contextmanager
def _end_of_turn_as_eos(folder: Path, tokenizer: PreTrainedTokenizerBase) -> Iterator[None]:
    """Make the token that ends a reply the EOS token of the tokenizer in `folder`, for the length of the block.

    llama.cpp stops only at EOS and at tokens whose names it knows, and reads no stop tokens from a generation config.
    """
    end_of_turn = Chat(tokenizer).end_of_turn if tokenizer.chat_template else None
    if end_of_turn in (None, tokenizer.eos_token):
        yield
        return

    config_file = folder / "tokenizer_config.json"
    template_files = [path for path in folder.rglob("*.jinja") if b"eos_token" in path.read_bytes()]
    originals = {path: path.read_bytes() for path in (config_file, *template_files)}
    config_file.write_text(
        json.dumps(json.loads(originals[config_file]) | {"eos_token": end_of_turn}), encoding="utf-8"
    )
    for path in template_files:  # they must go on writing the EOS token that they wrote in training
        path.write_bytes(f"{{%- set eos_token = {tokenizer.eos_token!r} %}}\n".encode() + originals[path])
    try:
        yield
    finally:
        for path, contents in originals.items():
            path.write_bytes(contents)


def _run_llama_cpp(*command: object) -> None:
    """Run one of llama.cpp's programs, and raise a `UsageError` with its last line of errors if it fails."""
    process = subprocess.run([str(argument) for argument in command], capture_output=True, text=True, errors="replace")
    if process.returncode:
        error_lines = process.stderr.strip().splitlines()
        cause = error_lines[-1] if error_lines else f"exit status {process.returncode}"
        raise UsageError(f"llama.cpp could not convert the model: {cause.rstrip('.')}. Nothing was written.")


def ollama_modelfile(tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], generation_config: Settings) -> str:
    """Return the text of an Ollama `Modelfile` that prompts, decodes and stops the model as it was scored.

    It always has a template, because Ollama would otherwise guess at one.
    """
    template = _go_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}"
    lines = ["FROM ./model.gguf", f'TEMPLATE """{template}"""']
    stops = [*tokenizer.convert_ids_to_tokens(stop_ids), *as_list(generation_config.get("stop_strings"))]
    for stop in stops:
        if '"' in stop or not stop.isprintable():  # it could end its line, and begin another instruction
            log.warning(f"The Modelfile leaves out the stop string {stop!r}. Send it as `stop` with each request.")
        else:
            lines.append(f'PARAMETER stop "{stop}"')
    lines += [f"PARAMETER {name} {value:g}" for name, value in _sampling_settings(generation_config).items()]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a Go template that writes the same text around a dialogue's messages as the tokenizer's chat template.

    A `Modelfile` takes no Jinja. So short dialogues are rendered with the marker `PROBE` as every message's content,
    and the text between the markers is copied.
    """
    chat = Chat(tokenizer)
    start_text = tokenizer.decode(start_ids(tokenizer))  # left out, because Ollama adds the start tokens itself

    def text_around(*roles: str) -> list[str]:
        """Return the text before, between and after the contents of messages with these roles, as Go literals."""
        messages = [{"role": role, "content": PROBE} for role in roles]
        rendered = chat.probe(messages, to_reply=True).removeprefix(start_text)
        return [_go_literal(text) for text in rendered.split(PROBE)]

    opening, after_question, after_reply, generation_prompt = text_around("user", "assistant", "user")
    around_system = text_around("system", "user")
    if len(around_system) == 3:  # the chat template wrote both messages, so it supports a system prompt
        with_system = around_system[0] + "{{ .System }}" + around_system[1]
        opening = "{{ if .System }}" + with_system + "{{ else }}" + opening + "{{ end }}"

    if_last_message = "{{ if eq (len (slice $.Messages $i)) 1 }}"
    question_end = if_last_message + generation_prompt + "{{ else }}" + after_question + "{{ end }}"
    return "".join(
        [
            opening,
            "{{ range $i, $_ := .Messages }}",
            '{{ if eq .Role "user" }}{{ .Content }}' + question_end,
            '{{ else if eq .Role "assistant" }}{{ .Content }}' + after_reply,
            "{{ end }}",
            "{{ end }}",
        ]
    )


def _go_literal(text: str) -> str:
    """Return a Go template action that writes `text`, with quotes escaped so that they can't end the template."""
    quoted = json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22")
    return "{{ " + quoted + " }}"
