"""What users stored with an earlier release works today, and what a later one adds does no harm."""

import functools
import io
import json
import pickle
import shutil
import tarfile

import numpy as np
import pytest

from scons_tinygrad.formats import signing, tuning
from scons_tinygrad.formats.files import sha256_json
from support import devices, graphs, needs, openpilot, warps
from support.keys import key_pair
from support.project import Project
from support.releases import RELEASES, Release

pytestmark = pytest.mark.xdist_group("releases")
BUILD_FILE = """
import os
good = "good.npz" if os.path.exists("good.npz") else None
built = env.TinygradModel("vision.onnx", chunk_bytes=20000, inputs="real.npz", known_good=good)
built += env.TinygradModel("cut.onnx", chunk_bytes=5000, chunk_style="chunkmanifest", tolerance=1e-3)
built += env.TinygradModel("memory.onnx") + env.TinygradModel("tuned.onnx", TINYGRAD_OPTIMIZE=0)
built += env.DrivingWarp("driving.pkl", camera=(64, 48), size=(16, 8), layout="packed", frame_skip=1)
built += env.LumaWarp("luma.pkl", camera=(64, 48), size=(16, 8), layout="packed", border=16)
env.TinygradBundle("robot.tar", built + env.OnnxMetadata("cut.onnx"), TINYGRAD_SIGNING_KEY="team.pem")
"""
ARTIFACTS = [*(f"{name}_tinygrad.pkl" for name in ("vision", "cut", "memory", "tuned")), "driving.pkl", "luma.pkl"]
TUNED_KERNEL = "r_8_2_8"
LATER = {"added later": [{"by": "another release"}]}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return functools.cache(lambda commit: Release(commit, tmp_path_factory.mktemp("release")))


@pytest.fixture(scope="module", params=RELEASES)
def release(request, installed):
    return installed(request.param)


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("stored") / "robot")
    key_pair(project.path, "team")
    random = np.random.default_rng(0)
    np.savez(project / "real.npz", img=random.integers(0, 256, (2, 1, 4, 8, 8)), offset=random.normal(size=(1, 8)))
    project.declare("env.TinygradModel('tuned.onnx', TINYGRAD_OPTIMIZE=0)", tuned=graphs.dense(2, 16, "Identity"))
    release.scons(project, env={"TINYGRAD_TUNE": 1})
    assert project.manifest("tuned_tinygrad.pkl")["kernels"][0]["id"] in (project / "tuning.json").read_text()
    # What a search finds depends on timing, so the record gets a result that shows in the kernel's name.
    record = json.loads((project / "tuning.json").read_text())
    for kernels in record["artifacts"]["tuned_tinygrad.pkl"].values():
        for entry in kernels.values():
            entry["opts"] = [["UPCAST", 0, 2]]
    (project / "tuning.json").write_text(json.dumps(record))
    project.declare(BUILD_FILE, vision=graphs.small_vision(), cut=graphs.dense(1), memory=graphs.with_state())
    release.scons(project, "-j2")
    release.command(project, "known-good", "vision_tinygrad.pkl", "good.npz", "--inputs", "real.npz")
    release.scons(project, "-j2")
    shutil.copytree(project.path, project.path.with_name("as released"))
    return project


@pytest.fixture
def old(stored):
    """As the release left it, at the same path."""
    shutil.rmtree(stored.path)
    shutil.copytree(stored.path.with_name("as released"), stored.path)
    return stored


def assert_all_right(project, folder="."):
    for name in ("vision", "cut", "tuned"):
        graphs.assert_matches(project.load(f"{folder}/{name}_tinygrad.pkl"), project / f"{name}.onnx")
    graphs.assert_follows_state(project.load(f"{folder}/memory_tinygrad.pkl"), project / "memory.onnx")
    frame, planes = warps.frame(0, (64, 48), 64, 64 * 48, 64 * 72)
    matrix = np.array([[5, 0, -8], [0, 4, 4], [0, 0, 1]], np.float32)
    luma = project.load(f"{folder}/luma.pkl")(frame=frame, M=matrix)["luma"]
    assert luma.tolist() == warps.sample(planes[0], matrix, (16, 8), 16).reshape(1, -1).tolist()
    driving = project.load(f"{folder}/driving.pkl")
    pairs = [driving(frame=frame, M=matrix, big_frame=frame, big_M=matrix)["big_pair"][0] for _ in range(2)]
    assert pairs[1].tolist() == 2 * warps.driving(planes, matrix, (16, 8)).tolist() and not pairs[0][:6].any()
    metadata = pickle.loads((project / folder / "cut_metadata.pkl").read_bytes())
    assert (metadata["model_checkpoint"], metadata["output_slices"]["tail"]) == ("seed-1", slice(4, None))
    assert project.manifest(f"{folder}/tuned_tinygrad.pkl")["kernels"][0]["name"] == TUNED_KERNEL


def test_artifacts_load_and_the_commands_take_them(old):
    assert (old / "vision_tinygrad.pkl.parts").exists() and int(
        (old / "cut_tinygrad.pkl.chunkmanifest").read_text()
    ) > 1
    assert_all_right(old)
    for name in ARTIFACTS:
        assert old.manifest(name)["tinygrad"]["digest"][:12] in old.command("inspect", name)
    assert old.command("verify", ".").count("ok  ") == len(ARTIFACTS)
    for name in ("vision", "cut", "memory"):
        assert old.command("verify", f"{name}_tinygrad.pkl", "--onnx", f"{name}.onnx").startswith("ok")
    assert old.command_json("diff", "cut_tinygrad.pkl", "tuned_tinygrad.pkl")["largest_difference"]["y"] > 0.01


def test_a_signed_bundle_installs(old):
    old.command("install", "robot.tar", "robot", "--trusted-key", "team.pub")
    assert_all_right(old, "robot/current")


def test_a_manifest_that_we_rewrite_still_opens_in_its_release(old, release):
    old.command("verify", ".", "--record")
    assert release.command(old, "verify", ".").count("ok  ") == len(ARTIFACTS)


def test_the_same_build_file_rebuilds_in_the_same_folder(old):
    users_files = {name: (old / name).read_bytes() for name in ("good.npz", "tuning.json")}
    keys = [old.manifest(name)["key"] for name in ARTIFACTS]
    result = old.scons("-j2")
    assert len(result.compiles) == len(ARTIFACTS) and not result.lines("tune") and not old.scons().compiles
    assert not {old.manifest(name)["key"] for name in ARTIFACTS} & set(keys)
    assert users_files == {name: (old / name).read_bytes() for name in users_files}
    assert old.manifest("vision_tinygrad.pkl")["verification"]["known_good"]
    assert old.manifest("cut_tinygrad.pkl")["verification"]["tolerance"] == 1e-3
    assert_all_right(old)
    old.command("install", "robot.tar", "robot", "--trusted-key", "team.pub")
    assert_all_right(old, "robot/current")
    old.save("vision", graphs.small_vision(1))
    assert "known-good" in old.refusal()


def test_a_tuned_kernel_that_we_now_write_differently_is_reported(installed, project):
    """The first release's Relu turned NaN into 0."""
    project.declare("env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0)", m=graphs.dense())
    installed(RELEASES[0]).scons(project, env={"TINYGRAD_TUNE": 1})
    record = json.loads((project / "tuning.json").read_text())
    (kernels,) = record["artifacts"]["m_tinygrad.pkl"].values()
    next(iter(kernels.values()))["opts"] = [["UPCAST", 0, 2]]
    (project / "tuning.json").write_text(json.dumps(record))
    assert "no longer has 1 of its 1 tuned kernels. Tune it again." in project.scons().output
    graphs.assert_matches(project.load(), project / "m.onnx")


def test_a_thneed(release, project):
    needs.opencl()
    release.scons(project.declare("env.Thneed('m.onnx')", m=graphs.with_state()))
    for rebuilt in (True, False):
        graphs.assert_follows_state(project.load("m.thneed"), project / "m.onnx")
        assert "thneed" in project.command("inspect", "m.thneed")
        assert project.command("verify", "m.thneed", "--onnx", "m.onnx").startswith("ok")
        assert bool(project.scons().compiles) == rebuilt


@pytest.mark.parametrize("device", ["opencl", "qcom"])
def test_state_stays_on_the_device(release, project, device):
    profile, prelude = devices.stand_in(device)
    release.scons(project.declare("env.TinygradModel('m.onnx')", m=graphs.with_state()), f"profile={profile}")
    devices.assert_state_stays(project, prelude)


# The first release had neither libraries nor contracts.
@pytest.mark.parametrize("commit", RELEASES[1:])
def test_a_shared_library(installed, project, commit):
    body = "for name in ('vision', 'memory'): env.ModelLibrary(name + '.onnx', shared=True)"
    installed(commit).scons(project.declare(body, vision=graphs.small_vision(), memory=graphs.with_state()))
    graphs.assert_matches(project.load("libvision.so", threads=2), project / "vision.onnx")
    graphs.assert_follows_state(project.load("libmemory.so"), project / "memory.onnx")
    for name in ("vision", "memory"):
        assert project.command("verify", f"lib{name}.so", "--onnx", f"{name}.onnx").startswith("ok")
    assert "offset" in project.command("inspect", "libvision.so")


@pytest.mark.parametrize("commit", RELEASES[1:])
def test_septembers_contract(installed, project, commit):
    installed(commit).scons(openpilot.declare(project, "2026-09"), "-j2")
    stems = "driving_warp_320x200", "driving", "dm_warp_320x200", "dmonitoring_model"
    warp, driving, dm_warp, monitoring = (project.load(f"models/{stem}") for stem in stems)
    steps, found = list(openpilot.clip(10)), {"driving": [], "monitoring": []}
    for step, _ in steps:
        frames = step["frames"][:, : warp.inputs["input_frame"].shape[1]]
        new_img = warp(input_frame=frames, M_inv=step["matrices"])["warped"]
        given = {"desire": step["desire"], "traffic_convention": step["traffic"], "action_t": step["action"]}
        found["driving"].append(driving(new_img=new_img, **given)["outputs"])
        (luma,) = dm_warp(input_frame=step["frames"][0], M_inv=step["dm_matrix"]).values()
        found["monitoring"].append(monitoring(input_img=luma, calib=step["calib"])["outputs"])
    expected = openpilot.expected(project / "models", "2026-09", steps)
    graphs.assert_close({name: np.array(outputs) for name, outputs in found.items()}, expected, 1e-2)
    assert project.command("verify", "models").count("ok ") == len(stems)


def with_later_keys(manifest):
    """In every record. Other tables are keyed by the user's names."""
    records = [manifest, *(manifest[key] for key in ("target", "tinygrad", "file", "source", "warp", "verification"))]
    records += [item for key in ("inputs", "outputs", "chunks", "kernels", "vectors") for item in manifest[key]]
    for vector in manifest["vectors"]:
        records += vector.get("outputs", {}).values()
        records += [bound for bounds in vector.get("bounds", {}).values() for bound in bounds]
    for record in filter(None, records):
        record.update(LATER)
    del manifest["checksum"]
    return manifest | {"checksum": sha256_json(manifest)}


def test_a_manifest_may_grow(old):
    grown = {}
    for name in ARTIFACTS:
        grown[name] = old.manifest(name)
        grown[name]["verification"]["checked_on_target"] = False
        (old / f"{name}.json").write_text(json.dumps(with_later_keys(grown[name])))
    assert_all_right(old)
    assert "seed-1" in old.command("inspect", "cut_tinygrad.pkl")
    assert old.command_json("diff", "cut_tinygrad.pkl", "tuned_tinygrad.pkl")["largest_difference"]["y"] > 0.01
    assert old.command("verify", ".", "--record").count("ok  ") == len(ARTIFACTS)
    for name, manifest in grown.items():
        manifest["verification"]["checked_on_target"] = True
        assert {key: value for key, value in old.manifest(name).items() if key != "checksum"} == manifest


def test_a_tuning_record_may_grow(old):
    path, record = old / "tuning.json", json.loads((old / "tuning.json").read_text())
    known = tuning.read(path)
    ((target, kernels),) = record["artifacts"]["tuned_tinygrad.pkl"].items()
    ((kernel, entry),) = kernels.items()
    for level in (entry, kernels, record["artifacts"]["tuned_tinygrad.pkl"], record["artifacts"], record):
        level.update(LATER, notes={"by": {"name": "me"}})
    path.write_text(json.dumps(record))
    assert tuning.read(path) == known
    old.scons("tuned_tinygrad.pkl.parts")
    assert old.manifest("tuned_tinygrad.pkl")["kernels"][0]["name"] == TUNED_KERNEL
    tuning.merge(path, "tuned_tinygrad.pkl", target, {kernel: {"beam": 5}})
    entry["beam"] = 5
    assert json.loads(path.read_text()) == record


def test_known_good_outputs_may_grow(old):
    later = {name: np.arange(3) for name in ("later", "notes/later", "0/later", "0/state/img")}
    np.savez(old / "good.npz", **dict(np.load(old / "good.npz")), **later)
    old.scons("vision_tinygrad.pkl.parts")
    assert old.manifest("vision_tinygrad.pkl")["verification"]["known_good"]
    assert "Saved 2 samples" in old.command("known-good", "vision_tinygrad.pkl", "good.npz")
    assert all(np.load(old / "good.npz")[name].tolist() == [0, 1, 2] for name in later)


def test_a_bundles_listing_may_grow(old):
    with tarfile.open(old / "robot.tar") as archive:
        members = {member.name: archive.extractfile(member).read() for member in archive}
    listing = json.loads(members["bundle.json"])
    for record in (listing, *listing["files"].values()):
        record.update(LATER)
    members["bundle.json"] = json.dumps(listing).encode()
    members["bundle.sig"] = signing.sign(old / "team.pem", members["bundle.json"])
    with tarfile.open(old / "grown.tar", "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    old.command("install", "grown.tar", "robot", "--trusted-key", "team.pub")
    assert_all_right(old, "robot/current")
