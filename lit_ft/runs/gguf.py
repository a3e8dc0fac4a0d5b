"""Convert a Hugging Face folder to `model.gguf` with llama.cpp's own converter, and write a `Modelfile` for Ollama."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lit_ft.common.errors import UsageError
from lit_ft.common.options import as_list
from lit_ft.processing.chat import PROBE, Chat, start_ids

CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")
"""The GGUF types that the converter writes directly."""
QUANTIZER_TYPES = ("q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k")
"""The GGUF types that `llama-quantize` makes from the converter's output."""
_CONVERTER = "convert_hf_to_gguf.py"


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
        gguf_file = folder / "model.gguf"
        if self._gguf_type in CONVERTER_TYPES:
            self._convert(folder, gguf_file, self._gguf_type)
        else:
            unquantized = folder / "unquantized.gguf"
            self._convert(folder, unquantized, "bf16")
            _run_llama_cpp(self._quantizer, unquantized, gguf_file, self._gguf_type)
            unquantized.unlink()

        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        generation_config = json.loads((folder / "generation_config.json").read_bytes())
        stop_ids = as_list(generation_config.get("eos_token_id"))
        (folder / "Modelfile").write_text(ollama_modelfile(tokenizer, stop_ids), encoding="utf-8")

    def _convert(self, folder: Path, gguf_file: Path, gguf_type: str) -> None:
        """Run llama.cpp's converter on the model in `folder`."""
        # Without `--model-name` the model is named after the folder, which has a temporary name at this point.
        options = ("--outfile", gguf_file, "--outtype", gguf_type, "--model-name", "model")
        _run_llama_cpp(sys.executable, self._script, folder, *options)


def _run_llama_cpp(*command: object) -> None:
    """Run one of llama.cpp's programs, and raise a `UsageError` with its last line of errors if it fails."""
    process = subprocess.run([str(argument) for argument in command], capture_output=True, text=True, errors="replace")
    if process.returncode:
        error_lines = process.stderr.strip().splitlines()
        cause = error_lines[-1] if error_lines else f"exit status {process.returncode}"
        raise UsageError(f"llama.cpp could not convert the model: {cause.rstrip('.')}. Nothing was written.")


def ollama_modelfile(tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> str:
    """Return the text of an Ollama `Modelfile` that prompts and stops the model as it was trained.

    It always has a template, because Ollama would otherwise guess at one.
    """
    template = _go_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}"
    lines = ["FROM ./model.gguf", f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop "{token}"' for token in tokenizer.convert_ids_to_tokens(stop_ids)]
    # Ollama's default penalty would work against the repeated tokens of JSON and code.
    lines.append("PARAMETER repeat_penalty 1")
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a Go template that writes the same text around a dialogue's messages as the tokenizer's chat template.

    Ollama reads no Jinja. So short dialogues are rendered with the marker `PROBE` as every message's content, and the
    text between the markers is copied.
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
