"""`ModelLibrary`: real programs, linked by real compilers, beside onnxruntime and the pickle."""

import platform
import re
import shutil
import struct
import sys
import textwrap

import numpy as np
import onnx
import pytest

from scons_tinygrad.library.names import Namer
from support import cameras, fake_cuda, graphs, needs, programs
from support.graphs import Graph
from support.programs import ONE_STEP
from support.project import Project, flip_byte
from support.texts import model_of

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux")
SHAPE = (1, 8, 40, 40)


def convolutions(seed=0):
    """Large enough for threads."""
    graph = Graph(seed=seed)
    x = graph.op("Relu", graph.op("Conv", graph.input(SHAPE, "x"), graph.weights(24, 8, 3, 3), pads=[1] * 4))
    graph.output(graph.op("Tanh", graph.op("Conv", x, graph.weights(8, 24, 3, 3))), "y")
    return graph.model()


def one_step(project, *command, **options):
    """With what onnxruntime gives."""
    x = np.random.default_rng(0).normal(0, 1, SHAPE).astype(np.float32)
    x.tofile(project / "x")
    project.run(*command or [project / "main"], **options)
    expected = graphs.reference(project / "m.onnx", {"x": x})["y"]
    np.testing.assert_allclose(found := np.fromfile(project / "y", np.float32), expected.ravel(), atol=2e-5)
    return x, found


@pytest.mark.parametrize(
    ("file", "settings", "arguments"),
    [("main.c", "", ""), ("main.cpp", "CXX='clang++-19'", "shared=True, profile='cpu-llvm'")],
)
def test_a_program_gives_the_pickles_bits_on_any_number_of_threads(project, file, settings, arguments):
    needs.program("clang-19")
    libraries = f"[env.ModelLibrary('m.onnx', {arguments})] * bool(env.TinygradModel('m.onnx'))"
    programs.declare(project, libraries, ONE_STEP, file=file, settings=settings, m=convolutions()).scons("-j2")
    for threads in (1, 3):
        x, found = one_step(project, project / "main", threads)
        assert found.tobytes() == project.load()(x=x)["y"].tobytes()
    assert "threads is 999" in programs.run(project, 999, status=3)


def test_only_new_weights_rebuild_it_and_its_bytes_are_the_same_anywhere(project):
    no_tinygrad = project.hook("import sys; sys.modules['tinygrad'] = None")
    both = "[env.ModelLibrary('m.onnx'), env.ModelLibrary('m.onnx', shared=True)][:1]"
    programs.declare(project, both, ONE_STEP, m=convolutions()).scons("-j2", env=no_tinygrad)
    assert project.manifest("libm.a")["verification"]["checked_on_target"]
    project.copy_tinygrad()
    assert "is up to date" in project.scons().output
    project.save("m", convolutions(seed=1))
    rebuilt = project.scons()
    assert rebuilt.compiles == [f"libm.{suffix} [cpu]: weights changed" for suffix in ("a", "so")]
    assert "-o main " in rebuilt.output and "-o main.o" not in rebuilt.output
    one_step(project)
    other = project.sibling("elsewhere")
    other.scons("libm.a", "libm.so", "m.h", env={"TINYGRAD_CACHE": other / "cache"})
    for name in ("libm.a", "libm.so", "m.h"):
        assert (other / name).read_bytes() == (project / name).read_bytes(), name
    project.scons("-c")
    assert not [*project.path.glob("lib*"), *project.path.glob("*.h")]


def test_it_is_cached_bundled_and_opened_by_the_commands(project):
    body = """
        CacheDir("../cache")
        env.TinygradBundle("all.tar", env.ModelLibrary("m.onnx", shared=True) + env.ModelLibrary("m.onnx"))
    """
    project.declare(body, m=convolutions()).scons("-j2")
    other = project.sibling("other")
    assert len(other.scons().lines("fetch")) == 2
    other.command("install", "all.tar", "robot")
    assert (other / "robot/current/m.h").exists() and not (other / "robot/current/tinygrad").exists()
    assert other.command("verify", "robot/current").count("ok ") == 2
    assert "platform" in other.command("inspect", "libm.a") and "p99" in other.command("bench", "libm.so")
    assert other.command("verify", "libm.so", "--onnx", "m.onnx").startswith("ok")
    assert "does not show its kernels" in other.command("profile", "libm.so", status=1)
    graphs.assert_matches(other.load("libm.a"), other / "m.onnx")
    flip_byte(other / "libm.a")
    assert "damaged" in other.command("verify", "libm.a", status=1)

    x, first = {"x": np.ones(SHAPE, np.float32)}, project.load("libm.so")
    project.save("m", convolutions(seed=1))
    project.scons("libm.so")
    graphs.assert_close(project.load("libm.so")(x), graphs.reference(project / "m.onnx", x))
    graphs.assert_close(first(x), graphs.reference(other / "m.onnx", x))


@pytest.mark.parametrize(("profile", "suffix"), [("cpu", "a"), ("cpu", "so"), ("cuda", "a")])
def test_a_program_finds_its_file_of_weights_from_any_folder(project, profile, suffix):
    env = fake_cuda.variables() if profile == "cuda" else {}
    libraries = f"[env.ModelLibrary('m.onnx', shared={suffix == 'so'}, embedded_bytes=0)]"
    code = ONE_STEP.replace("m_open(count > 1 ? atoi(arguments[1]) : 0)", "open_elsewhere(arguments[count - 1], count)")
    opening = """
        #include <unistd.h>
        #include "m.h"
        static m_model *open_elsewhere(const char *path, int count) {
            char *start = getcwd(NULL, 0);
            CHECK(!chdir("/"));
            m_model *model = count > 1 ? m_open_with(path, 0) : m_open(0);
            CHECK(!chdir(start));
            return model;
        }
    """
    programs.declare(project, libraries, opening + code, m=convolutions()).scons(f"profile={profile}", env=env)
    one_step(project, "./main", env=env)
    (project / f"libm.{suffix}.weights").rename(project / "moved")
    assert f"é/libm.{suffix}.weights: No such file" in programs.run(project, env=env, status=3)
    one_step(project, "./main", project / "moved", env=env)


@pytest.mark.parametrize(
    "profile",
    [
        "'cross-cuda'",
        "'cross-arm64'",
        "'mac', TINYGRAD_PROFILES={'mac': {'base': 'cross-arm64', 'platform': 'arm64-macos'}}",
    ],
)
def test_a_cross_build_is_verified_with_its_file_of_weights(project, profile):
    body = f"env.Replace(TINYGRAD_PROFILE={profile})\nenv.ModelLibrary('m', 'm.onnx', shared=True, embedded_bytes=0)"
    project.declare(body, m=graphs.dense()).scons()
    (weights,) = project.path.glob("libm.*.weights")
    manifest = project.manifest(weights.stem)
    assert manifest["verification"]["checked_on_host"] and manifest["weights"]["size"] == weights.stat().st_size


def test_the_self_test_finds_damaged_weights(project):
    model = convolutions()
    programs.declare(project, "[env.ModelLibrary('m.onnx')]", ONE_STEP, m=model).scons()
    one_step(project)
    weight, program = (
        onnx.numpy_helper.to_array(model.graph.initializer[0])[0, 0, 1, 1],
        (project / "main").read_bytes(),
    )
    assert program.count(weight.tobytes())
    (project / "main").write_bytes(program.replace(weight.tobytes(), struct.pack("f", weight + 0.1)))
    assert "test vectors fail here: element" in programs.run(project, status=4)


STATEFUL = """(int64[2] ids, float[4] total, float limit) => (float[4] next_total, float[4] doubled, int64[1,N] above) {
    rows = Gather(Reshape([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [3, 2]), ids)
    flat = Reshape(rows, [4])  next_total = Add(total, flat)  doubled = Add(next_total, next_total)
    is_above = Greater(flat, limit)  above = NonZero(is_above)
}"""
STATE_AND_CHECKS = """
    #include "m.h"
    int main(void) {
        int64_t ids[] = {0, -1}, above[M_ABOVE_SIZE], shape[2];
        float limit = 4, doubled[4];
        m_model *model = m_open(0), *other = m_open(0);
        m_inputs inputs = {ids, &limit};
        m_outputs outputs = {doubled, above};
        CHECK(model && other && M_ABOVE_DIM1 == 3);
        CHECK(!m_run(model, &inputs, &outputs) && !m_self_test(model) && !m_run(model, &inputs, &outputs));
        CHECK(doubled[0] == 4 && doubled[3] == 24);
        m_above_shape(model, shape);
        CHECK(shape[0] == 1 && shape[1] == 2 && above[0] == 2 && above[1] == 3);
        CHECK(!m_run(other, &inputs, &outputs) && doubled[3] == 12);

        ids[1] = 3;
        CHECK(m_run(model, &inputs, &outputs) && puts(m_error()));
        ids[1] = 2, limit = 0;
        CHECK(m_run(model, &inputs, &outputs) && puts(m_error()));
        limit = 5, inputs.limit = doubled + 3;
        CHECK(m_run(model, &inputs, &outputs) && puts(m_error()));
        inputs.limit = NULL;
        CHECK(m_run(model, &inputs, &outputs) && puts(m_error()));
        inputs.limit = &limit;
        CHECK(m_run(NULL, &inputs, &outputs) && m_run(model, NULL, NULL));

        CHECK(!m_run(model, &inputs, &outputs) && doubled[3] == 36);
        m_reset(model);
        CHECK(!m_run(model, &inputs, &outputs) && doubled[3] == 12);

        float total[M_TOTAL_SIZE];
        m_state state = {total}, none = {NULL};
        CHECK(!m_get_state(model, &state) && total[3] == 6 && m_get_state(model, NULL));
        total[3] = 100;
        CHECK(!m_set_state(other, &state) && !m_set_state(other, &none));
        CHECK(!m_run(other, &inputs, &outputs) && doubled[3] == 212);
        m_close(model), m_close(other), m_close(NULL);
        return 0;
    }
"""


@pytest.mark.parametrize("profile", ["cpu", "cuda"])
def test_state_lengths_and_checks(project, profile):
    env = fake_cuda.variables() if profile == "cuda" else {}
    programs.declare(project, "[env.ModelLibrary('m.onnx', capacity=3)]", STATE_AND_CHECKS, m=model_of(STATEFUL))
    project.scons(f"profile={profile}", env=env)
    complaints = [
        line.removeprefix("libm.a: ").partition(". ")[0] for line in programs.run(project, env=env).splitlines()
    ]
    assert complaints == [
        "input 'ids' holds 3, and indexes a table of 3 rows",
        "node 'above' finds more than 3 rows",
        "output 'doubled' overlaps input 'limit'",
        "input 'limit' is NULL",
    ]


def test_one_thread_makes_no_system_call_and_allocates_nothing(project):
    """A filter kills the child at any call but its exit."""
    code = """
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <malloc.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        #include "m.h"
        static float x[M_X_SIZE], y[M_Y_SIZE];
        static int allocations;
        void *__libc_malloc(size_t);
        void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
        int main(void) {
            m_model *model = m_open(1);
            m_inputs inputs = {x};
            m_outputs outputs = {y};
            struct sock_filter rules[] = {
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_exit_group, 0, 1),
                BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)};
            struct sock_fprog filter = {4, rules};
            size_t held = mallinfo2().uordblks;
            int status = allocations = 0;
            prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) return 77;
            for (int step = 0; step < 9; step++) status |= m_run(model, &inputs, &outputs), m_reset(model);
            _exit(status || allocations || held != mallinfo2().uordblks);
        }
    """
    programs.declare(project, "[env.ModelLibrary('m.onnx')]", code, m=convolutions()).scons()
    with project.start(project / "main") as process:
        assert needs.provided(process.wait() != 77, "seccomp") and process.returncode == 0


THREADS = """
    #include <dirent.h>
    #include <pthread.h>
    #include <sched.h>
    #include <sys/wait.h>
    #include <unistd.h>
    #include "m.h"
    static float x[M_X_SIZE], y[M_Y_SIZE], first[M_Y_SIZE];
    static int threads_with(int policy, int core) {
        DIR *tasks = opendir("/proc/self/task");
        int count = 0;
        for (struct dirent *task; (task = readdir(tasks));) {
            cpu_set_t cores;
            int id = atoi(task->d_name);
            if (!id || sched_getaffinity(id, sizeof cores, &cores)) continue;
            count += sched_getscheduler(id) == policy && CPU_COUNT(&cores) == 1 && CPU_ISSET(core, &cores);
        }
        return closedir(tasks), count;
    }
    int main(int count, char **arguments) {
        int policy = atoi(arguments[count - 1]), core = sched_getcpu(), status, absent = 1023;
        struct sched_param priority = {sched_get_priority_min(policy)};
        m_model *model = m_open(4);
        m_inputs inputs = {x};
        m_outputs outputs = {y}, firsts = {first};
        for (int place = 0; place < M_X_SIZE; place++) x[place] = place % 7;
        CHECK(!m_run(model, &inputs, &firsts) && m_pin(model, &absent, 1) && !m_pin(model, &core, 1));
        if (sched_setscheduler(0, policy, &priority)) return 77;
        for (int step = 0; step < 300; step++) {
            memset(y, 0, sizeof y);
            CHECK(!m_run(model, &inputs, &outputs) && !memcmp(y, first, sizeof y));
        }
        CHECK(threads_with(policy, core) == 4);
        if (!fork()) status = m_run(model, &inputs, &outputs), m_close(model), _exit(status);
        CHECK(wait(&status) > 0 && !status);
        m_close(model);
        return 0;
    }
"""


@pytest.mark.parametrize("policy", ["BATCH", "FIFO"])
def test_threads_are_pinned_take_the_callers_priority_and_share_one_core(module_project, policy):
    programs.declare(module_project, "[env.ModelLibrary('m.onnx')]", THREADS, m=convolutions()).scons()
    with module_project.start(module_project / "main", {"BATCH": 3, "FIFO": 1}[policy]) as process:
        output = process.communicate(timeout=120)[0]
    if process.returncode == 77:
        pytest.skip("needs the right to a real-time policy")
    assert (process.returncode, output) == (0, "")


def test_several_models_with_any_names_link_into_one_program(project):
    names = ["class", "a/b", "a.b", "A_B", "*/ #error ??/", "0", "é", "EOF", "__x", "int64_t", "errno"]
    graph = Graph()
    graph.output(graph.op("Sum", *(graph.input((1,), name) for name in names)), '%s"\\\n')
    code = """
        #include <errno.h>
        #include "m.h"
        #include "2 é.h"
        static float x[M_X_SIZE], y[M_Y_SIZE];
        int main(void) {
            float numbers[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024}, *n = numbers, sum;
            model_2_inputs inputs = {n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7, n + 8, n + 9, n + 10};
            model_2_outputs outputs = {&sum};
            m_inputs picture = {x};
            m_outputs features = {y};
            model_2_model *model = model_2_open(0);
            CHECK(!m_run(m_open(0), &picture, &features) && !model_2_run(model, &inputs, &outputs) && sum == 2047);
            CHECK(inputs.class_input == n && inputs.a_b_2 == n + 2 && MODEL_2_A_B_3_SIZE == 1);
            outputs.s = NULL;
            CHECK(model_2_run(model, &inputs, &outputs) && !*m_error());
            return puts(model_2_error()) < 0;
        }
    """
    libraries = "[env.ModelLibrary('m.onnx'), env.ModelLibrary('2 é.onnx')]"
    programs.declare(project, libraries, code, file="main.cpp", m=convolutions(), **{"2 é": graph.model()}).scons("-j2")
    assert "output '%s\"\\\\\\n' is NULL" in programs.run(project)


SYSTEM_HEADERS = """aio arpa/inet complex dirent errno fcntl ifaddrs inttypes iso646 linux/can linux/input math
    linux/videodev2 net/if net/route netdb netinet/icmp6 netinet/if_ether netinet/in netinet/ip6 netinet/ip_icmp
    netinet/tcp netinet/udp poll pthread resolv sched signal stdalign stdio stdlib stdnoreturn sys/ioctl sys/mman
    sys/resource sys/socket sys/stat sys/wait termios threads time unistd utmpx""".split()  # noqa: SIM905


@pytest.mark.parametrize("target", ["x86_64-linux-gnu", "aarch64-linux-musl"])
def test_no_member_is_a_macro_of_the_systems_headers(project, target):
    """A macro that only gives another name to its word does no harm."""
    (project / "all.c").write_text("".join(f"#include <{name}.h>\n" for name in SYSTEM_HEADERS))
    command = sys.executable, "-m", "ziglang", "cc", "-target", target, "-D_GNU_SOURCE", "-E", "-dM", "all.c"
    macros = dict(re.findall(r"^#define (\w+)(?: (.*))?$", project.run(*command).output, re.MULTILINE))
    harmful = {name for name, text in macros.items() if not text.isidentifier()}
    assert {"s6_addr", "ifr_name"} <= harmful
    assert not harmful & {Namer()(name, "input") for name in harmful}


def test_inputs_named_as_network_macros(project):
    code = """
        #include <net/if.h>
        #include <netinet/in.h>
        #include "m.h"
        int main(void) {
            float first = 5, second = 2, y;
            m_inputs inputs = {.s6_addr_input = &first, .ifr_name_input = &second};
            m_outputs outputs = {&y};
            CHECK(!m_run(m_open(0), &inputs, &outputs) && y == 3);
        }
    """
    model = model_of("(float[1] s6_addr, float[1] ifr_name) => (y) { y = Sub(s6_addr, ifr_name) }")
    programs.declare(project, "[env.ModelLibrary('m.onnx')]", code, m=model).scons()
    programs.run(project)


def test_a_header_links_with_no_other_library_of_its_name(project):
    libraries = "[env.ModelLibrary('other/m.onnx'), env.ModelLibrary('m.onnx')][:1]"
    settings = "CCFLAGS='-ffunction-sections -fdata-sections', LINKFLAGS='-Wl,--gc-sections'"
    programs.declare(project, libraries, ONE_STEP, settings=settings, m=graphs.dense(), **{"other/m": graphs.dense()})
    assert "undefined reference to `m_run_of_header_" in project.refusal("-j2", "main")


@pytest.mark.parametrize("shared", [False, True])
def test_two_plugins_each_run_their_own_model_of_one_name(project, shared):
    """The static ones come from two projects, in which they even have one path."""
    plugin = """#include "m.h"
        float %s(void) {
            float x = 1, y = 0;
            return m_run(m_open(1), &(m_inputs){&x}, &(m_outputs){&y}) ? -1 : y;
        }"""
    plugins = []
    for name, factor in (("arm", 2.0), ("leg", 100.0)):
        own, folder = Project(project / name), name if shared else "."
        target = f"{folder}/{'m+' if shared and name == 'leg' else 'm'}"
        body = f"""
            library, header = env.ModelLibrary({target!r}, "m.onnx", shared={shared})
            c = Environment(CPPPATH=[{folder!r}], RPATH=[Dir({folder!r}).abspath])
            c.SharedLibrary({name!r}, ["plugin.c"], LIBS=[library])
        """
        (own / "plugin.c").write_text(plugin.replace("m.h", f"{target.partition('/')[2]}.h") % name)
        own.declare(body, m=model_of(f"(float[1] x) => (float[1] y) {{ y = Mul(x, [{factor}]) }}")).scons()
        plugins.append(str(own / f"lib{name}.so"))
    code = f"""
        import ctypes
        plugins = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in {plugins}]
        print([ctypes.CFUNCTYPE(ctypes.c_float)(pair)() for pair in zip(("arm", "leg"), plugins)])
    """
    assert project.run(sys.executable, "-c", textwrap.dedent(code)).output.strip() == "[2.0, 100.0]"


def test_a_camera_in_front_of_a_library(project):
    settings = {"camera": (128, 72), "format": "nv12", "fit": "letterbox"}
    graph, frame = Graph(), cameras.encoded(cameras.photograph((128, 72)), "nv12")
    graph.output(graph.op("Sub", graph.input((1, 3, 32, 32), "x"), graph.input((1, 3, 32, 32), "z")), "y")
    code = """
        #include "m.h"
        static uint8_t frame[M_X_SIZE], black[M_Z_SIZE];
        int main(void) {
            float y[M_Y_SIZE], back[] = M_X_TO_CAMERA, matrix[9] = {1, 0, 0, 0, 1, 0, 0, 0, 1};
            m_inputs inputs = {frame, black, matrix};
            m_outputs outputs = {y};
            LOAD(fopen("frame", "rb"), frame);
            CHECK(!m_run(m_open(0), &inputs, &outputs) && back[0] == 4 && back[5] == -28 && M_X_STRIDE == 128);
            SAVE(fopen("y", "wb"), y);
            return 0;
        }
    """
    images = {"x": settings, "z": {"camera": (9, 9), "fit": "warp"}}
    programs.declare(project, f"[env.ModelLibrary('m.onnx', images={images})]", code, m=graph.model()).scons()
    frame.tofile(project / "frame")
    programs.run(project)
    expected = cameras.by_opencv(frame, settings, (32, 32)).ravel()
    np.testing.assert_allclose(np.fromfile(project / "y", np.float32), expected, atol=1.6)


@pytest.mark.parametrize("shared", [False, True])
def test_cmake_and_pkg_config_find_an_installed_library_that_has_moved(project, shared):
    cmake, pkg_config = map(needs.program, ("cmake", "pkg-config"))
    programs.declare(project, f"[env.ModelLibrary('m.onnx', shared={shared}, install='../prefix')]", ONE_STEP)
    project.save("m", convolutions())
    project.scons("install")
    prefix = shutil.move(project.path.with_name("prefix"), project.path.with_name("moved"))
    (source := project / "node").mkdir()
    shutil.copyfile(project / "main.c", source / "main.cpp")
    (source / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(node CXX)\nfind_package(m REQUIRED)\n"
        "add_executable(node main.cpp)\ntarget_link_libraries(node m::m)\n"
    )
    project.run(cmake, "-S", source, "-B", "made", f"-DCMAKE_PREFIX_PATH={prefix}")
    project.run(cmake, "--build", "made")
    one_step(project, project / "made/node")
    flags = project.run(pkg_config, "--cflags", "--libs", "m", env={"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"})
    project.run("g++", source / "main.cpp", *flags.output.split(), "-o", "found")
    one_step(project, project / "found", env={"LD_LIBRARY_PATH": prefix / "lib"})


@pytest.mark.parametrize("arguments", ["", "embedded_bytes=0"])
def test_a_cross_built_program_runs_under_qemu_and_refuses_an_older_cpu(project, arguments):
    settings, command = programs.for_arm64()
    programs.declare(
        project, f"[env.ModelLibrary('m.onnx', {arguments})]", ONE_STEP, settings=settings, m=convolutions()
    )
    project.scons("profile=cross-arm64:cortex-a76")
    assert project.manifest("libm.a")["verification"]["checked_on_host"]
    one_step(project, *command, "cortex-a76", "main", 3)
    assert "this CPU lacks atomics" in project.run(*command, "cortex-a53", "main", status=3).output


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
def test_an_x86_that_lacks_a_feature_is_an_error(project):
    profiles = {"haswell": {"base": "cpu", "arch": "x86_64,haswell"}}
    libraries = f"[env.ModelLibrary('m.onnx', profile='haswell', TINYGRAD_PROFILES={profiles})]"
    programs.declare(project, libraries, ONE_STEP, m=convolutions()).scons()
    qemu = needs.program("qemu-x86_64")
    one_step(project, qemu, "-cpu", "max", "main")
    for cpu, lacking in (("qemu64", "ssse3"), ("max,-fma", "fma"), ("max,-xsave", "avx")):
        assert f"this CPU lacks {lacking}." in project.run(qemu, "-cpu", cpu, "main", status=3).output


def test_libraries_for_a_mac_and_a_jetson(project):
    body = """
        env["TINYGRAD_PROFILES"] = {"mac": {"base": "cross-arm64:apple-m1", "platform": "arm64-macos"}}
        env.ModelLibrary("mac/m", "m.onnx", profile="mac", shared=True)
        env.ModelLibrary("mac/libm.a", "m.onnx", profile="mac")
        env.ModelLibrary("orin/m", "m.onnx", profile="cross-cuda", shared=True)
        env.ModelLibrary("spark/m", "m.onnx", profile="cross-cuda:sm_121", shared=True)
    """
    project.declare(body, m=graphs.dense()).scons("-j2")
    assert (project / "mac/libm.dylib").read_bytes()[:8] == bytes.fromhex("cffaedfe0c000001")
    assert b"__.SYMDEF" in (project / "mac/libm.a").read_bytes()[:99]
    assert (project / "orin/libm.so").read_bytes()[18] == 183 and "m_set_stream" in (project / "orin/m.h").read_text()
    assert project.manifest("orin/libm.so")["verification"]["checked_on_host"]
    assert (project / "spark/libm.so").read_bytes()[18] == 183


def test_a_library_asks_macos_only_for_what_the_first_arm64_mac_lacks(project):
    """macOS 11 has no names in hw.optional.arm, so it would seem to lack every feature that it is asked for."""
    body = """
        for chip in ("m1", "m2"):
            profiles = {"mac": {"base": f"cross-arm64:apple-{chip}", "platform": "arm64-macos"}}
            env.ModelLibrary(f"{chip}/m", "m.onnx", profile="mac", TINYGRAD_PROFILES=profiles)
    """
    project.declare(body, m=graphs.dense()).scons()
    asked = [set(re.findall(rb"FEAT_\w+", (project / f"{chip}/libm.a").read_bytes())) for chip in ("m1", "m2")]
    assert asked == [set(), {b"FEAT_I8MM", b"FEAT_BF16"}]


def test_a_gpu_takes_device_pointers_and_the_callers_stream(project):
    code = """
        #include <dlfcn.h>
        #include "m.h"
        #define CU(name, ...) CHECK(!((int (*)())dlsym(driver, #name))(__VA_ARGS__))
        static float x[M_X_SIZE], y[M_Y_SIZE], from_the_host[M_Y_SIZE];
        int main(void) {
            void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *stream, *current;
            m_model *first = m_open(0);
            if (!first) return puts(m_error()), 3;
            CU(cuCtxGetCurrent, &current);
            CHECK(!current);
            CU(cuDevicePrimaryCtxRetain, &context, 0);
            CU(cuCtxSetCurrent, context);
            m_model *model = m_open(0);
            m_inputs inputs = {x};
            m_outputs outputs = {from_the_host};
            LOAD(fopen("x", "rb"), x);
            CHECK(!m_run(first, &inputs, &outputs));
            m_close(first);

            CU(cuStreamCreate, &stream, 1);
            CU(cuMemAlloc_v2, &inputs.x, sizeof x);
            CU(cuMemAlloc_v2, &outputs.y, sizeof y);
            CU(cuMemcpyAsync, inputs.x, x, sizeof x, stream);
            CHECK(!m_set_stream(model, stream) && !m_run(model, &inputs, &outputs));
            CU(cuMemcpyAsync, y, outputs.y, sizeof y, stream);
            CU(cuStreamSynchronize, stream);
            CHECK(!memcmp(y, from_the_host, sizeof y) && !m_self_test(model));
            CU(cuStreamDestroy_v2, stream);
            CHECK(!m_set_stream(model, NULL) && !m_self_test(model));
            SAVE(fopen("y", "wb"), y);
            m_close(model);
            return 0;
        }
    """
    libraries, env = "[env.ModelLibrary('m.onnx')] * bool(env.TinygradModel('m.onnx'))", fake_cuda.variables()
    programs.declare(project, libraries, code, settings="CCFLAGS='-w'", m=convolutions()).scons("profile=cuda", env=env)
    one_step(project, env=env)
    fake_cuda.run(
        project,
        f"""
        import numpy, scons_tinygrad
        x, y = (numpy.fromfile(name, numpy.float32) for name in "xy")
        assert scons_tinygrad.load("m_tinygrad.pkl")(x=x.reshape({SHAPE}))["y"].tobytes() == y.tobytes()
        """,
    )
    if not fake_cuda.is_real():
        assert "there is no driver" in programs.run(project, status=3)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("'m.onnx', profile='cross-qcom'", "profile cross-qcom builds no library"),
        ("'m.onnx', profile='null:cross-cuda'", "profile null:cross-cuda builds no library"),
        ("'libm.so', 'm.onnx'", "this library ends with .a"),
        ("'sem', 'm.onnx'", "C's own library has functions with the prefix 'sem_'"),
        ("'lib', 'm.onnx'", "has no name after 'lib'"),
        ("'m.onnx', chunk_bytes=9", "unknown argument 'chunk_bytes'"),
        ("'m.onnx', install=True", "install is True"),
        ("'m.onnx', profile='cross-cuda:sm_75'", "a library needs sm_87 or later"),
    ],
)
def test_refusals(project, call, complaint):
    assert complaint in project.declare(f"env.ModelLibrary({call})", m=graphs.dense()).refusal()
