"""The warps against an independent implementation, as C and as tensors."""

import pickle

import numpy as np
import pytest

from scons_tinygrad import Error
from scons_tinygrad.formats.frames import frame_of
from support import warps
from support.project import Project

INTEGER = [
    np.eye(3),
    [[2, 1, -7], [-1, 3, 5], [0, 0, 1]],
    [[3, 0, 1], [0, 3, 3], [0, 0, 6]],
    [[40, 3, 10], [1, 45, 30], [1, 1, 14]],
    -np.eye(3),
]
SKEWED = [[1.91, 0.13, -20.4], [-0.08, 2.21, 11.7], [1e-4, -2e-4, 1.02]]
# Each is camera, layout, (stride, uv_offset, size), output size, border and frame skip.
CASES = {
    "real": ((1928, 1208), "padded", (2048, 2048 * 1216, 4_804_608), (512, 256), None, 4),
    "packed": ((70, 46), "packed", (70, 70 * 46, 70 * 69), (38, 22), 16, 0),
    "strided": ((64, 48), {"stride": 80, "uv_offset": 4000}, (80, 4000, 5920), (6, 4), None, 1),
}


@pytest.fixture(scope="module", params=[1, 0], ids=["c", "tensors"])
def built(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("warps") / "robot")
    lines = [f"env['TINYGRAD_OPTIMIZE'] = {request.param}"]
    for name, (camera, layout, _, size, border, skip) in CASES.items():
        shared = f"camera={camera}, layout={layout!r}, border={border}"
        lines.append(f"env.DrivingWarp('{name}.pkl', size={size}, frame_skip={skip}, {shared})")
        lines.append(f"env.LumaWarp('{name}_luma.pkl', size={(size[0] + 1, size[1] - 1)}, {shared})")
    project.declare("\n".join(lines)).scons("-j2")
    return project


@pytest.mark.xdist_group("warps")
class TestBuilt:
    @pytest.mark.parametrize("name", CASES)
    def test_pixels_and_queue(self, built, name):
        camera, _, layout, size, border, skip = CASES[name]
        model, luma = built.load(f"{name}.pkl"), built.load(f"{name}_luma.pkl")
        history = {prefix: [np.zeros((6, size[1] // 2, size[0] // 2), np.uint8)] * skip for prefix in ("", "big_")}
        for step, matrix in enumerate(np.array([*INTEGER, SKEWED], np.float32)):
            inputs, allowed = {}, 1e-3 if step == len(INTEGER) else 0
            for prefix, own in (("", matrix), ("big_", np.array(INTEGER[step - 1], np.float32))):
                data, planes = warps.frame(2 * step + len(prefix), camera, *layout)
                inputs |= {f"{prefix}frame": data, f"{prefix}M": own}
                history[prefix].append(warps.driving(planes, own, size, border))
            outputs = model(inputs)
            for prefix, frames in history.items():
                assert np.mean(outputs[f"new_{prefix}queue"] != np.concatenate(frames[-skip - 1 :])) <= allowed
                assert (
                    np.mean(outputs[f"{prefix}pair"][0] != np.concatenate([frames[-skip - 1], frames[-1]])) <= allowed
                )
            expected = warps.sample(planes[0], matrix, (size[0] + 1, size[1] - 1), border)
            assert np.mean(luma(frame=data, M=matrix)["luma"] != expected.reshape(1, -1)) <= allowed

    @pytest.mark.parametrize("name", CASES)
    def test_zero_and_non_finite_matrices_stay_inside_the_image(self, built, name):
        camera, _, layout, _, border, _ = CASES[name]
        data, planes = warps.frame(0, camera, *layout)
        model, random = built.load(f"{name}.pkl"), np.random.default_rng(0)
        wild = random.choice([0, 1, -1, np.nan, np.inf, -np.inf, 1e38, -1e38, 1e-40], (20, 3, 3)).astype(np.float32)
        for matrix in (*wild, np.zeros((3, 3), np.float32)):
            newest = model(frame=data, M=matrix, big_frame=data, big_M=matrix)["pair"][0, 6:]
            assert warps.PADDING not in newest
        assert (newest[:4] == (border or planes[0][0, 0])).all()

    def test_called_as_openpilot_calls_it(self, built):
        from tinygrad import Tensor

        camera, _, layout, size, *_ = CASES["real"]
        jit, matrix, seen = pickle.loads((built / "real.pkl").read_bytes()), np.array(INTEGER[1], np.float32), []
        queues = [Tensor(np.zeros((30, 128, 256), np.uint8), device="CPU").realize() for _ in range(2)]
        for step in range(6):
            data, planes = warps.frame(step, camera, *layout)
            seen.append(warps.driving(planes, matrix, size))
            views = [
                (
                    Tensor.from_blob(data.ctypes.data, data.shape, dtype="uint8", device="CPU"),
                    Tensor(matrix, device="NPY"),
                )
                for _ in queues
            ]
            queues[0], pair, queues[1], big_pair = jit(queues[0], *views[0], queues[1], *views[1])
        for result in (pair, big_pair):
            assert np.array_equal(result.numpy()[0], np.concatenate([seen[1], seen[5]]))

    def test_a_packed_frame_meets_a_padded_warp(self, built):
        with pytest.raises(Error, match=r"'frame' has shape \(3493536,\), and should have \(4804608,\).*layout"):
            built.load("real_luma.pkl")(frame=np.zeros(1928 * 1208 * 3 // 2, np.uint8), M=np.eye(3, dtype=np.float32))


def test_the_padded_layout_is_openpilots():
    layouts = [frame_of(camera) for camera in ((1928, 1208), (1344, 760))]
    assert [(frame.stride, frame.uv_offset, frame.size) for frame in layouts] == [
        (2048, 2048 * 1216, 4_804_608),
        (1408, 1408 * 768, 2_428_928),
    ]
