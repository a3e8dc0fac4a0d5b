"""A Hugging Face folder as `model.gguf`, by llama.cpp's own converter, and a `Modelfile` for Ollama."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lit_ft.common.errors import UsageError
from lit_ft.common.options import listed
from lit_ft.processing.chat import PROBE, Chat, start_ids

CONVERTED = ("f32", "f16", "bf16", "q8_0")
QUANTIZED = ("q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k")
"""Types that `llama-quantize` makes from the converter's output."""
_CONVERTER = "convert_hf_to_gguf.py"


class Converter:
    """Finds the programs at once, so that a missing one is known before any weights load."""

    def __init__(self, kind: str, clone: Path | None) -> None:
        homes = [str(home) for home in (clone or os.environ.get("LLAMA_CPP"),) if home]
        path = os.pathsep.join([*homes, *(f"{home}/build/bin" for home in homes), os.environ.get("PATH", "")])
        self._kind, self._script = kind, shutil.which(_CONVERTER, os.R_OK, path)
        self._quantizer = shutil.which("llama-quantize", path=path)
        if self._script is None:
            raise UsageError(
                f"--gguf needs llama.cpp's {_CONVERTER}. Run `git clone https://github.com/ggml-org/llama.cpp` and "
                "`pip install sentencepiece`, and name the clone with --llama_cpp."
            )
        if kind in QUANTIZED and self._quantizer is None:
            raise UsageError(f"--gguf {kind} needs llama.cpp's llama-quantize on the PATH. q8_0 does without it.")

    def __call__(self, folder: Path, trust_remote_code: bool) -> None:
        result, is_direct = folder / "model.gguf", self._kind in CONVERTED
        first, kind = (result, self._kind) if is_direct else (folder / "unquantized.gguf", "bf16")
        # Its name would otherwise be that of the folder, which is a draft.
        _run(sys.executable, self._script, folder, "--outfile", first, "--outtype", kind, "--model-name", "model")
        if not is_direct:
            _run(self._quantizer, first, result, self._kind)
            first.unlink()
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        stops = listed(json.loads((folder / "generation_config.json").read_bytes()).get("eos_token_id"))
        (folder / "Modelfile").write_text(modelfile(tokenizer, stops), encoding="utf-8")


def _run(*command: object) -> None:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
        raise UsageError(f"llama.cpp could not convert the model: {cause[0].rstrip('.')}. Nothing was written.")


def modelfile(tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> str:
    """Without a template of its own, Ollama would guess at one."""
    template = _go_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}"
    stops = [f'PARAMETER stop "{token}"' for token in tokenizer.convert_ids_to_tokens(stop_ids)]
    # Its default penalty would work against the repeated tokens of JSON and code.
    return "\n".join(["FROM ./model.gguf", f'TEMPLATE """{template}"""', *stops, "PARAMETER repeat_penalty 1"]) + "\n"


def _go_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Ollama reads no Jinja. This one writes what the model's writes around the messages of a dialogue."""
    chat, start = Chat(tokenizer), tokenizer.decode(start_ids(tokenizer))  # Ollama adds that itself

    def around(*roles: str) -> list[str]:
        text = chat.probe([{"role": role, "content": PROBE} for role in roles], to_reply=True).removeprefix(start)
        literals = (json.dumps(part, ensure_ascii=False).replace('\\"', "\\x22") for part in text.split(PROBE))
        return ["{{ " + literal + " }}" for literal in literals]

    opening, after_question, after_reply, cue = around("user", "assistant", "user")
    if len(system := around("system", "user")) == 3:
        opening = "".join(
            ["{{ if .System }}", system[0], "{{ .System }}", system[1], "{{ else }}", opening, "{{ end }}"]
        )
    is_last = "{{ if eq (len (slice $.Messages $i)) 1 }}"
    question = ['{{ if eq .Role "user" }}{{ .Content }}', is_last, cue, "{{ else }}", after_question, "{{ end }}"]
    reply = ['{{ else if eq .Role "assistant" }}{{ .Content }}', after_reply, "{{ end }}"]
    return "".join([opening, "{{ range $i, $_ := .Messages }}", *question, *reply, "{{ end }}"])
