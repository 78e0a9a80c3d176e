"""How `scons-tinygrad profile` prints its kernels."""

from scons_tinygrad.cli import profile


def kernel(name, ms, gflops, blocks=1):
    rates = {"gflops": gflops, "gigabytes_per_second": None, "share_of_arithmetic": None, "share_of_bandwidth": None}
    sizes = {"global_size": [blocks, 1, 1], "local_size": [32, 1, 1]}
    return {"name": name, "nodes": [], "runs": 1, "ms": ms, "share": ms / 10, **sizes, **rates}


def test_repeated_kernels_share_a_row_and_the_slowest_come_first(capsys):
    kernels = [kernel("map", 1, 10), kernel("conv", 3.5, 7), kernel("map", 3, 2), kernel("map", 2.5, 5, blocks=2)]
    profile.show({"kernels": kernels, "total_ms": 10, "peak_gflops": None, "peak_gigabytes_per_second": None})
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["map", "x2", "1x1x1", "32x1x1", "4.000", "40.0%", "4.0"],  # 16 MFLOP in 4 ms
        ["conv", "1x1x1", "32x1x1", "3.500", "35.0%", "7.0"],
        ["map", "2x1x1", "32x1x1", "2.500", "25.0%", "5.0"],
        ["total", "10.000"],
    ]
