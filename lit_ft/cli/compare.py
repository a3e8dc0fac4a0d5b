"""`lit-ft compare` sets runs side by side, in a table and on one HTML page."""

import argparse
from pathlib import Path

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.reporting import comparison_views
from lit_ft.reporting.comparison import Comparison


def main(command: str, options: list[str]) -> None:
    """Print the comparison of the runs that the command line names, and write its page.

    `command` is unused. The dispatcher passes the subcommand's name to every `main`.
    """
    parser = argparse.ArgumentParser("lit-ft compare", description="Set runs side by side.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="The folders of two runs or more.")
    parser.add_argument("--json", action="store_true", help="Print the table as JSON, with every score.")
    parser.add_argument("--page", type=Path, default=Path("compare.html"), help="The page to write: compare.html.")
    args = parser.parse_args(options)
    if args.page.is_dir():
        raise UsageError(f"--page names the folder {args.page}. Name a file, such as {args.page / 'compare.html'}.")

    # A shell's `runs/*` also matches an earlier page.
    comparison = Comparison([path for path in args.runs if not (path.is_file() and path.suffix == ".html")])
    print(comparison_views.as_json(comparison) if args.json else comparison_views.as_text(comparison))
    try:
        comparison_views.write_page(comparison, args.page)
    except OSError as error:
        raise UsageError(f"Could not write {args.page}: {first_line(error)}. Set --page.") from None
    log.info(f"Page: {args.page}")
