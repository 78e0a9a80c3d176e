"""The OpenCL runtime: a device's limits, the cache of binaries, shared buffers, and tuning."""

import json
import re
import subprocess

import numpy as np
import pytest

from scons_tinygrad.runtime import c
from support import control_flow, graphs, needs, opencl, programs
from support.project import Project, flip_byte
from support.texts import model_of

TWO_LAYERS = "(float[1,256] x) => (y) { y = Softmax(MatMul(Relu(MatMul(x, first)), second)) }"
LAUNCH, READ = 0x11F0, 0x11F3  # OpenCL's types of command


def two_layers():
    return control_flow.with_weights(TWO_LAYERS, first=(256, 64), second=(64, 256))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    lines = """
        env["TINYGRAD_PROFILES"] = {"p": {"base": "cross-opencl:adreno", "platform": "x86_64-linux"}}
        env.TinygradBundle("all.tar", [env.TinygradModel("m.onnx"), env.ModelLibrary("m.onnx")[0]])
    """
    project = Project(tmp_path_factory.mktemp("opencl") / "robot").declare(lines, m=two_layers())
    no_tinygrad = {"OCL_ICD_VENDORS": "/absent"} | project.hook("import sys; sys.modules['tinygrad'] = None")
    project.scons("profile=p", "m_tinygrad.pkl.parts", "libm.a", env=no_tinygrad)
    project.scons("profile=p")
    return project


def noted(project, what, **settings):
    cache = settings.pop("cache", {})
    return opencl.run(project, opencl.MATCHES, opencl.other(notes=1, **settings) | cache).count(what)


@pytest.mark.xdist_group("opencl")
class TestBuilt:
    def test_a_device_with_no_fit_images_reads_buffers(self, built):
        assert noted(built, "makes an image") > 0
        assert noted(built, "makes an image", images=0) == noted(built, "makes an image", pixels=1000) == 0
        assert noted(built, "makes an image", extensions="cl_nv_compiler_options") == 0

    @pytest.mark.parametrize(
        ("settings", "complaint"),
        [
            ({"workgroup": 8, "name": "Tiny"}, 'and Tiny allows it 8. Build it with a profile that has "workgroup": 8'),
            ({"version": "OpenCL 1.1 old"}, "Install a driver for OpenCL 1.2 or later"),
            ({"bytes": 5000}, "one of its tensors has 65536 bytes"),
            ({"source": "\n#error no such thing\n", "driver": "1"}, "cannot compile the kernel matmul"),
            ({"abandoned": LAUNCH}, "abandoned its work with OUT_OF_RESOURCES"),
            ({"abandoned": READ}, "abandoned its work with OUT_OF_RESOURCES"),
        ],
    )
    def test_an_unfit_device_is_an_error(self, built, settings, complaint):
        assert complaint in opencl.refusal(built, opencl.other(**settings))

    def test_no_driver_and_no_device_are_errors(self, built):
        assert "there is no driver (/absent.so" in opencl.refusal(built, {"OPENCL_PATH": "/absent.so"})
        assert "its driver finds no device" in opencl.refusal(built, {"OCL_ICD_VENDORS": "/absent"})

    @pytest.mark.parametrize("artifact", ["m_tinygrad.pkl", "libm.a"])
    def test_a_driver_that_compiles_wrongly_is_found_out_before_the_first_frame(self, built, artifact):
        faulty = opencl.other(
            driver="2", source="\n#undef MULTIPLY_ADD\n#define MULTIPLY_ADD(a, b, c) (1.1f * a * b + c)\n"
        )
        assert "its test vectors fail" in opencl.refusal(built, faulty, artifact)
        assert "The installed set is unchanged" in built.command("install", "all.tar", "bad", env=faulty, status=1)
        assert not (built / "bad/current").exists()

    def test_the_cache_is_filled_by_install_and_survives_damage(self, built, tmp_path):
        cache = {"TINYGRAD_CACHE": tmp_path / "cache"}
        assert "libm.a has passed" in built.command("install", "all.tar", "robot", env=opencl.other() | cache)
        assert noted(built, "compiles", cache=cache) == 0
        (file,) = (tmp_path / "cache/opencl").iterdir()
        for damage in (lambda: flip_byte(file), lambda: file.write_bytes(file.read_bytes()[:1500])):
            damage()
            assert noted(built, "compiles", cache=cache) == 3
        assert noted(built, "compiles", cache=cache) == 0
        for version in "12":
            assert noted(built, "compiles", cache=cache, driver="long " * 60 + version) == 3
        assert noted(built, "compiles", cache={"TINYGRAD_CACHE": file}) == 3  # which cannot hold a folder
        built.command("cache", "--prune", 0, env=cache)
        built.command("verify", "libm.a", env=opencl.other() | cache)
        assert [*file.parent.iterdir()] == [file]

    def test_a_bare_pickle_and_the_commands(self, built):
        code = """
            import pickle
            from tinygrad import Tensor
            jit, x = pickle.load(open("m_tinygrad.pkl.data-0001-of-0001", "rb")), np.ones((1, 256), "f")
            for y in (jit(x=Tensor(x, device="NPY")), scons_tinygrad.load("m_tinygrad.pkl").tensors(x=x)["y"]):
                assert y.device == "CL"
                graphs.assert_close({"y": y.numpy()}, graphs.reference("m.onnx", {"x": x}))
        """
        assert opencl.run(built, code) == ""
        assert all(
            kernel["ms"] > 0 for kernel in built.command_json("profile", "m_tinygrad.pkl", "--runs", 1)["kernels"]
        )
        assert "WRONG" not in built.command("layers", "m_tinygrad.pkl", "--onnx", "m.onnx")


def test_a_native_build_keeps_to_its_devices_family_and_limits(project):
    env = opencl.other(workgroup=8, name="Mali-G610 r0p0")
    # The build passes on only the variables that say where things are.
    settings = {name: str(value) for name, value in env.items()}
    hook = project.hook(f"import os; os.environ.update({settings})")
    project.declare("env.TinygradModel('m.onnx')", m=two_layers()).scons("profile=opencl", env=hook)
    assert project.manifest()["target"]["arch"] == "mali" and project.manifest()["verification"]["checked_on_target"]
    assert opencl.run(project, opencl.MATCHES, env) == ""


def test_a_device_with_no_float64_is_an_error(builder, project):
    builder.build(model_of("(double[4] x) => (y) { y = Neg(x) }"), profile="cross-opencl")
    assert "computes in float64" in opencl.refusal(
        project, opencl.other(extensions="cl_khr_fp16"), builder / "m_tinygrad.pkl"
    )


def test_the_runtimes_numbers_are_those_of_the_specifications_headers(tmp_path):
    opencl.headers()
    text = c.source_of("opencl_driver.c") + c.source_of("opencl_sharing.c")
    numbers = dict(re.findall(r"\b(CL_\w+) = ([^,]+),", text))
    del numbers["CL_MEM_DMABUF_HOST_PTR_QCOM"]  # which is only in Qualcomm's own header
    for first, listed in zip((-1, -30), re.findall(r"const char of_\w+\[\] =([^;]+);", text)):
        numbers |= {f"CL_{name}": first - place for place, name in enumerate(re.findall(r"([A-Z_]+)\\0", listed))}
    assert len(numbers) > 90
    lines = (f'_Static_assert({name} == ({number}), "{name}");' for name, number in numbers.items())
    source = "\n".join(["#define CL_TARGET_OPENCL_VERSION 120\n#include <CL/cl_ext.h>", *lines])
    subprocess.run([needs.program("gcc"), "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)


SHARING = """
    #define CL_TARGET_OPENCL_VERSION 120
    #include <CL/cl.h>
    #include <pthread.h>
    #include <sys/mman.h>
    #include <sys/wait.h>
    #include <unistd.h>
    #include "m.h"
    static float x[M_X_SIZE], y[M_Y_SIZE];
    static float unaligned[M_X_SIZE + 1] __attribute__((aligned(16)));
    static void step(m_model *model, const char *title, const float *input, float *output) {
        m_inputs inputs = {input};
        m_outputs outputs = {output};
        printf("%s:\\n", title);
        if (m_run(model, &inputs, &outputs)) puts(m_error());
        puts("ends");
    }
    static void *complete_later(void *event) { return usleep(100000), clSetUserEventStatus(event, CL_COMPLETE), NULL; }
    int main(void) {
        cl_platform_id platform;
        cl_device_id device;
        CHECK(!clGetPlatformIDs(1, &platform, NULL) && !clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
        cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
        cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
        m_model *model = m_open_on(queue), *other = m_open(0);
        FILE *results = fopen("y", "wb");
        LOAD(fopen("x", "rb"), x);
        cl_mem given = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof x, x, NULL);
        cl_mem taken = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof x + sizeof y, NULL, NULL);
        float *input = m_share_buffer(model, given), *output = m_share_buffer(model, taken);
        CHECK(input && output && input == m_share_buffer(model, given));
        CHECK(!m_share_buffer(other, given) && strstr(m_error(), "another context"));

        step(model, "shared", input, output + M_X_SIZE);
        CHECK(!clEnqueueReadBuffer(queue, taken, 1, sizeof x, sizeof y, y, 0, NULL, NULL));
        SAVE(results, y);
        step(model, "short", input + 1, y);
        step(model, "host", x, y);
        SAVE(results, y);
        memcpy(unaligned + 1, x, sizeof x);
        cl_mem over_host = clCreateBuffer(context, CL_MEM_USE_HOST_PTR, sizeof x, unaligned + 1, NULL);
        step(model, "unaligned", m_share_buffer(model, over_host), y);
        SAVE(results, y);

        static float late[M_X_SIZE];  // the queue's earlier work has yet to fill it when the step starts
        cl_event gate = clCreateUserEvent(context, NULL);
        pthread_t opener;
        CHECK(!clEnqueueReadBuffer(queue, given, 0, 0, sizeof late, late, 1, &gate, NULL));
        CHECK(!pthread_create(&opener, NULL, complete_later, gate));
        CHECK(!m_run(model, &(m_inputs){late}, &(m_outputs){y}) && !pthread_join(opener, NULL));
        SAVE(results, y);

        int descriptor = memfd_create("frame", 0);
        CHECK(!ftruncate(descriptor, sizeof x));
        float *mapped = mmap(NULL, sizeof x, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
        float *frame = m_share_dma_buf(other, descriptor, mapped, sizeof x);
        memcpy(mapped, x, sizeof x);
        step(other, "dma", frame, y);
        SAVE(results, y);
        step(other, "foreign", input, y);

        int status;
        if (!fork()) {
            alarm(20);
            int is_refused = m_run(other, &(m_inputs){x}, &(m_outputs){y}) && strstr(m_error(), "forked") && !m_open(0);
            m_close(other), _exit(!is_refused);
        }
        CHECK(wait(&status) > 0 && !status);
        m_close(model), m_close(other);
        return fclose(results);
    }
"""


def test_a_library_reads_the_callers_buffers_in_place_and_allocates_nothing(project):
    opencl.headers()
    library = "[env.ModelLibrary('m.onnx', profile='cross-opencl')]"
    programs.declare(project, library, SHARING, settings="LIBS=[':libOpenCL.so.1']", m=two_layers()).scons()
    (x := np.random.default_rng(0).normal(size=(1, 256)).astype("f")).tofile(project / "x")
    expected = graphs.reference(project / "m.onnx", {"x": x})["y"]
    for extension in ("cl_arm_import_memory_dma_buf", "cl_qcom_ion_host_ptr", "cl_arm_import_memory_dma_buf_2"):
        output = programs.run(project, env=opencl.other(notes=1, extensions=f"cl_khr_icd {extension}"))
        calls = dict(re.findall(r"(?ms)^(\w+):\n(.*?)^ends", output))
        assert "a shared buffer has 1024 bytes, and 1028 are needed" in calls.pop("short")
        assert "a pointer is to no buffer that this instance shares" in calls.pop("foreign")
        assert calls.pop("dma") == ("uploads\n" if extension.endswith("_2") else "")
        assert calls == {"shared": "copies\n", "host": "uploads\n", "unaligned": "copies\n"}
        graphs.assert_close({"y": np.fromfile(project / "y", "f").reshape(5, -1)}, {"y": expected.repeat(5, 0)})


def test_tuning_records_tiles_that_a_cross_build_takes(project):
    needs.opencl()
    project.declare("env.TinygradModel('m.onnx')", m=graphs.dense())
    project.scons("profile=opencl:adreno", env={"TINYGRAD_TUNE": 1})
    record = json.loads((project / "tuning.json").read_text())
    (entry,) = record["artifacts"]["m_tinygrad.pkl"]["CL:adreno"].values()
    assert entry["beam"] == 1 and len(entry["tile"]) == 4
    entry["tile"] = [1, 8, 1, 64]
    (project / "tuning.json").write_text(json.dumps(record))
    project.scons("profile=cross-opencl:adreno")
    assert project.command_json("profile", "m_tinygrad.pkl", "--runs", 1)["kernels"][0]["local_size"] == [64, 1, 1]
    assert opencl.run(project, opencl.MATCHES) == ""


def record_that_ours_won(project):
    record = json.loads((project / "tuning.json").read_text())
    (entries,) = record["artifacts"]["m_tinygrad.pkl"].values()
    (model_id,) = (name for name in entries if name.startswith("model_"))
    record["artifacts"]["m_tinygrad.pkl"] = {"QCOM:a630": {model_id: {"optimize": True}}}
    (project / "tuning.json").write_text(json.dumps(record))


def test_qcom_times_both_kinds_of_kernel_and_follows_the_record(project):
    """tinygrad's OpenCL device stands in for its QCOM one while they are timed."""
    needs.opencl(), needs.package("tinymesa")
    stand_in = {"base": "qcom", "device": "CL", "images": False, "flags": {"NOLOCALS": 0, "FLOAT16": 0}}
    line = f"env.TinygradModel('m.onnx', TINYGRAD_PROFILES={{'p': {stand_in}}})"
    output = project.declare(line, m=graphs.dense()).scons("profile=p", env={"TINYGRAD_TUNE": 1}).output
    ours, theirs, winner = re.search(r"takes (\S+) ms with our kernels and (\S+) ms .* use (\w+)", output).groups()
    assert (winner == "ours") == (float(ours) < 0.97 * float(theirs)) == bool(project.manifest()["program"])

    record_that_ours_won(project)
    project.save("m", graphs.dense(seed=1))
    project.scons("profile=cross-qcom")
    manifest = project.manifest()
    assert (manifest["target"]["device"], manifest["target"]["arch"], manifest["tinygrad"]) == ("CL", "adreno", None)
    assert manifest["verification"]["precision"] == {"y": "fp16"} and manifest["outputs"][0]["device"] == "QCOM"
    assert opencl.run(project, opencl.MATCHES.replace("onnx'", "onnx', 1e-2")) == ""

    project.save("m", graphs.dense(width=20))
    assert "has changed since it was tuned" in project.scons("profile=cross-qcom").output
    assert project.manifest()["target"]["device"] == "QCOM"
