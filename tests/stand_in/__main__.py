"""Run a module as `python -m` does, with the stand-in as its CUDA device."""

import argparse
import runpy
import sys

from tests import stand_in
from tests.stand_in.cards import CARDS


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.stand_in", description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--memory", type=float, help="Each device's memory in bytes, such as 2e9.")
    parser.add_argument("module", help="For example lit_ft or pytest.")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()

    stand_in.install(args.card, args.devices, None if args.memory is None else int(args.memory))
    sys.argv[1:] = args.arguments
    runpy.run_module(args.module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
