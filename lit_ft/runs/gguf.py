"""Convert a Hugging Face folder to `model.gguf` with llama.cpp's own converter, and write a `Modelfile` for Ollama."""

import json
import mmap
import os
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.generation.sampler import Settings
from lit_ft.processing.chat import QUESTION, Chat, start_ids
from lit_ft.runs.modelfile import ollama_modelfile, sampling_parameters

CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")
"""The GGUF types that the converter writes directly."""
QUANTIZER_TYPES = ("q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k")
"""The GGUF types that `llama-quantize` makes from the converter's output."""
_CONVERTER = "convert_hf_to_gguf.py"
# The names of sampling settings in a GGUF file, where they aren't Ollama's.
_GGUF_NAMES = {"temperature": "temp", "repeat_penalty": "penalty_repeat", "repeat_last_n": "penalty_last_n"}
# The settings of a generation config that change an answer, and for which llama.cpp reads nothing from a GGUF file.
_UNSTORED_SETTINGS = (
    "max_new_tokens",
    "min_new_tokens",
    "min_length",
    "stop_strings",
    "num_beams",
    "typical_p",
    "top_h",
    "epsilon_cutoff",
    "eta_cutoff",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "exponential_decay_length_penalty",
    "guidance_scale",
    "bad_words_ids",
    "sequence_bias",
    "suppress_tokens",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
)
# llama.cpp fails to load a model that has Phi-3's name and lacks one of these tokens.
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_GGUF_BOOL = struct.pack("<I", 7)  # the type's code, which comes between a key and its value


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

    def __call__(self, folder: Path, is_chat: bool, trust_remote_code: bool) -> None:
        """Write `model.gguf` and a `Modelfile` into `folder`, from the model that it holds.

        `is_chat` says whether the model's training rows were rendered with its chat template.
        """
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        generation_config = json.loads((folder / "generation_config.json").read_bytes())

        gguf_file = folder / "model.gguf"
        needs_quantizer = self._gguf_type in QUANTIZER_TYPES
        converted = folder / "unquantized.gguf" if needs_quantizer else gguf_file
        converted_type = "bf16" if needs_quantizer else self._gguf_type
        with _tokenizer_for_chat(folder, tokenizer) if is_chat else nullcontext():
            self._convert(folder, converted, converted_type, _model_name(tokenizer), generation_config)
        _check_lm_head(folder, converted)
        if is_chat and not _template_writes_start_tokens(tokenizer):
            _stop_adding_bos(converted)
        if needs_quantizer:
            _run_llama_cpp(self._quantizer, converted, gguf_file, self._gguf_type)
            converted.unlink()

        (folder / "Modelfile").write_text(ollama_modelfile(tokenizer, generation_config), encoding="utf-8")
        if unstored := [name for name in _UNSTORED_SETTINGS if generation_config.get(name)]:
            log.warning(
                f"The model was scored with {', '.join(unstored)}, which a GGUF file can't hold. "
                "For the same answers, send the server's equivalent with each request."
            )

    def _convert(self, folder: Path, gguf_file: Path, gguf_type: str, name: str, generation_config: Settings) -> None:
        """Run llama.cpp's converter on the model in `folder`, and have it store the server's sampling defaults."""
        sampling = sampling_parameters(generation_config)
        metadata = {f"general.sampling.{_GGUF_NAMES.get(key, key)}": value for key, value in sampling.items()}
        with TemporaryDirectory() as scratch:
            metadata_file = Path(scratch, "metadata.json")
            metadata_file.write_text(json.dumps(metadata), encoding="utf-8")
            options = ("--outfile", gguf_file, "--outtype", gguf_type, "--model-name", name)
            _run_llama_cpp(sys.executable, self._script, folder, *options, "--metadata", metadata_file)


def _model_name(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the model's name in the GGUF file. The converter would take the folder's, which is a temporary one.

    A GGUF file can't say that special tokens take the white space after them. llama.cpp goes by the name for that.
    """
    strips_after_tokens = any(token.rstrip for token in tokenizer.added_tokens_decoder.values())
    return "phi3" if strips_after_tokens and tokenizer.get_vocab().keys() >= _PHI3_TOKENS else "model"


@contextmanager
def _tokenizer_for_chat(folder: Path, tokenizer: PreTrainedTokenizerBase) -> Iterator[None]:
    """Change the tokenizer's files in `folder` for the length of the block, so that llama.cpp chats as in training."""
    config_file = folder / "tokenizer_config.json"
    template_files = [path for path in folder.rglob("*.jinja") if b"eos_token" in path.read_bytes()]
    originals = {path: path.read_bytes() for path in (config_file, *template_files)}
    config = json.loads(originals[config_file])

    # llama.cpp stops only at EOS and at tokens whose names it knows, and reads no stop tokens from a generation config.
    end_of_turn = Chat(tokenizer).end_of_turn
    if end_of_turn not in (None, tokenizer.eos_token):
        config["eos_token"] = end_of_turn
        for path in template_files:  # they must go on writing the EOS token that they wrote in training
            path.write_bytes(f"{{%- set eos_token = {tokenizer.eos_token!r} %}}\n".encode() + originals[path])
    if _prefix_space_is_unused(tokenizer):
        config["add_prefix_space"] = False
    config_file.write_text(json.dumps(config), encoding="utf-8")

    try:
        yield
    finally:
        for path, contents in originals.items():
            path.write_bytes(contents)


def _prefix_space_is_unused(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer puts SentencePiece's space before a plain text, but nowhere in a chat prompt.

    Most tokenizers like Llama 2's put none after a special token. llama.cpp does, unless it is told to put none at all.
    """
    chat = Chat(tokenizer)
    first_token = tokenizer.tokenize(chat.render([QUESTION], to_reply=True))[0]
    if first_token not in chat.special_tokens:
        return False
    alone, after_token = tokenizer.tokenize("a"), tokenizer.tokenize(f"{first_token}a")[1:]
    return alone[0].startswith("▁") and alone != after_token


def _template_writes_start_tokens(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether a chat prompt begins with all the tokens that the tokenizer puts before a plain text."""
    prompt = Chat(tokenizer).render([QUESTION], to_reply=True)
    return prompt.startswith(tokenizer.decode(start_ids(tokenizer)))


def _stop_adding_bos(gguf_file: Path) -> None:
    """Keep servers from putting a BOS token before each prompt. Unlike transformers, they do so for chat prompts too.

    The converter can't be told to, since it recognizes a tokenizer by the ids that it gives a text, BOS included.
    """
    key = _gguf_string("tokenizer.ggml.add_bos_token") + _GGUF_BOOL
    with gguf_file.open("r+b") as file, mmap.mmap(file.fileno(), 0) as contents:
        if (position := contents.find(key)) >= 0:
            contents[position + len(key)] = False


def _check_lm_head(folder: Path, gguf_file: Path) -> None:
    """Refuse a GGUF file that lacks an untied LM head. For Gemma 2, the converter drops one without a word."""
    config = json.loads((folder / "config.json").read_bytes())
    if (config.get("text_config") or config).get("tie_word_embeddings", True):
        return
    with gguf_file.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        if contents.find(_gguf_string("output.weight")) < 0:
            raise UsageError(
                "llama.cpp ties this architecture's LM head to its embedding matrix, and in this model they differ. "
                "Leave out --gguf, or train with neither in lora.target_modules or lora.modules_to_save."
            )


def _gguf_string(text: str) -> bytes:
    """Return the bytes of a key or a tensor's name in a GGUF file, which begin with its length."""
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _run_llama_cpp(*command: object) -> None:
    """Run one of llama.cpp's programs, and raise a `UsageError` with its last line of errors if it fails."""
    process = subprocess.run([str(argument) for argument in command], capture_output=True, text=True, errors="replace")
    if process.returncode:
        error_lines = process.stderr.strip().splitlines()
        cause = error_lines[-1] if error_lines else f"exit status {process.returncode}"
        raise UsageError(f"llama.cpp could not convert the model: {cause.rstrip('.')}. Nothing was written.")
