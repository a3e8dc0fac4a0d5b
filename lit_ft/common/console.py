"""What lit-ft prints, and what it keeps its dependencies from printing."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm

log = logging.getLogger("lit_ft")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(rank_zero_only, "rank", 0) == 0:
            tqdm.write(self.format(record), file=sys.stderr)


log.addHandler(_AboveProgressBar())
log.setLevel(logging.INFO)
log.propagate = False

# Warnings about how lit-ft uses its dependencies. Users can't act on them.
_NOT_ACTIONABLE = (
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
_TALKATIVE = ("DeepSpeed", "bitsandbytes.autograd._functions")  # the second has a note on every 8-bit matmul


@contextmanager
def without_unactionable_warnings() -> Iterator[None]:
    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", message=f".*({'|'.join(_NOT_ACTIONABLE)})")
        for logger in map(logging.getLogger, _TALKATIVE):
            logger.addFilter(is_error)
            stack.callback(logger.removeFilter, is_error)
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Only warnings are printed."""
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)


def quieten_dependencies() -> None:
    """For the CLI, which owns its process: no banners, tips or loading bars."""
    import transformers

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it whenever it is installed
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # it sets its own level
    transformers.utils.logging.disable_progress_bar()


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns of text: the first aligned left, the others right."""
    widths = [max(len(cell) for cell in column) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  " + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in (header, *rows)
    )


def printable(text: str) -> str:
    """With control characters spelt out, so that data and models can't drive the terminal."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
