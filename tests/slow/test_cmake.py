"""`add_model_library`. test_guides.py builds it in a colcon workspace, and with a cross toolchain."""

import os
import sysconfig

import numpy as np
import onnx
import pytest

from scons_tinygrad import Error
from scons_tinygrad.cli import cmake_step
from support import graphs, needs, programs

START = "cmake_minimum_required(VERSION 3.16)\nproject(robot C)\n"
MAIN = programs.START + programs.ONE_STEP


def cmake(project, *arguments, **options):
    path = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    return project.run(needs.program("cmake"), *arguments, env=path, **options).output


def configure(project, lines, *arguments):
    (project / "CMakeLists.txt").write_text(f"{START}find_package(SconsTinygrad REQUIRED)\n{lines}")
    (project / "main.c").write_text(MAIN)
    cmake(project, "-B", "out", f"-DSconsTinygrad_DIR={project.command('cmake-dir').strip()}", *arguments)


def assert_right(project, program):
    (x := np.random.default_rng(0).normal(size=(1, 8)).astype("f")).tofile(project / "x")
    project.run(project / program)
    found = {"y": np.fromfile(project / "y", "f")[None]}
    graphs.assert_close(found, graphs.reference(project / "m.onnx", {"x": x}))


@pytest.mark.parametrize(("generator", "kind"), [("Unix Makefiles", "STATIC"), ("Ninja", "SHARED")])
def test_it_is_rebuilt_when_its_model_data_or_frames_change_and_not_otherwise(project, generator, kind):
    needs.program("ninja")

    def save(seed):
        (project / "m.data").unlink(missing_ok=True)
        model = graphs.dense(seed)
        del model.metadata_props[:]
        onnx.save(model, project / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)

    def changed():
        files = [project / "out/main", *project.path.glob("out/libm.*"), *project.path.glob("out/CMakeFiles/main*/*.o")]
        before = [path.stat().st_mtime_ns for path in files]
        output = cmake(project, "--build", "out", "-j2")
        assert_right(project, "out/main")
        touched = {path.stem for path, time in zip(files, before) if path.stat().st_mtime_ns != time}
        return touched | {"model"} if "compile model/libm.a" in output else touched

    save(0)
    (project / "frames").mkdir()
    np.savez(project / "frames/1.npz", x=np.ones((1, 8), "f"))
    lines = f"""
        add_model_library(m {kind} m.onnx INPUTS frames BUDGET kernels=5 memory_bytes=100000)
        add_executable(main main.c)
        target_link_libraries(main m)
        install(TARGETS m EXPORT robot)
        install(EXPORT robot NAMESPACE robot:: FILE robotConfig.cmake DESTINATION lib/cmake/robot)
        get_target_property(folder m MODEL_FOLDER)
        install(DIRECTORY "${{folder}}/" DESTINATION share/m)
    """
    configure(project, lines, "-G", generator)
    cmake(project, "--build", "out", "-j2")
    (project / "m.onnx").touch()
    assert changed() == set()
    graph = (project / "m.onnx").read_bytes()
    save(1)
    assert (project / "m.onnx").read_bytes() == graph and changed() == {"model", "libm", "main"}
    np.savez(project / "frames/2.npz", x=np.zeros((1, 8), "f"))
    assert "model" in changed()

    cmake(project, "--install", "out", "--prefix", project / "first")
    (project / "first").rename(project / "moved")
    cmake(project, "--build", "out", "--target", "clean")
    (project / "user").mkdir()
    (project / "user/CMakeLists.txt").write_text(
        f"{START}find_package(robot REQUIRED)\nadd_executable(main ../main.c)\ntarget_link_libraries(main robot::m)"
    )
    cmake(project, "-S", "user", "-B", "user/out", f"-DCMAKE_PREFIX_PATH={project / 'moved'}")
    cmake(project, "--build", "user/out")
    assert_right(project, "user/out/main")
    assert project.command("verify", "moved/share").startswith("ok")
    assert "compile model" not in cmake(project, "--build", "out")
    assert_right(project, "out/main")


def test_a_model_that_the_build_makes_and_a_mistake(project):
    needs.program("ninja")
    project.save("m", graphs.dense())
    lines = """
        set(made "${CMAKE_BINARY_DIR}/made.onnx")
        add_custom_command(OUTPUT "${made}" COMMAND cp "${CMAKE_SOURCE_DIR}/m.onnx" "${made}" VERBATIM)
        add_model_library(m "${made}" DEPENDS "${made}" OUTPUTS y)
        add_executable(main main.c)
        target_link_libraries(main m)
        add_model_library(typo m.onnx SHAPES x=1,8 PRECISON fp16)
    """
    configure(project, lines, "-G", "Ninja")
    cmake(project, "--build", "out", "--target", "main")
    assert_right(project, "out/main")
    assert "unknown keyword PRECISON. Did you mean 'PRECISION'?" in cmake(project, "--build", "out", status=1)


@pytest.mark.parametrize(
    ("asked", "toolchain", "expected"),
    [
        ("cpu", "Linux aarch64 -O2", "cross-arm64 arm64-linux arm64,generic"),
        ("cpu", "Linux aarch64 -mcpu=cortex-a76.cortex-a55+crypto", "cross-arm64 arm64-linux arm64,cortex-a76"),
        ("cpu", "Linux aarch64 -mcpu=cortex-a76+nodotprod", "cross-arm64 arm64-linux arm64,generic"),
        ("cpu", "Darwin x86_64 -march=haswell", "cpu x86_64-macos x86_64,haswell"),
        ("cuda", "Linux aarch64 -O2", "cross-cuda arm64-linux"),
        ("opencl:mali", "Linux AMD64 -O2", "cross-opencl:mali x86_64-linux"),
        ("cross-cuda:sm_89", "Linux aarch64 -O2", "cross-cuda:sm_89 arm64-linux"),
    ],
)
def test_the_toolchain_decides_the_target(asked, toolchain, expected):
    found = cmake_step.profile_for(asked, *toolchain.split(), True)
    assert found == dict(zip(("base", "platform", "arch"), expected.split()))


def test_toolchains_that_do_not_fit():
    with pytest.raises(Error, match="Linux on armv7l"):
        cmake_step.profile_for("cpu", "Linux", "armv7l", "", True)
    with pytest.raises(Error, match="Configure with a toolchain file"):
        cmake_step.profile_for("cross-arm64", "Linux", "x86_64", "", False)
