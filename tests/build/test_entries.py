"""Several models in one artifact, with state that leads from one to another."""

import numpy as np
import pytest

from scons_tinygrad import Error
from support import graphs, policies
from support.texts import model_of


@pytest.fixture(scope="module")
def policy(module_project):
    policies.declare(module_project).scons()
    return module_project


@pytest.mark.xdist_group("entries")
def test_state_leads_from_one_entry_to_another(policy):
    model = policy.load()
    policies.assert_follows(model, policy)
    assert model.state == policies.STATE and list(model.entries["see"].outputs) == ["each"]
    with pytest.raises(Error, match=r"it has the entries see, act. Use one, as in entries\['see'\]"):
        model(image=np.ones((1, 64), "f"))


@pytest.mark.xdist_group("entries")
def test_state_that_is_given_stays(policy):
    act, ones = policy.load().entries["act"], np.ones((1, 64), "f")
    inputs = {"noise": np.zeros((4, 64), "f"), "memory": 0 * ones, "row": np.array(0, np.int32)}
    expected = {"action": graphs.reference(policy / "act.onnx", inputs | {"context": ones})["action"]}
    graphs.assert_close(act(inputs, context=ones), expected)
    ones[:] = 5
    graphs.assert_close(act(inputs), expected)


@pytest.mark.xdist_group("entries")
def test_the_commands_take_each_part(policy):
    assert policy.command_json("verify", "m_tinygrad.pkl", "--record")["failures"] == []
    shown = policy.command("inspect", "m_tinygrad.pkl")
    assert "see:3" in shown and "features of another entry feeds context" in shown
    assert "the parts see:1, see:3, act. Name one of them" in policy.command("bench", "m_tinygrad.pkl", status=1)
    kernels = policy.command_json("profile", "m_tinygrad.pkl", "--part", "act", "--runs", "1")["kernels"]
    assert "matmul_4_64_64" in [kernel["name"] for kernel in kernels]
    layers = policy.command_json("layers", "m_tinygrad.pkl", "--part", "see:3", "--onnx", "see.onnx")["layers"]
    assert any(layer["stored"] for layer in layers) and not any(layer["wrong"] for layer in layers)
    found = policy.command_json("verify", "m_tinygrad.pkl", "--part", "act", "--onnx", "act.onnx")
    assert found["artifacts"]["m_tinygrad.pkl"]["errors"]["act: action"] < 1e-5


@pytest.mark.xdist_group("entries")
def test_progress_names_the_variant_and_the_sample(policy):
    log = (policy / "build/tinygrad/m_tinygrad.pkl/log.txt").read_text()
    assert "see:3: reading the model" in log and "act: verify, sample 2 of" in log


def test_each_entry_has_its_own_source_and_samples(project):
    policies.declare(project).scons()
    project.command("known-good", "m_tinygrad.pkl", "good.npz", "--part", "see:3")
    assert "known_good/see" in policies.declare(project, more="known_good={'see': 'good.npz'}").scons().compiles[0]
    assert [own["verification"]["known_good"] for own in project.manifest()["others"]] == [True, False]
    assert not project.scons().compiles
    project.save("act", model_of("(float[1,65] context, float memory) => (next_memory) { next_memory = Neg(memory) }"))
    assert "stale: act.onnx" in project.command("verify", "m_tinygrad.pkl", status=1)
    assert "and input 'context' of act (float32 (1, 65)) cannot be one state" in project.refusal()
    project.save("act", model_of("(float[1,64] context, float memory) => (next_memory) { next_memory = Odd(memory) }"))
    assert "] act.onnx, the entry 'act': unsupported operators: Odd" in project.refusal()


def test_an_argument_may_name_one_entrys_tensor(project):
    entries = {"one": "m.onnx", "many": "m.onnx"}
    line = f"env.TinygradModel('m.pkl', entries={entries}, shapes={{'x': (1, 2), 'many/x': (3, 2)}}, outputs='many/t')"
    project.declare(line, m=model_of("(float[n,2] x) => (y) { t = Neg(x)  y = Exp(t) }")).scons()
    entries = project.load("m.pkl").entries
    assert entries["one"](x=[[0, 0]])["y"].tolist() == [[1, 1]]
    assert entries["many"](x=[[1, 2]] * 3)["t"].tolist() == [[-1, -2]] * 3


def test_each_entry_checks_shared_state_against_its_own_table(project):
    line = "env.TinygradModel('m.pkl', entries={'long': 'long.onnx', 'short': 'short.onnx'})"
    long = model_of("(float[9] x, int64 i) => (y, next_i) { y = Gather(x, i)  next_i = Identity(i) }")
    project.declare(line, long=long, short=model_of("(float[4] x, int64 i) => (y) { y = Gather(x, i) }")).scons()
    entries = project.load("m.pkl").entries
    assert entries["long"](x=[*range(10, 19)], i=7)["y"] == 17
    with pytest.raises(Error, match="an index beyond its tensor"):
        entries["short"](x=[0] * 4)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("TinygradModel('m.onnx', entries={'a': 'm.onnx'})", "Give only a target beside it"),
        ("TinygradModel('m.pkl', entries={'A b': 'm.onnx'})", "'A b' cannot name an entry"),
        ("TinygradModel('m.pkl', entries={'a': 'm.onnx'}, inputs='x.npz')", "with a file for each entry"),
        ("TinygradModel('m.pkl', entries={'a': 'm.onnx'}, shapes={'b/x': (1, 8)})", "'b/x', which no entry has"),
        ("ModelLibrary('m', entries={'open': 'm.onnx'})", "in C, the name 'open' is taken"),
        ("Thneed('m.onnx', shapes={'x': ([1, 2], 8)})", "only TinygradModel and ModelLibrary take sizes that vary"),
    ],
)
def test_refusals(project, line, complaint):
    assert complaint in project.declare(f"env.{line}", m=graphs.dense()).refusal()
