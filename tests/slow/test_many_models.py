"""More seeds than the quick tier has, and samples of the long runs in benchmarks/."""

import re
import subprocess
import sys

import pytest

from support import graphs, needs, random_graphs


def counts(*arguments):
    """Right, refused and wrong, with what was printed."""
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=needs.ROOT, capture_output=True, text=True, check=False
    )
    found = re.search(r"(\d+) right, (\d+) refused, (\d+) wrong", done.stdout)
    assert found, done.stderr
    return tuple(map(int, found.groups())), done.stdout


@pytest.mark.parametrize(("count", "options"), [(16, []), (3, ["--no-optimize"])])
def test_random_graphs(count, options):
    found, printed = counts("benchmarks.random_graphs", str(count), *options)
    assert found == (count, 0, 0), printed


def test_a_sample_of_the_backend_cases_of_onnx():
    (right, refused, wrong), printed = counts("benchmarks.backend_cases", "--every", "73")
    assert wrong == 0 and right > refused, printed


def test_cases_on_whose_samples_a_plain_reference_overflows():
    found, printed = counts("benchmarks.backend_cases", "pow_types_int64_float32$|log_sum_exp_keepdims_example$")
    assert found == (2, 0, 0), printed


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("kind", random_graphs.KINDS)
def test_random_cases(builder, kind, seed):
    graphs.assert_matches(builder.build(random_graphs.of([kind], 30, seed)), builder / "m.onnx")
