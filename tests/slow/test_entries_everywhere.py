"""Entries, lists of sizes and control flow: in C, in a bare pickle, on NVIDIA and with tinygrad's kernels."""

import numpy as np
import pytest

from support import control_flow, devices, fake_cuda, graphs, needs, policies, programs

FOLLOWING = """
    import pathlib, scons_tinygrad
    from support import policies
    policies.assert_follows(scons_tinygrad.load({!r}), pathlib.Path())
"""
BARE = """
    import pathlib, pickle, numpy as np
    from tinygrad import Tensor
    from support import graphs, policies
    jits = pickle.load(open("m_tinygrad.pkl.data-0001-of-0001", "rb"))
    assert list(jits) == ["see:1", "see:3", "act"]
    state = {name: Tensor(np.zeros((1, 64), "f"), device=DEVICE) for name in policies.STATE}
    for (entry, inputs), wanted in zip(policies.calls(), policies.expected(pathlib.Path(), policies.calls())):
        given = {name: Tensor(np.ravel(value), device="NPY").reshape(value.shape) for name, value in inputs.items()}
        results = jits[f"see:{len(inputs['image'])}"](**given) if entry == "see" else jits[entry](**given, **state)
        state |= {name: results[output] for name, output in policies.STATE.items() if output in results}
        graphs.assert_close({name: results[name].numpy() for name in wanted}, wanted)
"""


@pytest.mark.parametrize("arguments", ["", "TINYGRAD_OPTIMIZE=0", "profile='cuda'"])
def test_a_pickle_with_and_without_our_loader(project, arguments):
    env = fake_cuda.variables() if "cuda" in arguments else {}
    policies.declare(project, more=arguments).scons(env=env)
    run = fake_cuda.run if "cuda" in arguments else devices.run
    assert run(project, FOLLOWING.format("m_tinygrad.pkl")) == ""
    assert run(project, BARE.replace("DEVICE", repr("CUDA" if "cuda" in arguments else "CPU"))) == ""


@pytest.mark.parametrize("profile", ["cpu", "cuda"])
def test_a_shared_library_from_python(project, profile):
    env = fake_cuda.variables() if profile == "cuda" else {}
    policies.declare(project, "ModelLibrary('m'", "shared=True").scons(f"profile={profile}", env=env)
    assert (fake_cuda.run if profile == "cuda" else devices.run)(project, FOLLOWING.format("libm.so")) == ""


@pytest.mark.parametrize("profile", ["cross-qcom", "cross-amd", "{'base': 'cross-amd', 'optimize': True}"])
def test_a_cross_build_verifies_every_variant(project, profile):
    needs.package("tinymesa")
    settings = profile if "{" in profile else {"base": profile}
    policies.declare(project, more=f"profile='p', TINYGRAD_PROFILES={{'p': {settings}}}").scons()
    assert [own["verification"]["checked_on_host"] for own in project.manifest()["others"]] == [True, True]


def test_a_program_calls_each_entry(project):
    code = """
        #include "policy.h"
        static float image[POLICY_SEE_IMAGE_SIZE], each[POLICY_SEE_EACH_SIZE];
        static float noise[POLICY_ACT_NOISE_SIZE], action[POLICY_ACT_ACTION_SIZE], context[POLICY_CONTEXT_SIZE];
        int main(void) {
            policy_model *model = policy_open(0);
            int32_t row = 1;
            int64_t shape[2];
            policy_see_inputs seen = {image, 2};
            policy_see_outputs features = {each};
            policy_act_inputs given = {noise, &row};
            policy_act_outputs taken = {action};
            policy_state state = {context, NULL};
            FILE *inputs = fopen("x", "rb"), *outputs = fopen("y", "wb");
            LOAD(inputs, image); LOAD(inputs, noise);
            CHECK(policy_see(model, &seen, &features));
            puts(policy_error());
            for (seen.image_dim0 = 3; seen.image_dim0 > 0; seen.image_dim0 -= 2) {
                CHECK(!policy_see(model, &seen, &features) && !policy_self_test(model));
                CHECK(!policy_act(model, &given, &taken));
                policy_see_each_shape(model, shape);
                CHECK(shape[0] == seen.image_dim0 && shape[1] == 64);
                SAVE(outputs, action);
            }
            CHECK(!policy_get_state(model, &state) && !memcmp(context, each, sizeof context));
            policy_close(model);
            return 0;
        }
    """
    library = policies.declaration("ModelLibrary('policy'")
    programs.declare(project, f"[{library}]", code, see=policies.encoder(), act=policies.denoiser()).scons()
    (x := np.random.default_rng(0).random((7, 64), "f")).tofile(project / "x")
    assert "image_dim0 is 2, and it was built for [1, 3]" in programs.run(project)
    act = "act", {"noise": x[3:], "row": np.int32(1)}
    results = policies.expected(project, [("see", {"image": x[:3]}), act, ("see", {"image": x[:1]}), act])
    for found, wanted in zip(np.fromfile(project / "y", "f").reshape(2, 4, 64), results[1::2]):
        graphs.assert_close({"action": found}, wanted)


@pytest.mark.parametrize("artifact", ["m_tinygrad.pkl", "libm.so"])
def test_loops_and_branches_on_nvidia(project, artifact):
    builder = "env.ModelLibrary('{0}.onnx', shared=True)" if artifact == "libm.so" else "env.TinygradModel('{0}.onnx')"
    models = {"m": control_flow.branches(), "n": control_flow.settling()}
    project.declare("; ".join(map(builder.format, models)), **models).scons("profile=cuda", env=fake_cuda.variables())
    code = f"""
        import numpy as np, scons_tinygrad
        from support import graphs
        for name in "mn":
            model = scons_tinygrad.load({artifact!r}.replace("m", name))
            for seed in range(8):
                graphs.assert_matches(model, f"{{name}}.onnx", seed=seed)
    """
    assert fake_cuda.run(project, code) == ""


def test_tinygrads_kernels_compute_both_branches(builder):
    model = builder.build(control_flow.branches(), optimize=False)
    for seed in range(8):
        graphs.assert_matches(model, builder / "m.onnx", seed=seed)
