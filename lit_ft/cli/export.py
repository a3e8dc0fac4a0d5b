"""`lit-ft export`: its options, and the push to the Hub."""

import argparse
from pathlib import Path

import torch
from huggingface_hub import HfApi

from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import atomic, sole_writer
from lit_ft.reporting import sequence_file
from lit_ft.runs import gguf
from lit_ft.runs.export import find_checkpoint, write_export

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}


def main(command: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-ft export", description="Turn a checkpoint into a Hugging Face folder.")
    parser.add_argument("checkpoint", type=Path, help="A checkpoint, or a run's folder for its result.")
    parser.add_argument("folder", type=Path, help="The folder to write. It must be new or empty.")
    parser.add_argument("--merge", action="store_true", help="Add the adapter into the base model.")
    parser.add_argument("--blend", type=float, metavar="X", help="Write the starting weights plus X times the change.")
    parser.add_argument(
        "--gguf",
        type=str.lower,
        choices=[*gguf.CONVERTED, *gguf.QUANTIZED],
        metavar="TYPE",
        help="Also write model.gguf, as q8_0, q4_k_m, bf16 or another type, and a Modelfile. It merges an adapter.",
    )
    parser.add_argument(
        "--llama_cpp", type=Path, metavar="DIR", help="A clone of llama.cpp. The default is $LLAMA_CPP."
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="float32", help="Of the written weights.")
    parser.add_argument("--pretrained", help="Where the base model is now, if it has moved.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the base model.")
    parser.add_argument("--allow_pickle", action="store_true", help="Read base weights that are not safetensors.")
    parser.add_argument("--push", metavar="REPO", help="Upload the folder to this Hub repository.")
    parser.add_argument("--public", action="store_true", help="Make a new repository public rather than private.")
    given = parser.parse_args(options)
    if given.folder.exists() and (not given.folder.is_dir() or any(given.folder.iterdir())):
        raise UsageError(f"{given.folder} exists and is not an empty folder. Choose another.")
    if given.blend is not None and not 0 <= given.blend <= 2:
        raise UsageError(f"--blend must be from 0, the starting model, to 2. The trained one is 1, not {given.blend}.")
    if given.blend is not None and (given.checkpoint / sequence_file.NAME).is_file():
        raise UsageError("Each task of a sequence has a start of its own. For --blend, name a task's folder in tasks/.")
    if given.public and not given.push:
        raise UsageError("--public is about the repository that --push names.")
    if given.llama_cpp and not given.gguf:
        raise UsageError("--llama_cpp is for --gguf. Name a type, as in --gguf q8_0.")
    path, convert = find_checkpoint(given.checkpoint), given.gguf and gguf.Converter(given.gguf, given.llama_cpp)
    overrides = {"trust_remote_code": given.trust_remote_code, "allow_pickle": given.allow_pickle}
    overrides |= {"pretrained": given.pretrained} if given.pretrained else {}
    try:
        lock = given.folder.resolve().with_name(f".{given.folder.resolve().name}.lock")
        with sole_writer(given.folder, lock, "choose another folder"), atomic(given.folder) as draft:
            saved, dtype = Checkpoint.open(path), _DTYPES[given.dtype]
            write_export(saved, draft, given.merge, dtype, overrides, given.blend, whole=bool(convert))
            if convert:
                convert(draft, given.trust_remote_code)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Could not write {given.folder}: {first_line(error)}.") from None
    log.info(f"Exported {path} to {given.folder}")
    if given.push:
        _push(given.folder, given.push, private=not given.public)


def _push(folder: Path, repository: str, private: bool) -> None:
    api = HfApi()
    try:
        url = api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(repo_id=url.repo_id, folder_path=folder, commit_message="Upload a lit-ft export")
    except Exception as error:  # the Hub client and its HTTP library each have their own
        raise UsageError(
            f"{folder} is written, but the push to {repository} failed: {first_line(error)}. "
            f"Check `hf auth whoami`, then `hf upload {repository} {folder}`."
        ) from None
    log.info(f"Pushed to {url}")
