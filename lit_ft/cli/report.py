"""`lit-ft report` writes the HTML report of a run from the files in its folder."""

import argparse
from pathlib import Path

from lit_ft.reporting.report import write_report


def main(command: str, options: list[str]) -> None:
    """Write the report of the run that the command line names, and print the report's path.

    `command` is unused. The dispatcher passes the subcommand's name to every `main`.
    """
    parser = argparse.ArgumentParser("lit-ft report", description="Write report.html and loss.png for a run.")
    parser.add_argument("folder", type=Path, help="The run's folder. The run may be live, killed or finished.")
    args = parser.parse_args(options)

    print(write_report(args.folder))
