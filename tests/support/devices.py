"""Running a script on what stands in for a GPU."""

import os
from pathlib import Path

from scons_tinygrad.host import toolchain

from . import needs

TESTS = needs.ROOT / "tests"
_STATE = """
import numpy as np, scons_tinygrad
from support import graphs
from tinygrad import Device

model = scons_tinygrad.load("m_tinygrad.pkl")
graphs.assert_follows_state(model, "m.onnx", 1e-2)

# Every way for the host to see or set the device's memory.
allocator, seen = Device[model.inputs["a"].device].allocator, []
def watched(name, method):
    return lambda *arguments: (seen.append(name), method(*arguments))[1]
for name in ("_copyin", "_copyout"):
    setattr(allocator, name, watched(name, getattr(allocator, name)))

model.reset()
expected = graphs.steps_with_state("m.onnx", [graphs.inputs_for(model, seed)["x_img"] for seed in range(5)])
for seed in range(5):
    seen.clear()
    x = graphs.inputs_for(model, seed)["x_img"]
    latest = model.tensors(x_img=x)
    x[...] = 100  # the call has returned, so the array is the caller's again
    assert seen == ["_copyin"], seen
    first = latest if seed == 0 else first
model.reset()
for tensors in (latest, first):
    graphs.assert_close({name: tensor.numpy() for name, tensor in tensors.items()}, expected[-1], 1e-2)

# State that is handed back, or crossed, as Tensors.
arrays = {"x_img": x / 100, "a": expected[-1]["next_b"], "b": expected[-1]["next_a"]}
crossed = model(x_img=x / 100, a=latest["next_b"], b=latest["next_a"])
graphs.assert_close(crossed, graphs.reference("m.onnx", arrays), 1e-2)
print("stayed")
"""


def stand_in(device):
    """The profile, and the code that makes a process ready to load its artifacts."""
    if device == "opencl":
        needs.opencl()
        return "opencl", ""
    needs.package("tinymesa")
    return "cross-qcom", "from support import adreno; adreno.install()\n"


def amd_emulator(project, generation):
    """The variables for a build, and for a process that runs it."""
    checkout = Path(os.environ["TINYGRAD_CHECKOUT"]).resolve()
    needs.llvm_for_amd()
    # The emulator compiles each instruction for the host, so it needs a compiler although the artifact does not.
    clang = toolchain.clang_script(toolchain.find_clang(None), project.path)
    return {"TINYGRAD_ROOT": checkout}, {"PYTHONPATH": checkout, "DEV": f"MOCKKFD+AMD::{generation}", "CC": clang}


def run(project, code, *arguments, env=None):
    """A script that can import `support`."""
    env = env or {}
    path = os.pathsep.join(map(str, filter(None, [env.get("PYTHONPATH"), TESTS])))
    return project.python(code, *arguments, env=env | {"PYTHONPATH": path})


def assert_state_stays(project, prelude, env=None):
    """For `graphs.with_state`: only the new input crosses to the device in a call, and nothing comes back."""
    assert run(project, prelude + _STATE, env=env).endswith("stayed\n")


def usb(project, vendor, product, name="a device"):
    """Code that makes a process find only this on its USB."""
    folder = project / "usb/1-1"
    folder.mkdir(parents=True, exist_ok=True)
    for fact, text in (("idVendor", vendor), ("idProduct", product), ("product", name)):
        (folder / fact).write_text(f"{text}\n")
    return (
        "import pathlib; from scons_tinygrad.host import toolchain; "
        f"toolchain.USB_DEVICES = pathlib.Path({str(folder.parent)!r})\n"
    )


def arm64_python(processor, root=None):
    """Returns the variables and the command for an arm64 Python with numpy and an empty PATH."""
    tools = needs.test_tool("arm64")
    env = {"PATH": "", "PYTHONPATH": tools / "site", "PYTHONHOME": tools / "root/usr"}
    env |= {"LD_LIBRARY_PATH": f"{tools / 'root/lib/aarch64-linux-gnu'}:{tools / 'root/usr/lib/aarch64-linux-gnu'}"}
    emulator = [needs.program("qemu-aarch64"), "-cpu", processor, "-L", root or tools / "root"]
    return env, [*emulator, tools / "root/usr/bin/python3"]


def on_arm64(project, folder, *arguments, processor="cortex-a53", status=0, cpuinfo=None):
    """Runs that Python, with the loader in `folder`."""
    root = None
    if cpuinfo:  # qemu looks for every file under this root first
        root = project / "arm64-root"
        (root / "proc").mkdir(parents=True)
        (root / "proc/cpuinfo").write_text(cpuinfo)
        (root / "lib").symlink_to(needs.test_tool("arm64") / "root/lib")
    env, command = arm64_python(processor, root)
    env |= {"PYTHONPATH": f"{project / folder}:{env['PYTHONPATH']}", "TINYGRAD_LOCK_DIR": None}
    return project.run(*command, *arguments, env=env, status=status).output
