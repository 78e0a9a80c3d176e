"""Thneed files: ours, and ones written here in each older style."""

import json
import random
import struct

import numpy as np
import pytest

from scons_tinygrad import Error, load
from scons_tinygrad.formats import thneed
from scons_tinygrad.runtime import thneed_engine
from support import graphs, needs
from support.texts import model_of

SAMPLER = "const sampler_t s = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;\n"
DOUBLE = "__kernel void twice(__global float *o, __global float *x) { o[get_global_id(0)] = 2 * x[get_global_id(0)]; }"


def name_of(number):
    return struct.pack("Q", number).decode("latin-1")


def buffer(number, size, loaded=False, **image):
    return {"id": name_of(number), "arg_type": "float*", "size": size, "needs_load": loaded, **image}


def launch(name, size, *arguments, local=None):
    """An argument is an object's number, bytes for a scalar, or ("local", size)."""
    encoded = [
        name_of(a) if isinstance(a, int) else a.decode("latin-1") if isinstance(a, bytes) else "" for a in arguments
    ]
    sizes = [len(text) or argument[1] for text, argument in zip(encoded, arguments)]
    sizes_of_work = {"work_dim": len(size), "global_work_size": size, "local_work_size": local or [0] * len(size)}
    return {"name": name, **sizes_of_work, "num_args": len(encoded), "args": encoded, "args_size": sizes}


def encoded(header, blob=b""):
    text = json.dumps({"programs": {}, "binaries": [], **header}, ensure_ascii=False).encode("latin-1")
    return struct.pack("I", len(text)) + text + blob


def ports(size=16, **inputs):
    listed = [{"name": name, "buffer_id": name_of(number), "size": size} for name, number in inputs.items()]
    return {"inputs": listed[::-1], "outputs": [{"buffer_id": name_of(200), "size": size}]}


def doubling(**changes):
    return {
        "programs": {"twice": DOUBLE},
        "objects": [buffer(200, 16), buffer(1, 16)],
        "kernels": [launch("twice", [4], 200, 1)],
        **ports(x=1),
        **changes,
    }


def replay(path, inputs):
    """A reader that knows only the documented format."""
    cl, device = needs.opencl()
    data = path.read_bytes()
    end = 4 + struct.unpack("I", data[:4])[0]
    header, context, memory = json.loads(data[4:end].decode("latin-1")), cl.Context([device]), {}
    queue = cl.CommandQueue(context)
    for item in header["objects"]:
        content = data[end : end + item["size"]] if item["needs_load"] else bytes(item["size"])
        end += item["size"] * item["needs_load"]
        memory[item["id"]] = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=content)
    assert [port["name"] for port in reversed(header["inputs"])] == list(inputs)
    for port in header["inputs"]:
        cl.enqueue_copy(queue, memory[port["buffer_id"]], inputs[port["name"]])
    for item in header["kernels"]:
        kernel = cl.Kernel(cl.Program(context, header["programs"][item["name"]]).build(), item["name"])
        kernel(
            queue, item["global_work_size"][: item["work_dim"]], None, *(memory[argument] for argument in item["args"])
        )
    outputs = [np.empty(port["size"] // 4, np.float32) for port in header["outputs"]]
    for array, port in zip(outputs, header["outputs"]):
        cl.enqueue_copy(queue, array, memory[port["buffer_id"]])
    return outputs


@pytest.mark.parametrize("name", ["small", "go1_policy", "yunet_n_320_320"])
def test_exports_match_onnxruntime(project, name):
    needs.opencl()
    project.declare(
        "env.Thneed('m.onnx')", m=graphs.small_vision() if name == "small" else needs.shared_model(name)
    ).scons()
    assert not project.scons().compiles
    model = project.load("m.thneed")
    graphs.assert_matches(model, project / "m.onnx")
    inputs = graphs.inputs_for(model)
    expected = graphs.reference(project / "m.onnx", inputs)
    replayed = replay(project / "m.thneed", inputs)
    graphs.assert_close({key: array.reshape(expected[key].shape) for key, array in zip(expected, replayed)}, expected)


def test_the_commands_take_a_thneed_with_no_tinygrad_or_manifest(project):
    needs.opencl()
    project.declare("env.Thneed('m.onnx')", m=graphs.dense(), other=graphs.dense(1)).scons()
    env = project.hook("import sys; sys.modules['tinygrad'] = None")
    for _ in range(2):
        assert "x: float32 (1, 8)" in project.command("inspect", "m.thneed", env=env)
        assert "whole call" in project.command("bench", "m.thneed", env=env)
        assert "64x1x1" in project.command("profile", "m.thneed", env=env)
        assert project.command("verify", "m.thneed", "--onnx", "m.onnx", env=env).startswith("ok")
        assert "other.onnx" in project.command("verify", "m.thneed", "--onnx", "other.onnx", env=env, status=1)
        (project / "m.thneed.json").unlink(missing_ok=True)


def test_scalars_local_memory_and_named_inputs(tmp_path):
    needs.opencl()
    source = """__kernel void blend(__global float *o, __global float *a, __global float *b, __global float *w,
        __local float *shared, ushort add, uint scale, __global float *null) {
        int i = get_global_id(0), j = get_local_id(0);
        shared[j] = a[i] - b[i] * w[i];
        barrier(CLK_LOCAL_MEM_FENCE);
        o[i] = shared[1 - j] * scale + add + (null != 0); }"""
    kernel = launch(
        "blend", [4], 200, 1, 2, 3, ("local", 8), struct.pack("H", 300), struct.pack("I", 70000), 0, local=[2]
    )
    header = {
        "programs": {"blend": source},
        "objects": [buffer(200, 16), buffer(1, 16), buffer(2, 16), buffer(3, 16, True)],
        "kernels": [kernel],
        **ports(a=1, b=2),
    }
    a, b, weights = np.arange(12, dtype=np.float32).reshape(3, 4)
    (tmp_path / "x.thneed").write_bytes(encoded(header, weights.tobytes()))
    model = load(tmp_path / "x.thneed")
    assert list(model.inputs) == ["a", "b"]
    assert model(a=a, b=b)["output0"].tolist() == ((a - b * weights)[[1, 0, 3, 2]] * 70000 + 300).tolist()


def test_recorded_local_sizes_are_passed_unless_all_ones(project):
    needs.opencl()
    source = """__kernel void twice(__global float *o, __global float *x) {
        o[get_global_id(1) * 6 + get_global_id(0)] = 10 * get_local_id(1) + get_local_id(0); }"""

    def write(local):
        kernels, objects = [launch("twice", [6, 4], 200, 1, local=local)], [buffer(200, 96), buffer(1, 96)]
        header = doubling(programs={"twice": source}, kernels=kernels, objects=objects, **ports(96, x=1))
        (project / "x.thneed").write_bytes(encoded(header))

    for width, height in ((3, 2), (1, 2), (2, 1)):
        write([width, height])
        result = project.load("x.thneed")(x=np.zeros(24, np.float32))["output0"]
        assert result.tolist() == [10 * (y % height) + x % width for y in range(4) for x in range(6)]
    write([1, 1])
    assert project.command_json("profile", "x.thneed", "--runs", 1)["kernels"][0]["local_size"] is None


@pytest.mark.parametrize("precision", ["half", "float32", "FLOAT32"])
def test_images(tmp_path, monkeypatch, precision):
    needs.opencl()
    monkeypatch.setenv("FLOAT32", str(int(precision == "FLOAT32")))
    dtype, flag = (
        np.dtype(np.float16 if precision == "half" else np.float32),
        {"float32": True} if precision == "float32" else {},
    )
    pitch, pixel = 256, 4 * dtype.itemsize
    programs = {
        "combine": SAMPLER + """__kernel void combine(write_only image2d_t o, read_only image2d_t w,
            read_only image1d_t bias, __global float4 *x) {
            int2 at = (int2)(get_global_id(0), get_global_id(1));
            write_imagef(o, at, x[at.y * 3 + at.x] * read_imagef(w, s, at) + read_imagef(bias, s, at.x)); }""",
        "unpack": f"""__kernel void unpack(__global float *o,
            __global {"half" if precision == "half" else "float"} *rows) {{
            int i = get_global_id(0), at = i / 12 * {pitch // dtype.itemsize} + i % 12;
            o[i] = {"vload_half(at, rows)" if precision == "half" else "rows[at]"}; }}""",
    }  # fmt: skip
    plane = {"arg_type": "image2d_t", "width": 3, "height": 2, "row_pitch": pitch, **flag}
    objects = [
        *(buffer(200, 96), buffer(1, 96), buffer(2, 2 * pitch), buffer(3, 2 * pitch, buffer_id=name_of(2), **plane)),
        *(
            buffer(4, 2 * pitch, True, **plane),
            buffer(5, 3 * pixel, True, arg_type="image1d_t", width=3, height=0, row_pitch=0, **flag),
        ),
    ]
    weights, bias = np.arange(2 * pitch // dtype.itemsize, dtype=dtype).reshape(2, -1) % 16, np.arange(12, dtype=dtype)
    header = {
        "programs": programs,
        "objects": objects,
        "kernels": [launch("combine", [3, 2], 3, 4, 5, 1), launch("unpack", [24], 200, 2)],
        **ports(96, x=1),
    }
    (tmp_path / "x.thneed").write_bytes(encoded(header, weights.tobytes() + bias.tobytes()))
    x = np.arange(24, dtype=np.float32) / 2
    assert (
        load(tmp_path / "x.thneed")(x=x)["output0"].tolist()
        == (x.reshape(2, 12) * weights[:, :12] + bias).ravel().tolist()
    )


def test_old_style_inputs_and_the_two_halves(tmp_path):
    needs.opencl()
    bodies = {
        "zero_pad_image_float": "(__global float *o, __global float *x) { o[I] = x[I] + 1; }",
        "vision": "(__global half *o, __global float *x) { vstore_half(3 * x[I], I, o); }",
        "zero_pad_image_half": "(__global float *o, __global half *x) { o[I] = vload_half(I, x); }",
        "image2d_to_buffer_float": "(__global float *a, __global float *b, __global float *o) { o[I] = a[I] - b[I]; }",
    }
    kernels = [launch("zero_pad_image_float", [4], 10 + number, number) for number in (1, 2, 3)]
    kernels += [
        launch("vision", [4], 20, 11),
        launch("zero_pad_image_half", [4], 21, 20),
        launch("image2d_to_buffer_float", [4], 21, 12, 200),
    ]
    programs = {name: f"#define I get_global_id(0)\n__kernel void {name}{body}" for name, body in bodies.items()}
    objects = [buffer(number, 8 if number == 20 else 16) for number in (1, 2, 3, 11, 12, 13, 20, 21, 200)]
    path = tmp_path / "x.thneed"
    path.write_bytes(encoded({"programs": programs, "objects": objects, "kernels": kernels}))
    inputs = {f"input{number}": np.arange(4, dtype=np.float32) * (number + 1) for number in range(3)}
    assert load(path)(inputs)["output0"].tolist() == [2, 3, 4, 5]
    assert load(path, part="vision")(inputs)["vision"].tolist() == [3, 6, 9, 12]
    assert load(path, part="policy")(inputs, vision=np.full(4, 10, np.float16))["output0"].tolist() == [9, 7, 5, 3]


def test_device_binaries(tmp_path):
    cl, device = needs.opencl()
    (binary,) = cl.Program(cl.Context([device]), DOUBLE).build().get_info(cl.program_info.BINARIES)
    (tmp_path / "x.thneed").write_bytes(
        encoded(doubling(programs={}, binaries=[{"name": "twice", "length": len(binary)}]), binary)
    )
    assert load(tmp_path / "x.thneed")(x=np.arange(4, dtype=np.float32))["output0"].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encoded(doubling())[:50], "the header's length"),
        (encoded(doubling(objects=[buffer(200, 16), buffer(1, 16, True)]), b"abc"), "truncated: 3 of 16"),
        (encoded(doubling(objects=[buffer(200, 16), buffer(1, 1 << 50)])), "an object's size is"),
        (encoded(doubling(kernels=[launch("twice", [4], 200, 9)])), "uses the unknown object"),
        (encoded(doubling(kernels=[launch("twice", [1 << 30] * 3, 200, 1)])), "twice's work is"),
        (encoded(doubling(kernels=[launch("twice", [4], 200, 1, local=[-2])])), "twice's local size is -2"),
        (encoded(doubling(kernels=[launch("twice", [2, 2], 200, 1, local=[2])])), "local size lacks a dimension"),
        (encoded(doubling(kernels=[launch("twice", [4], 200, 1, local=[3])])), "kernel 'twice' cannot run"),
        (encoded(doubling(programs={"twice": "not C"})), "kernel 'twice' does not build"),
        (
            encoded(doubling(programs={}, binaries=[{"name": "twice", "length": 64}]), b"\x7fELF" + bytes(60)),
            "a binary for another GPU",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(project, data, message):
    needs.opencl()
    (project / "x.thneed").write_bytes(data)
    assert message in project.command("bench", "x.thneed", status=1)


def test_a_missing_driver(project):
    needs.opencl()
    (project / "x.thneed").write_bytes(encoded(doubling()))
    env = project.hook("import pyopencl; pyopencl.get_platforms = list")
    assert "no OpenCL driver was found" in project.command("bench", "x.thneed", env=env, status=1)


def test_the_parser_reads_or_refuses_anything(tmp_path):
    choose, path, refused = random.Random(0), tmp_path / "x.thneed", 0
    junk = [None, -1, 0, 1 << 70, 1.5, "", "x", "€", [], {}, [[]], True]

    def places(value):
        for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
            yield value, key
            yield from places(value[key])

    for _ in range(1500):
        header = doubling()
        parent, key = choose.choice(list(places(header)))
        if choose.random() < 0.2:
            del parent[key]
        else:
            parent[key] = choose.choice(junk)
        text = json.dumps(header).encode()
        path.write_bytes(struct.pack("I", len(text)) + text)
        try:
            recording = thneed.read(path)
        except Error:
            refused += 1
            continue
        sizes = {item["id"]: item["size"] for item in recording.objects}
        assert all(
            thneed_engine.spec_of(port).shape[0] * 4 <= sizes[port["buffer_id"]]
            for port in recording.inputs + recording.outputs
        )
    assert 900 < refused < 1500


def test_a_thneed_gives_nans(project):
    needs.opencl()
    text = "(float[8] cells, float[1] place) => (float[8] y) { y = ScatterElements(cells, Cast<to=6>(place), place) }"
    project.declare("env.Thneed('m.thneed', 'm.onnx')", m=model_of(text)).scons("profile=opencl")
    script = """
        import numpy as np, scons_tinygrad
        for place in (2.0, 9.0):
            print(scons_tinygrad.load("m.thneed")(cells=np.ones(8, "f"), place=[place])["y"].sum())
    """
    assert project.python(script).split() == ["9.0", "nan"]
