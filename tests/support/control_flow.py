"""Models whose loops and branches depend on the data."""

import numpy as np
import onnx

from .texts import model_of


def with_weights(text, **shapes):
    model, random = model_of(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def counting_down(name, start, more=""):
    """Returns a Loop with no count, which subtracts one for as long as its number is not zero."""
    return f"""{name}_left, {name} = Loop<body={name}_body (int64 {name}_i, bool {name}_c, float {name}_n,
            float {name}_s) => (bool {name}_d, float {name}_m, float {name}_t) {{
        {name}_m = Sub({name}_n, 1.0)  {more}  {name}_t = Add({name}_s, {"inner" if more else "1.0"})
        {name}_d = Not(Equal({name}_m, 0.0)) }}>(, Not(Equal({start}, 0.0)), {start}, 0.0)"""


def _inner_loop(outer):
    """Its start seems to depend on the outer loop, so that it cannot be moved out of that."""
    return f"own = Add(columns, Mul({outer}_n, 0.0))  {counting_down('inner', 'own')}"


def nested_loops():
    """Multiplies two whole numbers by counting. A negative one never counts down to zero."""
    outer = counting_down("y", "rows", _inner_loop("y"))
    return model_of(f"""(int32 a, int32 b, float sum) => (y, next_sum) {{
        rows = Cast<to=1>(a)  columns = Cast<to=1>(b)  {outer}  next_sum = Add(sum, y) }}""")


def settling():
    """Iterates until little changes, and stacks each iteration's change."""
    text = """(float[40,96] x) => (y, changes) {
        y, changes = Loop<body=b (int64 i, bool c, float[40,96] v) => (bool d, float[40,96] u, float change) {
            u = Tanh(Add(Mul(MatMul(v, w), 0.2), x))  change = ReduceMax<keepdims=0>(Abs(Sub(u, v)))
            d = Greater(change, 0.01) }>(9223372036854775807, Greater(1, 0), x) }"""
    return with_weights(text, w=(96, 96))


def branches():
    """The first branch holds another If, and the last If has the first one's condition and needs its result."""
    text = """(float[64,128] x, bool[1] p, bool q) => (y, z) {
        y = If<then_branch=t () => (float[64,128] r) {
                   h = Relu(MatMul(x, w))
                   r = If<then_branch=tt () => (float[64,128] rr) { rr = MatMul(h, v) },
                          else_branch=te () => (float[64,128] rs) { rs = Neg(h) }>(q) },
               else_branch=e () => (float[64,128] s) { s = Softmax(MatMul(x, v)) }>(p)
        z = If<then_branch=u () => (float[64,128] a) { a = MatMul(Sin(y), w) },
               else_branch=f () => (float[64,128] b) { b = Identity(x) }>(p) }"""
    return with_weights(text, w=(128, 128), v=(128, 128))


def endless_branch():
    """With a = 2000 and b = 2000, its one branch takes more iterations than a call may."""
    outer = counting_down("r", "rows", _inner_loop("r"))
    return model_of(f"""(int32 a, int32 b, bool p) => (y) {{ rows = Cast<to=1>(a)  columns = Cast<to=1>(b)
        y = If<then_branch=t () => (float r) {{ {outer} }}, else_branch=e () => (float s) {{ s = Neg(rows) }}>(p) }}""")
