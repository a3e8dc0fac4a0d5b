"""`lit-ft report`."""

import argparse
from pathlib import Path

from lit_ft.reporting.report import write_report


def main(command: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-ft report", description="Write report.html and loss.png for a run.")
    parser.add_argument("folder", type=Path, help="The run's folder. The run may be live, killed or finished.")
    print(write_report(parser.parse_args(options).folder))
