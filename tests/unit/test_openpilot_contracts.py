"""What each of openpilot's contracts asks of a model and of tinygrad."""

import onnx
import pytest

from models import supercombo
from scons_tinygrad import Error, profiles
from scons_tinygrad.formats import frames
from scons_tinygrad.formats.manifest import Interface, TensorSpec
from scons_tinygrad.host import machine
from scons_tinygrad.openpilot import roles
from scons_tinygrad.openpilot.contracts import CONTRACTS
from support import openpilot


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "img", "shape": (1, 12, 64, 256)}, r"'img' is uint8 \(1, 12, 64, 256\).* uint8 \(1, any, 128, 256\)"),
        ({"name": "big_img", "dtype": onnx.TensorProto.FLOAT}, "'big_img' is float32"),
        ({"name": "big_img", "shape": (1, 18, 128, 256)}, "not the same number of frames"),
        ({"name": "desire_pulse", "shape": (1, "rows", 8)}, r"'desire_pulse' is float16 \(1, \?, 8\)"),
        ({"name": "action_t", "new_name": "delay"}, "no input 'action_t'"),
    ],
)
def test_the_input_that_differs_is_named(change, cause):
    with pytest.raises(Error, match=cause):
        roles.JULY_DRIVING.fit(openpilot.changed(supercombo.july(openpilot.core), **change).graph)


def test_what_the_daemon_would_not_give_or_see_is_refused():
    model = supercombo.september(openpilot.core)
    del model.graph.output[-1]
    with pytest.raises(Error, match="does not give its input 'state_feat_q'"):
        roles.SEPTEMBER_DRIVING.fit(model.graph)
    interface = Interface((TensorSpec("feat_q", (96, 1, 512), "float32"),), (TensorSpec("y", (1, 600), "float32"),), {})
    for slices, cause in (
        ({}, "no output_slices"),
        ({"a": slice(1)}, "no 'hidden_state'"),
        ({"hidden_state": slice(9)}, "rows of 512"),
    ):
        with pytest.raises(Error, match=cause):
            roles.JULY_DRIVING.placed(interface, slices, "CPU")


def test_each_times_flags(monkeypatch, tmp_path):
    def flags(contract, name):
        spelled = profiles.spell(CONTRACTS[contract].with_flags(profiles.BUILT_IN[name]), legacy=False, for_model=True)
        return {f"{key}={value}" for key, value in spelled.items()} - {"IMAGE=0"}

    usb = {"DEV=USB+AMD:LLVM", "FLOAT16=1", "JIT_BATCH_SIZE=0", "GMMU=0"}
    assert flags("2026-07", "usbgpu") == usb
    assert flags("2026-09", "usbgpu") == usb | {"FRAME_DEV=CPU", "TC_OPT=2", "TC_MIN_GLOBALS=32", "OPENPILOT_HACKS=1"}
    assert flags("2026-09", "metal") == {"DEV=METAL", "JIT=2", "OPENPILOT_HACKS=1"}
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "dev").mkdir(), (tmp_path / "dev/nvidiactl").touch()
    assert [terms.own_profile() for terms in CONTRACTS.values()] == [None, "cuda", None]
    (tmp_path / "dev/nvidiactl").unlink()
    monkeypatch.setattr(machine, "architecture", lambda: "Darwin")
    assert [terms.own_profile() for terms in CONTRACTS.values()] == ["cpu", "cpu", "metal"]


def test_the_copy_sizes_of_the_real_cameras():
    assert [frames.planes_only(frames.frame_of(size)).size for size in ((1928, 1208), (1344, 760))] == [
        3735552,
        1622016,
    ]
