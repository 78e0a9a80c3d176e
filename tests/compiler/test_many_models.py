"""Samples of the long runs in benchmarks/."""

import re
import subprocess
import sys

import pytest

from support import needs


def counts(*arguments):
    """Right, refused and wrong, with what was printed."""
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=needs.ROOT, capture_output=True, text=True, check=False
    )
    found = re.search(r"(\d+) right, (\d+) refused, (\d+) wrong", done.stdout)
    assert found, done.stderr
    return tuple(map(int, found.groups())), done.stdout


@pytest.mark.parametrize(("count", "options"), [(30, []), (8, ["--no-optimize"])])
def test_random_graphs(count, options):
    found, printed = counts("benchmarks.random_graphs", str(count), *options)
    assert found == (count, 0, 0), printed


def test_a_sample_of_the_backend_cases_of_onnx():
    (right, refused, wrong), printed = counts("benchmarks.backend_cases", "--every", "37")
    assert wrong == 0 and right > refused, printed
