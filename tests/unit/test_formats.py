"""Seeded property tests of our formats. They use real files and no tinygrad."""

import hashlib
import json
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

from scons_tinygrad import Error
from scons_tinygrad.formats import bundle, manifest, onnx_file, parts, tuning
from scons_tinygrad.formats.artifact import manifest_path
from scons_tinygrad.formats.fingerprint import Fingerprint
from scons_tinygrad.verify import recorded, samples
from support import graphs
from support.keys import key_pair


def described(data):
    piece = manifest.Piece("x.pkl", len(data), hashlib.sha256(data).hexdigest())
    spec = manifest.TensorSpec("é\n", (1, 2), "float32", "NPY")
    return manifest.Manifest(
        "model",
        "x.pkl",
        "k",
        "cpu",
        {},
        manifest.Target("CPU", "a"),
        Fingerprint("1", "d", "CPU"),
        "cc",
        (spec,),
        (spec,),
        piece,
    )


def mutations(data, choose, count):
    for _ in range(count):
        position = choose.randrange(len(data))
        yield choose.choice(
            [
                data[:position],
                data[:position] + bytes([data[position] ^ choose.randrange(1, 256)]) + data[position + 1 :],
            ]
        )


def test_split_then_join_is_the_identity(tmp_path):
    choose, artifact = random.Random(0), tmp_path / "x.pkl"
    for _ in range(40):
        data, style = choose.randbytes(choose.randrange(1, 3000)), choose.choice(parts.STYLES)
        (tmp_path / "whole").write_bytes(data)
        size = choose.choice([len(data), len(data) + 1, choose.randrange(25, 3000)])
        written = parts.split(tmp_path / "whole", described(data), artifact, size, style)
        assert manifest.read(artifact) == written and len(written.chunks) == -(-len(data) // size)
        assert parts.joined(parts.checked_paths(artifact, written)).read() == data
        assert len(list(tmp_path.iterdir())) == len(written.chunks) + 3
    with pytest.raises(Error, match="the limit is 9999"):
        parts.split(tmp_path / "whole", described(bytes(10000)), artifact, 1, "parts")


def test_a_mutated_manifest_is_refused_or_unchanged(tmp_path):
    good, artifact = described(b"data"), tmp_path / "x.pkl"
    good.write(artifact)
    for data in mutations(manifest_path(artifact).read_bytes(), random.Random(1), 400):
        manifest_path(artifact).write_bytes(data)
        try:
            assert manifest.read(artifact) == good
        except Error as error:
            assert "x.pkl.json" in str(error)


def test_a_mutated_model_is_scanned_or_refused(tmp_path):
    refused = 0
    for data in mutations(graphs.dense().SerializeToString(), random.Random(2), 300):
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            assert onnx_file.scan(tmp_path / "m.onnx")["sha256"] == hashlib.sha256(data).hexdigest()
        except Error:
            refused += 1
    assert refused > 100


def test_tuning_records_merge_and_survive_mutation(tmp_path):
    path = tmp_path / "tuning.json"
    tuning.merge(path, "m.pkl", "QCOM:a630", {"a": {"beam": 2, "opts": [["UPCAST", 0, 4]]}, "gone": {"beam": 1}})
    tuning.merge(path, "m.pkl", "QCOM:a630", {"a": {"workgroup": [4, 2, 1]}})
    assert tuning.read(path) == {
        "m.pkl": {"QCOM:a630": {"a": {"beam": 2, "opts": [["UPCAST", 0, 4]], "workgroup": [4, 2, 1]}}}
    }
    for data in mutations(path.read_bytes(), random.Random(3), 300):
        path.write_bytes(data)
        try:
            for name, targets in tuning.read(path).items():
                for target, kernels in targets.items():
                    for kernel, entry in kernels.items():
                        assert entry.items() <= json.loads(data)["artifacts"][name][target][kernel].items()
        except Error as error:
            assert "tuning.json" in str(error)


def test_known_good_files_round_trip_and_survive_mutation(tmp_path):
    path, spec = tmp_path / "good.npz", manifest.TensorSpec("a/b", (3,), "float32")
    values = {"a/b": np.array([1, np.inf, -0.5], np.float32)}
    recorded.write_known_good(path, [(values, values)])
    for data in (path.read_bytes(), *mutations(path.read_bytes(), random.Random(4), 300)):
        path.write_bytes(data)
        try:
            ((inputs, outputs),) = recorded.read_known_good(path, [spec], [spec])
            assert inputs["a/b"].tolist() == outputs["a/b"].tolist() == [1, np.inf, -0.5]
        except Error as error:
            assert "good.npz" in str(error)


def test_seeded_inputs_never_change():
    """Stored test vectors hold only a seed."""
    words = np.frombuffer(hashlib.shake_128(b"1:x").digest(8), "<u2")
    assert samples.Sample(1).inputs([manifest.TensorSpec("x", (4,), "float32")])["x"].tolist() == [
        (word % 512 * 2 + 1) / 512 - 1 for word in words.tolist()
    ]


@pytest.fixture
def bundles(tmp_path):
    private, _ = key_pair(tmp_path, "team")
    for version in ("old", "new"):
        (tmp_path / version).write_text(version)
        bundle.write(tmp_path / f"{version}.tar", {"a": tmp_path / version, "models/b": tmp_path / version}, private)
    bundle.install(tmp_path / "old.tar", tmp_path / "robot", None)
    return tmp_path


def installed(folder):
    return [(folder / "robot/current" / name).read_text() for name in ("a", "models/b")]


def test_a_mutated_bundle_installs_whole_or_not_at_all(bundles):
    for data in mutations((bundles / "new.tar").read_bytes()[:4700], random.Random(5), 100):
        (bundles / "bad.tar").write_bytes(data)
        before = installed(bundles)
        try:
            bundle.install(bundles / "bad.tar", bundles / "robot", bundles / "team.pub")
            assert installed(bundles) == ["new", "new"]
        except Error:
            assert installed(bundles) == before


def test_unsigned_and_foreign_bundles_are_refused(bundles):
    for key in (None, key_pair(bundles, "stranger")[0]):
        bundle.write(bundles / "bad.tar", {"a": bundles / "new"}, key)
        with pytest.raises(Error, match="unsigned, altered, or not signed"):
            bundle.install(bundles / "bad.tar", bundles / "robot", bundles / "team.pub")
    bundle.write(bundles / "bad.tar", {"../escaped": bundles / "new"}, None)
    with pytest.raises(Error, match="leaves the folder"):
        bundle.install(bundles / "bad.tar", bundles / "robot", None)
    assert installed(bundles) == ["old", "old"]


def test_a_power_cut_at_any_file_operation_leaves_one_whole_set(bundles):
    code = """if True:
        import os, sys
        from pathlib import Path
        from scons_tinygrad.formats import bundle
        left = [int(sys.argv[1])]
        def cut(event, arguments):
            if event in ("open", "os.rename", "os.symlink", "os.remove", "os.mkdir"):
                left[0] -= 1
                left[0] or os.kill(os.getpid(), 9)
        sys.addaudithook(cut)
        bundle.install(Path("new.tar"), Path("robot"), None)
    """
    seen = set()
    for count in range(1, 200):
        status = subprocess.run([sys.executable, "-c", code, str(count)], cwd=bundles).returncode
        seen.add(tuple(installed(bundles)))
        if status != -signal.SIGKILL:
            break
    assert status == 0 and seen == {("old", "old"), ("new", "new")}
