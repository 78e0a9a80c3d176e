import gc
import os

import pytest

from support import needs
from support.builder import Builder
from support.project import Project


def pytest_terminal_summary(terminalreporter):
    if skipped := terminalreporter.stats.get("skipped"):
        terminalreporter.write_line(needs.summary([report.longrepr[2] for report in skipped]), yellow=True)


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """One kernel cache for the whole run, and none of the developer's own settings."""
    for name in [name for name in os.environ if name.startswith(("TINYGRAD_", "TG_")) or name in ("USBGPU", "DEV")]:
        if name != "TINYGRAD_CHECKOUT":
            del os.environ[name]
    os.environ["TINYGRAD_CACHE"] = (
        str(tmp_path_factory.getbasetemp().parent / "kernel-cache")
        if "PYTEST_XDIST_WORKER" in os.environ
        else str(tmp_path_factory.mktemp("kernels"))
    )
    os.environ["TINYGRAD_LOCK_DIR"] = str(tmp_path_factory.mktemp("locks"))
    os.environ["POCL_WORK_GROUP_SPECIALIZATION"] = "0"  # or PoCL compiles each kernel twice
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    gc.freeze()  # each compile collects garbage, and would go through all that pytest has imported


@pytest.fixture
def builder(tmp_path):
    return Builder(tmp_path / "built here é")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my robot é")


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("module") / "robot")
