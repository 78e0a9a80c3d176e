"""Ranges of sizes and state that grows: on NVIDIA, in halves and integers, from C, and across entries."""

import pickle

import numpy as np
import pytest
from onnxruntime import quantization

from support import decoders, fake_cuda, graphs, programs, ranged_cases
from support.control_flow import with_weights
from support.texts import model_of

DECODER = f"shapes={decoders.shapes()}, state={decoders.STATE}"


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", ranged_cases.CASES)
def test_every_size_on_nvidia(project, name, precision):
    model, shapes = ranged_cases.model_and_shapes(name)
    line = f"env.TinygradModel('m.onnx', shapes={shapes}, precision={precision!r})"
    project.declare(line, m=model).scons("profile=cuda", env=fake_cuda.variables())
    code = f"""
        import scons_tinygrad
        from support import ranged_cases
        model = scons_tinygrad.load("m_tinygrad.pkl")
        ranged_cases.assert_right_at_any_size(model, "m.onnx", {shapes}, {2e-2 if precision else 1e-4}, rounds=6)
    """
    assert fake_cuda.run(project, code) == ""


@pytest.mark.parametrize("artifact", ["m_tinygrad.pkl", "libm.so"])
@pytest.mark.parametrize(("form", "precision"), [("plain", None), ("fused", None), ("plain", "fp16"), ("halves", None)])
def test_a_decoder_on_nvidia(project, artifact, form, precision):
    model = decoders.in_halves(decoders.plain()) if form == "halves" else getattr(decoders, form)()
    builder = "ModelLibrary('m.onnx', shared=True" if artifact == "libm.so" else "TinygradModel('m.onnx'"
    line = f"env.{builder}, {DECODER}, precision={precision!r})"
    project.declare(line, m=model).scons("profile=cuda", env=fake_cuda.variables())
    code = f"""
        import scons_tinygrad
        from support import decoders
        tolerance = {1e-2 if precision or form == "halves" else 1e-4}
        decoders.assert_follows(scons_tinygrad.load({artifact!r}), "m.onnx", tolerance=tolerance)
    """
    assert fake_cuda.run(project, code) == ""


@pytest.mark.parametrize("name", ["layers", "pictures", "masked", "selection"])
def test_a_library_takes_and_gives_dense_arrays(builder, name):
    model, shapes = ranged_cases.model_and_shapes(name)
    loaded = builder.build(model, shapes=shapes, is_library=True)
    ranged_cases.assert_right_at_any_size(loaded, builder / "m.onnx", shapes)


@pytest.mark.parametrize("name", ["layers", "pictures"])
def test_a_quantised_model_takes_ranges(builder, name):
    model, shapes = ranged_cases.model_and_shapes(name)
    builder.save("float", model)
    shape = [side if isinstance(side, int) else side[1] for side in shapes["x"]]
    frames = iter([{"x": np.random.default_rng(0).standard_normal(shape, "f")}])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(frames, None)})()
    quantization.quantize_static(builder / "float.onnx", builder / "m.onnx", reader)
    loaded = builder.build(shapes=shapes)
    assert builder.manifest()["verification"]["layers_checked"]
    for size in (3, 9, 20):
        given = {
            "x": np.random.default_rng(size).standard_normal(
                [2, *shape[1:2], size, size] if name == "pictures" else (2, size, 24), "f"
            )
        }
        graphs.assert_close(loaded(given), graphs.reference(builder / "m.onnx", given), 3e-2)


def test_a_program_feeds_a_decoder_until_it_is_full_and_rewinds_it(project):
    code = """
        #include "m.h"
        static int64_t ids[M_IDS_SIZE], mask[M_MASK_SIZE + 1];
        static float logits[M_LOGITS_SIZE], again[M_LOGITS_DIM2];
        int main(void) {
            m_model *model = m_open(0);
            m_inputs inputs = {.ids = ids, .mask = mask};
            m_outputs outputs = {logits};
            int64_t counts[] = {20, 1, 20, 20, 8, 1}, shape[3], length;
            m_state state = {.past = &length};
            FILE *given = fopen("x", "rb"), *results = fopen("y", "wb");
            for (int place = 0; place <= M_MASK_SIZE; place++) mask[place] = 1;
            for (int call = 0; call < 6; call++) {
                inputs.mask_dim1 += inputs.ids_dim1 = counts[call];
                CHECK(fread(ids, sizeof *ids, counts[call], given) && !m_run(model, &inputs, &outputs));
                m_logits_shape(model, shape);
                CHECK(shape[1] == counts[call] && fwrite(logits, sizeof again, shape[1], results));
                CHECK(!m_self_test(model));
            }
            memcpy(again, logits, sizeof again);
            for (inputs.mask_dim1 = 70; inputs.mask_dim1 < 72; inputs.mask_dim1++)
                CHECK(m_run(model, &inputs, &outputs) && puts(m_error()));
            inputs.mask_dim1 = 70, inputs.ids_dim1 = 21;
            CHECK(m_run(model, &inputs, &outputs) && puts(m_error()));
            CHECK(!m_get_state(model, &state) && length-- == 70 && !m_set_state(model, &state));
            inputs.ids_dim1 = 1;
            CHECK(!m_run(model, &inputs, &outputs) && !memcmp(again, logits, sizeof again));
            length = -5;
            CHECK(!m_set_state(model, &state) && m_run(model, &inputs, &outputs));
            m_close(model);
            return 0;
        }
    """
    programs.declare(project, f"[env.ModelLibrary('m.onnx', {DECODER})]", code, m=decoders.plain()).scons()
    given = decoders.calls([20, 1, 20, 20, 8, 1])
    np.concatenate([inputs["ids"][0] for inputs in given]).tofile(project / "x")
    first, second, third = programs.run(project).splitlines()
    assert first == second and "state 'past.key' is full" in first
    assert "ids_dim1 is 21, and it was built for 1 to 20" in third
    wanted = np.concatenate([own["logits"][0] for own in decoders.expected(project / "m.onnx", given)])
    graphs.assert_close({"y": np.fromfile(project / "y", "f").reshape(70, -1)}, {"y": wanted})
    with pytest.raises(ValueError, match=r"Use scons_tinygrad\.load"):
        project.declare(f"env.TinygradModel('m.onnx', {DECODER})").scons()
        pickle.loads(next(project.path.glob("m_tinygrad.pkl.data*")).read_bytes())


def test_outputs_may_lie_end_to_end_and_are_refused_where_they_overlap(project):
    model = model_of("""(float[n] x, float[1] total) => (minus, sums, next_total) {
        minus = Neg(x)  sums = Add(x, total)  next_total = Add(total, ReduceSum(x)) }""")
    code = """
        #include "m.h"
        int main(void) {
            m_model *model = m_open(0);
            float all[9] = {1, 2, 4};
            m_inputs inputs = {.x = all, .x_dim0 = 3};
            CHECK(m_run(model, &inputs, &(m_outputs){.minus = all + 3, .sums = all + 5}) && puts(m_error()));
            CHECK(m_run(model, &inputs, &(m_outputs){.minus = all + 2, .sums = all + 6}) && puts(m_error()));
            CHECK(!m_run(model, &inputs, &(m_outputs){.minus = all + 3, .sums = all + 6}));
            CHECK(!memcmp(all, (float[]){1, 2, 4, -1, -2, -4, 1, 2, 4}, sizeof all));
            CHECK(!m_run(model, &inputs, &(m_outputs){.minus = all + 3, .sums = all + 6}) && all[8] == 11);
            inputs.x_dim0 = 0;
            CHECK(!m_run(model, &inputs, &(m_outputs){.minus = all, .sums = all}));
            m_close(model);
            return 0;
        }
    """
    line = "[env.ModelLibrary('m.onnx', shapes={'x': (range(20),)}, state={'*': 'next_*'})]"
    programs.declare(project, line, code, m=model).scons()
    first, second = programs.run(project).splitlines()
    assert "'sums' overlaps output 'minus'. Give it 3 elements" in first and "'minus' overlaps input 'x'" in second


@pytest.mark.parametrize("profile", ["cpu", "cross-cuda"])
def test_one_entry_sets_the_length_of_the_state_that_another_reads(project, profile):
    see = with_weights("(float[n,8] x) => (features) { features = Tanh(MatMul(x, w)) }", w=(8, 24))
    act = model_of("""(float[1,24] q, float[length,24] context, float[length] gain) => (y) {
        y = MatMul(Softmax(Mul(MatMul(q, Transpose(context)), gain)), context) }""")
    line = """env.TinygradModel('m.pkl', entries={'see': 'see.onnx', 'act': 'act.onnx'}, state={'context': 'features'},
        shapes={'x': (range(1, 40), 8), 'context': (range(1, 31), 24)})"""
    project.declare(line, see=see, act=act).scons(f"profile={profile}")
    assert all(own["verification"]["samples"] > 4 for own in project.manifest("m.pkl")["others"])
    if profile != "cpu":
        return
    entries, random = project.load("m.pkl").entries, np.random.default_rng(0)
    for count in (30, 3, 17):
        x, given = random.random((count, 8), "f"), {"q": random.random((1, 24), "f"), "gain": random.random(count, "f")}
        entries["see"](x=x)
        with pytest.raises(Exception, match="state 'context' is full"):
            entries["see"](x=np.ones((31, 8), "f"))
        with pytest.raises(Exception, match="'gain' is not as long as the state"):
            entries["act"](given | {"gain": given["gain"][1:]})
        context = graphs.reference(project / "see.onnx", {"x": x})["features"]
        graphs.assert_close(entries["act"](given), graphs.reference(project / "act.onnx", given | {"context": context}))
