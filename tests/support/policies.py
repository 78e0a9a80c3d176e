"""A small policy in two parts, and what onnxruntime makes of a run of calls to them."""

import numpy as np
import pytest

from scons_tinygrad import Error

from . import graphs
from .control_flow import with_weights

STATE = {"context": "features", "memory": "next_memory"}


def encoder():
    """Its number of frames is open, and its features are their mean."""
    text = """(float[frames,64] image) => (features, each) {
        each = Tanh(MatMul(image, w))  features = ReduceMean(each, [0]) }"""
    return with_weights(text, w=(64, 64))


def denoiser():
    """It has the encoder's weights, a memory of its own, and an index that can fail a call."""
    text = """(float[4,64] noise, float[1,64] context, float[1,64] memory, int32 row) => (action, next_memory) {
        action = Add(MatMul(Add(noise, context), w), memory)
        next_memory = Mul(Gather(action, Reshape(Add(row, Cast<to=6>(1)), [1])), 0.5) }"""
    return with_weights(text, w=(64, 64))


def calls(seed=0):
    """Each is an entry's name and its inputs."""
    random = np.random.default_rng(seed)

    def see(frames):
        return "see", {"image": random.normal(size=(frames, 64)).astype("f")}

    def act():
        return "act", {"noise": random.normal(size=(4, 64)).astype("f"), "row": np.int32(random.integers(3))}

    return [act(), see(3), act(), act(), see(1), see(3), act(), see(1), act()]


def expected(folder, calls):
    state, results = dict.fromkeys(("context", "memory"), np.zeros((1, 64), "f")), []
    for entry, inputs in calls:
        if entry == "see":
            outputs = graphs.reference(folder / "see.onnx", inputs)
            state["context"] = outputs.pop("features")
        else:
            outputs = graphs.reference(folder / "act.onnx", {**inputs, **state, "row": np.array(inputs["row"])})
            state["memory"] = outputs.pop("next_memory")
        results.append(outputs)
    return results


def declaration(builder="TinygradModel('m_tinygrad.pkl'", more=""):
    entries = {"see": "see.onnx", "act": "act.onnx"}
    return f"env.{builder}, entries={entries}, state={STATE}, shapes={{'image': ([1, 3], 64)}}, {more})"


def declare(project, *arguments, **options):
    return project.declare(declaration(*arguments, **options), see=encoder(), act=denoiser())


def assert_follows(model, folder):
    """A call that fails, and one that is refused, must leave no trace."""
    for seed in (0, 1):
        model.reset()
        for (entry, inputs), wanted in zip(calls(seed), expected(folder, calls(seed))):
            graphs.assert_close(model.entries[entry](inputs), wanted)
            with pytest.raises(Error, match=r"entry 'act'.* index beyond"):
                model.entries["act"](noise=np.ones((4, 64), "f"), context=np.ones((1, 64), "f"), row=3)
            with pytest.raises(Error, match=r"'image' has the size 2 along axis 0, and it was built for \[1, 3\]"):
                model.entries["see"](image=np.ones((2, 64), "f"))
