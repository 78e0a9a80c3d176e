"""Small language models with a cache, in the two forms that exporters write, and onnxruntime's run of them."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from . import graphs
from .control_flow import with_weights

WORDS, WIDTH, HEADS, GROUPS, SIZE = 50, 32, 4, 2, 8
STATE = {"past.*": "present.*"}
_CACHE = f"[1,{GROUPS},past,{SIZE}]"
_INPUTS = f"int64[1,tokens] ids, int64[1,total] mask, float{_CACHE} past_key, float{_CACHE} past_value"
_OUTPUTS = "logits, float[1,2,total,8] present_key, float[1,2,total,8] present_value"
_START = "x = Gather(table, ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)"
_END = "logits = MatMul(Add(x, MatMul(attended, wo)), head)"
_SHAPES = {"table": (WORDS, WIDTH), "wq": (WIDTH, WIDTH), "wo": (WIDTH, WIDTH), "head": (WIDTH, WORDS)}
_SHAPES |= dict.fromkeys(("wk", "wv"), (WIDTH, GROUPS * SIZE))


def shapes(tokens=20, cache=70):
    return {"ids": (1, range(1, tokens + 1)), "past.key": (1, GROUPS, range(cache + 1), SIZE)}


def _finished(body, **more):
    model = with_weights(f"({_INPUTS}) => ({_OUTPUTS}) {{ {_START}  {body}  {_END} }}", **_SHAPES, **more)
    table = model.graph.initializer[0]
    table.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table) * 8, "table"))
    dotted = {f"{time}_{side}": f"{time}.{side}" for time in ("past", "present") for side in ("key", "value")}
    return renamed(model, dotted)


def renamed(model, names):
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in own] for own in (node.input, node.output))
    return model


def plain():
    """Has what PyTorch's export has: a Concat for the cache, repeated heads, scaled keys, and a mask from Range."""

    def heads(x):
        return f"Transpose<perm=[0,2,1,3]>(Reshape({x}, Concat<axis=0>([1], count, [-1, {SIZE}])))"

    def repeated(x):
        spread = f"Expand(Unsqueeze({x}, [2]), Concat<axis=0>([1, {GROUPS}, {HEADS // GROUPS}], total, [{SIZE}]))"
        return f"Reshape({spread}, Concat<axis=0>([1, {HEADS}], total, [{SIZE}]))"

    return _finished(f"""
        count = Shape<start=1>(ids)  before = Shape<start=2, end=3>(past_key)  total = Add(before, count)
        present_key = Concat<axis=2>(past_key, {heads("k")})  present_value = Concat<axis=2>(past_value, {heads("v")})
        rows = Unsqueeze(Range(Squeeze(before), Squeeze(total), 1), [1])
        seen = And(LessOrEqual(Range(0, Squeeze(total), 1), rows), Cast<to=9>(mask))
        keys = Mul(Transpose<perm=[0,1,3,2]>({repeated("present_key")}), 0.35)
        shares = Softmax(Add(MatMul({heads("q")}, keys), Where(seen, 0.0, -100.0)))
        mixed = Transpose<perm=[0,2,1,3]>(MatMul(shares, {repeated("present_value")}))
        attended = Reshape(mixed, Concat<axis=0>([1], count, [-1]))
    """)


def fused(settings=""):
    """Has what onnxruntime's model builder writes."""
    body = f"""
        last = Cast<to=6>(Sub(ReduceSum<keepdims=0>(mask, [1]), 1))  total = Cast<to=6>(Gather(Shape(mask), 1))
        attended, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads={HEADS}, kv_num_heads={GROUPS}{settings}>(q, k, v, past_key, past_value, last, total)
    """
    return _finished(body)


def in_halves(model):
    """Returns the model with a cache of halves, which it casts at both ends of each Concat's new part."""
    nodes = []
    for node in model.graph.node:
        if node.output[0].startswith("present."):
            nodes.append(helper.make_node("Cast", [node.input[1]], [f"new {node.output[0]}"], to=TensorProto.FLOAT16))
            node.input[1] = f"new {node.output[0]}"
            nodes += [node, helper.make_node("Cast", node.output, [f"wide {node.output[0]}"], to=TensorProto.FLOAT)]
        else:
            node.input[:] = [f"wide {name}" if name.startswith("present.") else name for name in node.input]
            nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    for value in (*model.graph.input[2:], *model.graph.output[1:]):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model


def calls(counts, seed=0):
    """Returns the inputs of calls that each add so many tokens."""
    random, totals = np.random.default_rng(seed), np.cumsum(counts)
    return [
        {"ids": random.integers(WORDS, size=(1, count)), "mask": np.ones((1, total), np.int64)}
        for count, total in zip(counts, totals)
    ]


def expected(path, given):
    state, found = dict.fromkeys(("past.key", "past.value"), np.zeros((1, GROUPS, 0, SIZE), "f")), []
    for inputs in given:
        outputs = graphs.reference(path, inputs | state)
        state = {name: outputs[name.replace("past", "present")] for name in state}
        found.append({"logits": outputs["logits"]})
    return found


def assert_follows(model, path, counts=(7, 1, 1, 20, 2, 1, 13, 1), tolerance=1e-4):
    for seed in range(2):
        model.reset()
        for inputs, wanted in zip(calls(counts, seed), expected(path, calls(counts, seed))):
            graphs.assert_close(model(inputs), wanted, tolerance)
