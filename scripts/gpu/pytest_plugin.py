"""A pytest plugin that writes each result at once, and gives the tests after a failure a fresh process."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from optgen.files import write_atomically

_KEPT_CHARACTERS = 6000  # from the end of a failure's text


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path, help="a JSON file, which is rewritten after each test")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(_Worker())
    elif path := config.getoption("results"):
        config.pluginmanager.register(_Recorder(path))


class _Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._results: dict[str, dict[str, str]] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report)

    def _record(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        # A test's first failure is its cause. The second is only the end of its process.
        if self._results.get(report.nodeid, {}).get("status") != "failed":
            self._results[report.nodeid] = {"status": report.outcome, "text": report.longreprtext[-_KEPT_CHARACTERS:]}
            write_atomically(self._path, lambda path: path.write_text(json.dumps(self._results), encoding="utf-8"))


class _Worker:
    """After a kernel's fault or a broken capture, every later CUDA call in a process may fail.

    So a worker ends after any failure, and pytest-xdist starts another in its place.
    """

    has_failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.has_failed |= report.failed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        result = yield
        if self.has_failed:
            os._exit(1)
        return result
