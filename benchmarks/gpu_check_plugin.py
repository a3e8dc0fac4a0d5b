"""A pytest plugin that prints each test's outcome as soon as it has one, in the form that `gpu_check.py` reads."""

import json
import os

from common import RESULT_PREFIX


def pytest_runtest_logreport(report):
    is_worker = "PYTEST_XDIST_WORKER" in os.environ  # the controller gets the same reports
    if not is_worker and (report.when == "call" or not report.passed):
        line = {"check": report.nodeid, "outcome": report.outcome, "detail": report.longreprtext[-3000:]}
        print(f"\n{RESULT_PREFIX}{json.dumps(line)}", flush=True)
