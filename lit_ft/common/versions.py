"""Saying when a library that lit-ft relies on closely is newer than any that it was tested with."""

import re
from functools import cache
from importlib import metadata

from lit_ft.common.console import log

NEWEST_TESTED = {
    "torch": (2, 16),
    "lightning": (2, 6),
    "transformers": (5, 27),
    "peft": (0, 22),
    "bitsandbytes": (0, 51),
    "deepspeed": (0, 20),
}
"""The newest minor release of each on which `make test-newest` has passed."""


@cache
def warn_of_untested_versions() -> None:
    """Log one line that names the installed libraries that are newer than `NEWEST_TESTED`, once in a process."""
    untested = []
    for name, newest in NEWEST_TESTED.items():
        # The first on the path is the one that is imported.
        installed = next(iter(metadata.distributions(name=name)), None)
        if installed is None:
            continue
        release = tuple(map(int, re.findall(r"\d+", installed.version)[:2]))
        if release > newest:
            untested.append(f"{name} {installed.version}")
    if untested:
        log.warning(
            f"lit-ft is not tested with {' and '.join(untested)}. "
            "It still checks its fast paths against the model's own code before it uses them."
        )
