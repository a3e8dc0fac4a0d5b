"""Run the tests that are marked `stand_in` in one child process, and report each one's outcome as its own.

This process has imported torch, so it is too late for the stand-in here. A test that is also marked `gpu` stays in this
process if there is a real GPU, or under `--rehearse`. Inside `python -m tests.stand_in pytest`, all tests stay, which
is the way to use a debugger or to see their output.
"""

import functools
import json
import os
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from tests import stand_in
from tests.processes import python
from tests.stand_in.library import why_unavailable

_REPORTS_VARIABLE = "STAND_IN_REPORTS"
"""Names the file to which the child adds a line for each phase of each test."""


class InChild(pytest.Item):
    """Takes a test's place in this process, and has the outcome that the test had in the child."""

    def __init__(self, *, test: pytest.Item, **options) -> None:
        super().__init__(**options)
        self.test_id = test.nodeid
        self.function = test.function
        self._location = test.reportinfo()
        for marker in test.own_markers:
            if marker.name in ("skip", "skipif", "stand_in"):
                self.own_markers.append(marker)
                self.keywords[marker.name] = marker
        self.add_marker(pytest.mark.slow)
        self.add_marker(pytest.mark.xdist_group("stand_in"))
        if reason := why_unavailable():
            self.add_marker(pytest.mark.skip(reason))

    def reportinfo(self):
        return self._location

    def runtest(self) -> None:
        selected = tuple(item.test_id for item in self.session.items if isinstance(item, InChild))
        reports, output = _run_child(self.config.rootpath, selected)
        phases = {report["phase"]: report for report in reports if report["id"] == self.test_id}
        for report in phases.values():
            if report["outcome"] == "failed":
                pytest.fail(report["text"], pytrace=False)
            if report["outcome"] == "skipped":
                pytest.skip(report["text"])
        if "teardown" not in phases:
            pytest.fail(f"The child process ended before this test did:\n{output}", pytrace=False)


@functools.cache
def _run_child(root: Path, test_ids: tuple[str, ...]) -> tuple[list[dict[str, str]], str]:
    """Run these tests on the stand-in, and return their reports and the end of the child's output."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        reports = Path(folder, "reports.jsonl")
        reports.touch()
        options = ["-m", "", "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder}/tests"]
        tests = [f"{root}/{test_id}" for test_id in test_ids]
        child = python("-m", "tests.stand_in", "pytest", *options, *tests, **{_REPORTS_VARIABLE: str(reports)})
        lines = reports.read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines], child.stdout[-2000:] + child.stderr[-4000:]


def _needs_child(test: pytest.Item) -> bool:
    if stand_in.is_installed() or not test.get_closest_marker("stand_in"):
        return False
    has_other_device = torch.cuda.is_available() or test.config.getoption("rehearse")
    return not (test.get_closest_marker("gpu") and has_other_device)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items: list[pytest.Item]):
    """Replace the tests before `-m` and xdist read their markers."""
    for position, test in enumerate(items):
        if _needs_child(test):
            items[position] = InChild.from_parent(test.parent, name=test.name, test=test)
    return (yield)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """In the child, write each report at once, so that a crash loses none."""
    if _REPORTS_VARIABLE in os.environ:
        text = f"{report.longreprtext}\n{report.capstderr[-2000:]}".strip()
        line = {"id": report.nodeid, "phase": report.when, "outcome": report.outcome, "text": text}
        with Path(os.environ[_REPORTS_VARIABLE]).open("a", encoding="utf-8") as reports:
            print(json.dumps(line), file=reports)
