"""The logger that lit-ft prints with, the silencing of its dependencies, and helpers that format text."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm

log = logging.getLogger("lit_ft")


class _RankZeroHandler(logging.Handler):
    """A logging handler that prints on rank 0 alone, to stderr, without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(rank_zero_only, "rank", 0) == 0:
            tqdm.write(self.format(record), file=sys.stderr)


log.addHandler(_RankZeroHandler())
log.setLevel(logging.INFO)
log.propagate = False

# Warnings about how lit-ft uses its dependencies. Users can't act on them.
_UNACTIONABLE_WARNINGS = (
    r"LeafSpec.*is deprecated",
    r"It is recommended to use `self.log\(.*sync_dist",
    r"is smaller than the logging interval",
    r"but have no logger configured",
    r"Checkpoint directory .* exists and is not empty",
    r"Detected call of `lr_scheduler.step\(\)` before `optimizer.step\(\)`",
    r"Seems like `optimizer.step\(\)` has been overridden",
    r"Since DeepSpeed handles gradient clipping internally",
    r"`torch.distributed.\w+` is deprecated",  # DeepSpeed calls them
    r"Total length of `list` across ranks is zero",  # no validation set
    r"fan_in_fan_out is set to",
    r"FSDP2-wrapped module .* returned a view tensor",  # nothing changes it in place
    r"The ``compute`` method of metric .* was called before",  # on a rank that was assigned no rows
)
_NOISY_LOGGERS = (
    "DeepSpeed",
    "bitsandbytes.autograd._functions",  # it has a note on every 8-bit matmul
)
_CONTROL_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


@contextmanager
def without_unactionable_warnings() -> Iterator[None]:
    """Hide, within the block, the warnings and log messages of dependencies that users can't act on."""

    def is_error(record: logging.LogRecord) -> bool:  # a new object for each block, so that blocks can nest
        return record.levelno >= logging.ERROR

    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", message=f".*({'|'.join(_UNACTIONABLE_WARNINGS)})")
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            logger.addFilter(is_error)
            stack.callback(logger.removeFilter, is_error)
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Have lit-ft's logger print only warnings and errors within the block."""
    previous_level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(previous_level)


def quieten_dependencies() -> None:
    """Turn off the banners, tips and loading bars of dependencies for good, as the CLI owns its process."""
    import transformers

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it whenever it is installed
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # it sets its own level
    transformers.utils.logging.disable_progress_bar()


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Format cells as an indented text table. The first columns are aligned left, and those with a heading right."""
    widths = [max(len(cell) for cell in column) for column in zip(header, *rows, strict=True)]
    alignments = [str.rjust if name and index >= text_columns else str.ljust for index, name in enumerate(header)]
    lines = []
    for cells in (header, *rows):
        padded = [align(cell, width) for align, cell, width in zip(alignments, cells, widths, strict=True)]
        lines.append("  " + "  ".join(padded).rstrip())
    return "\n".join(lines)


def escape_control_characters(text: str) -> str:
    """Return the text with its control characters escaped, so that data and models can't drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0]).strip("'"), text)


def format_count(number: int, noun: str) -> str:
    """Format a number with its noun in the singular or the plural, such as `1 step` or `1,200 steps`."""
    plural_ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural_ending}"
