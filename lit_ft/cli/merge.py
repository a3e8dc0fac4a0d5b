"""`lit-ft merge` combines adapters or fine-tunes of one base model into one model."""

import argparse
from pathlib import Path

from lit_ft.cli.export import DTYPES, check_is_unused, new_folder
from lit_ft.common.console import log
from lit_ft.runs.merge import METHODS, MergeOptions, write_merge


def main(command: str, options: list[str]) -> None:
    """Merge the models that the command line names into a new folder.

    `command` is unused. The dispatcher passes the subcommand's name to every `main`.
    """
    parser = argparse.ArgumentParser("lit-ft merge", description="Combine adapters or fine-tunes of one base model.")
    parser.add_argument("models", nargs="+", metavar="RUN", help="Two runs or more, or models by folder or Hub id.")
    parser.add_argument("folder", type=Path, metavar="OUT", help="The folder to write. It must be new or empty.")
    parser.add_argument("--method", choices=METHODS, default="linear", help="How the changes to the base are combined.")
    parser.add_argument("--weights", nargs="+", type=float, metavar="X", help="Each change's factor. By default, 1.")
    parser.add_argument("--density", type=float, help="The share of each change that ties and dare keep: 0.5.")
    parser.add_argument("--seed", type=int, default=0, help="Decides what dare keeps.")
    parser.add_argument("--base", help="The base model, if the models don't record it or it has moved.")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="Of the written weights.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the models.")
    parser.add_argument("--allow_pickle", action="store_true", help="Read weights that are not safetensors.")
    args = parser.parse_args(options)

    check_is_unused(args.folder)
    merge = MergeOptions(args.method, args.weights or [1.0] * len(args.models), args.density, args.seed)
    trust = {"trust_remote_code": args.trust_remote_code, "allow_pickle": args.allow_pickle}
    with new_folder(args.folder) as draft:
        write_merge(args.models, args.base, merge, draft, DTYPES[args.dtype], trust)
    log.info(f"Merged {len(args.models)} models into {args.folder}")
