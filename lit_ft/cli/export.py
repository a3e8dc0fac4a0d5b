"""`lit-ft export` turns a checkpoint into a Hugging Face folder, and can convert that to GGUF or push it to the Hub."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import HfApi

from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import atomic, write_lock
from lit_ft.common.remote import local_path
from lit_ft.models.multimodal_export import PROCESSOR_FILES
from lit_ft.reporting import sequence_file
from lit_ft.runs import gguf
from lit_ft.runs.export import find_checkpoint, write_export

DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}
# The files that decide what a repository loads as. A push deletes those of them that it doesn't replace.
_MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors*",
    "model-*-of-*.safetensors",
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    "adapter_config.json",
    "adapter_model.*",
    "tokenizer.*",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
    *PROCESSOR_FILES,
    "model.gguf",
    "Modelfile",
]


def main(command: str, options: list[str]) -> None:
    """Export the checkpoint that the command line names, and push the folder if `--push` is given.

    `command` is unused. The dispatcher passes the subcommand's name to every `main`.
    """
    args = _build_parser().parse_args(options)
    args.checkpoint = local_path(args.checkpoint, "checkpoint")
    _check_arguments(args)

    checkpoint_path = find_checkpoint(args.checkpoint, args.ckpt_path)
    _write_folder(checkpoint_path, args)
    log.info(f"Exported {checkpoint_path} to {args.folder}")

    if args.push:
        _push_to_hub(args.folder, args.push, private=not args.public)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lit-ft export", description="Turn a checkpoint into a Hugging Face folder.")
    parser.add_argument("checkpoint", help="A checkpoint's path or URL, or a run's folder for its result.")
    parser.add_argument("folder", type=Path, help="The folder to write. It must be new or empty.")
    parser.add_argument(
        "--ckpt_path", choices=["best", "last"], help="Export this checkpoint of the run, not its result."
    )
    parser.add_argument("--merge", action="store_true", help="Add the adapter into the base model.")
    parser.add_argument("--blend", type=float, metavar="X", help="Write the starting weights plus X times the change.")
    parser.add_argument(
        "--gguf",
        type=str.lower,
        choices=[*gguf.CONVERTER_TYPES, *gguf.QUANTIZER_TYPES],
        metavar="TYPE",
        help="Also write model.gguf, as q8_0, q4_k_m, bf16 or another type, and a Modelfile. It merges an adapter.",
    )
    parser.add_argument(
        "--llama_cpp", type=Path, metavar="DIR", help="A clone of llama.cpp. The default is $LLAMA_CPP."
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="Of the written weights.")
    parser.add_argument("--pretrained", help="Where the base model is now, if it has moved.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the base model.")
    parser.add_argument("--allow_pickle", action="store_true", help="Read base weights that are not safetensors.")
    parser.add_argument("--push", metavar="REPO", help="Upload the folder to this Hub repository.")
    parser.add_argument("--public", action="store_true", help="Make a new repository public rather than private.")
    return parser


def _check_arguments(args: argparse.Namespace) -> None:
    """Refuse a folder that is in use, and options that don't go together, before any weights are read."""
    check_is_unused(args.folder)
    if args.blend is not None and not 0 <= args.blend <= 2:
        raise UsageError(f"--blend must be from 0, the starting model, to 2. The trained one is 1, not {args.blend}.")
    # `lit-ft sequence` trains on one task after another, each from the last one's result, so its folder has no single
    # starting model to blend with.
    if args.blend is not None and (args.checkpoint / sequence_file.NAME).is_file():
        raise UsageError("Each task of a sequence has a start of its own. For --blend, name a task's folder in tasks/.")
    if args.public and not args.push:
        raise UsageError("--public is about the repository that --push names.")
    if args.llama_cpp and not args.gguf:
        raise UsageError("--llama_cpp is for --gguf. Name a type, as in --gguf q8_0.")


def _write_folder(checkpoint_path: Path, args: argparse.Namespace) -> None:
    """Write the export, and its GGUF file if one is wanted. The folder appears whole or not at all."""
    # The converter is made first, so that a missing llama.cpp is reported before the slow steps.
    convert_to_gguf = gguf.Converter(args.gguf, args.llama_cpp) if args.gguf else None

    model_overrides = {"trust_remote_code": args.trust_remote_code, "allow_pickle": args.allow_pickle}
    if args.pretrained:
        model_overrides["pretrained"] = args.pretrained

    with new_folder(args.folder) as draft:
        checkpoint = Checkpoint.open(checkpoint_path)
        dtype = DTYPES[args.dtype]
        write_export(
            checkpoint, draft, args.merge, dtype, model_overrides, args.blend, merge_any_adapter=bool(args.gguf)
        )
        if convert_to_gguf is not None:
            is_chat = bool(checkpoint.metadata["chat_template"])
            convert_to_gguf(draft, is_chat, args.trust_remote_code)


def check_is_unused(folder: Path) -> None:
    """Refuse to write a model to a folder that has anything in it."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder. Choose another.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft to write a model to, which becomes `folder` once it is whole. No other process can write there."""
    try:
        resolved_folder = folder.resolve()
        lock_file = resolved_folder.with_name(f".{resolved_folder.name}.lock")
        with write_lock(folder, lock_file, "choose another folder"), atomic(folder) as draft:
            yield draft
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Could not write {folder}: {first_line(error)}.") from None


def _push_to_hub(folder: Path, repository: str, private: bool) -> None:
    """Upload a folder to a Hub repository in place of any model there. A missing repository is created."""
    api = HfApi()
    try:
        url = api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            commit_message="Upload a lit-ft export",
            delete_patterns=_MODEL_FILES,
        )
    except Exception as error:  # the Hub client and its HTTP library each have their own error types
        raise UsageError(
            f"{folder} is written, but the push to {repository} failed: {first_line(error)}. "
            f"Check `hf auth whoami`, then `hf upload {repository} {folder}`, and delete any earlier model's files."
        ) from None
    log.info(f"Pushed to {url}")
