"""Fused attention, Unique, Inverse and random operators, away from our CPU kernels' pickles."""

import numpy as np
import pytest

from support import attention_cases, devices, fake_cuda, families, programs
from support.draws import uniform_draws
from support.operator_cases import Cases
from support.texts import model_of

CALLING = """
    import numpy as np, scons_tinygrad
    model, feeds = scons_tinygrad.load("m_tinygrad.pkl", seed=7), dict(np.load("feeds.npz"))
    model(feeds), model.reset(), model(feeds)
    np.savez("results.npz", **model(feeds))
"""


@pytest.mark.parametrize("arguments", ["TINYGRAD_OPTIMIZE=0", "profile='cuda'"])
def test_on_another_back_end(project, arguments):
    cases, env = Cases(), fake_cuda.variables() if "cuda" in arguments else {}
    cases.case("RandomUniform", shape=[5], expected=uniform_draws(7, 1, "n0_0", 5))
    settings = {"packed": True, "do_rotary": 1, "local_window_size": 4, "softcap": 2.0}
    attention_cases.group_query(cases, [6], 2, 9, 7, *attention_cases.angles(9, 8), **settings)
    cases.case("Unique", cases.given([3, 1, 3, -2, 1, 3]), results=4)
    cases.case("Inverse", cases.normal(2, 2), domain="com.microsoft", slack=1e-5)
    project.declare(f"env.TinygradModel('m.onnx', {arguments})", m=cases.model()).scons(env=env)
    assert project.manifest()["verification"]["reference"] == "onnxruntime"
    np.savez(project / "feeds.npz", **cases.feeds)
    assert (fake_cuda.run if "cuda" in arguments else devices.run)(project, CALLING) == ""
    families.assert_right(cases, dict(np.load(project / "results.npz")), project)


def test_entries_of_a_library_share_a_seed(project):
    code = """
        #include "m.h"
        static float x[2], y[2];
        int main(void) {
            m_model *model = m_open(0);
            FILE *drawn = fopen("drawn", "wb");
            for (int round = 0; round < 3; round++) {
                if (round == 1 && m_seed(model, UINT64_MAX)) return 1;
                if (round == 2) m_reset(model);
                if (m_first(model, &(m_first_inputs){x}, &(m_first_outputs){y}) || m_self_test(model)) return 1;
                fwrite(y, sizeof y, 1, drawn);
                if (m_plain(model, &(m_plain_inputs){x}, &(m_plain_outputs){y})) return 1;
                if (m_second(model, &(m_second_inputs){x}, &(m_second_outputs){y})) return 1;
                fwrite(y, sizeof y, 1, drawn);
            }
            m_close(model);
            return fclose(drawn);
        }
    """
    models = {name: model_of(f"(float[2] x) => (y) {{ y = {name}(x) }}") for name in ("Neg", "RandomUniformLike")}
    entries = {"plain": "Neg.onnx", "first": "RandomUniformLike.onnx", "second": "RandomUniformLike.onnx"}
    programs.declare(project, f"[env.ModelLibrary('m', entries={entries})]", code, **models).scons()
    programs.run(project)
    expected = [uniform_draws(seed, call, "y", 2) for seed in (0, 2**64 - 1, 2**64 - 1) for call in (0, 1)]
    np.testing.assert_array_equal(np.fromfile(project / "drawn", np.float32), np.ravel(expected))
