"""A thneed beside the same model's `opencl` pickle."""

import shutil

from .harness import ROOT, project, scons, step_ms, table


def run(work):
    rows = []
    for name in ("openpilot_0.8.9_dmonitoring_model", "yunet_n_320_320"):
        folder = project(work / f"opencl {name}", "env.Thneed('m.onnx'); env.TinygradModel('m.onnx', profile='opencl')")
        shutil.copyfile(ROOT.parent / f"shared/models/{name}.onnx", folder / "m.onnx")
        scons(folder)
        pickle, thneed = (step_ms("ours", folder / file, folder / file) for file in ("m_tinygrad.pkl", "m.thneed"))
        rows.append([name, pickle, thneed, thneed / pickle])
    table("OpenCL steps, ms", ["Model", "Pickle", "Thneed", "Thneed / pickle"], rows)
