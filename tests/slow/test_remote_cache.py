"""The remote cache, against a real nginx."""

import hashlib
import json
import shutil
import signal
import subprocess

import pytest

from support import graphs, needs
from support.keys import key_pair
from support.nginx import Nginx
from support.project import flip_byte, wait_until

MODEL = "env.TinygradModel('m.onnx')\n"
ALL = MODEL + "env.OnnxMetadata('m.onnx'); env.LumaWarp('w.pkl', camera=(64, 48), size=(16, 8))\n"


@pytest.fixture
def server(tmp_path):
    server = Nginx(needs.program("nginx"), tmp_path / "nginx").start()
    server.read = {"TINYGRAD_REMOTE_CACHE": server.url, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    server.write = server.read | {"TINYGRAD_REMOTE_CACHE_WRITE": 1}
    yield server
    server.kill()


def blob_of(project, server):
    return server.data / "cas" / project.manifest()["file"]["sha256"]


def assert_survives(project, env, warning):
    """One warning, and a good build."""
    result = project.scons("-j2", env=env)
    assert result.output.count("warning") == 1 and warning in result.output, result.output
    graphs.assert_matches(project.load(), project / "m.onnx")
    return result


def test_a_library_is_fetched_with_its_file_of_weights_or_with_none(project, server):
    body = "env.ModelLibrary('m.onnx', shared=True, embedded_bytes=0); env.ModelLibrary('whole', 'm.onnx', shared=True)"
    reader = project.declare(body, m=graphs.dense()).sibling("reader")
    project.scons(env=server.write)
    assert len(reader.scons(env=server.read).lines("fetch")) == 2
    assert [path.name for path in reader.path.glob("*.weights")] == ["libm.so.weights"]
    for name in ("libm.so", "libwhole.so"):
        graphs.assert_matches(reader.load(name), reader / "m.onnx")


def test_one_builds_and_the_rest_fetch(project, server):
    reader = project.declare(f"CacheDir('cache')\n{ALL}", m=graphs.dense()).sibling("reader")
    project.scons("-j2", env=server.read)
    assert {method for method, _, _ in server.requests()} == {"GET"}
    shutil.rmtree(project / "build")
    project.scons(env=server.write)
    stored = []
    for path in (path.rpartition("team/")[2] for method, path, _ in server.requests() if method == "PUT"):
        data = (server.data / path).read_bytes()
        if path.startswith("cas/"):
            stored.append(hashlib.sha256(data).hexdigest())
            assert path == f"cas/{stored[-1]}"
        else:
            assert {item["digest"]["hash"] for item in json.loads(data)["outputFiles"]} <= set(stored)
    result = reader.scons(env=server.read)
    assert (result.compiles, result.output.count("from the remote cache")) == (
        [],
        3,
    ) and reader.artifacts() == project.artifacts()
    server.start()
    shutil.rmtree(reader / "build")
    assert reader.scons(env=server.read).output.count("from CacheDir") == 3 and not server.requests()
    for entry in (server.data / "ac").iterdir():
        entry.unlink()
    shutil.rmtree(project / "build")
    project.scons(env=server.write)
    assert [path.split("/")[2] for method, path, _ in server.requests() if method == "PUT"] == ["ac"] * 3


def test_a_robot_with_no_compiler_gets_the_cross_build(project, server):
    robot = project.declare(ALL, m=graphs.dense()).sibling("robot")
    project.scons("-j2", "profile=cross-arm64", env=server.write)
    bare = robot.hook("""
        import sys
        from scons_tinygrad.host import toolchain
        from scons_tinygrad.host import cpu
        real = toolchain.package_folder
        toolchain.package_folder = lambda name: real(name) if name == "tinygrad" else None
        cpu.identity = lambda: ["arm64"]
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and sys.exit("started a process"))
    """)
    robot.scons("profile=cross-arm64", env=server.read | bare | {"PATH": ""})
    assert robot.artifacts() == project.artifacts()


def test_a_failed_verification_uploads_nothing(project, server):
    assert "verification" in project.declare(
        "env.TinygradModel('m.onnx', tolerance=0)", m=graphs.dense(activation="Tanh")
    ).refusal(env=server.write)
    assert not list(server.data.iterdir())


@pytest.mark.parametrize("harm", ["truncated", "flipped", "missing", "entry"])
def test_damage_is_noticed_and_mended(project, server, harm):
    project.declare(MODEL, m=graphs.dense()).scons(env=server.write)
    blob = blob_of(project, server)
    {
        "truncated": lambda: blob.write_bytes(blob.read_bytes()[:100]),
        "flipped": lambda: flip_byte(blob),
        "missing": blob.unlink,
        "entry": lambda: next((server.data / "ac").iterdir()).write_text("<html>"),
    }[harm]()
    assert assert_survives(project.sibling("second"), server.write, "Compiling instead").compiles
    assert not project.sibling("third").scons(env=server.read).compiles


@pytest.mark.parametrize(
    ("configuration", "warning"),
    [
        ("location / { limit_except GET { deny all; } }", "answered 403 to an upload"),
        ("if ($request_method = PUT) { return 507; }", "507"),
        ("return 500;", "500"),
    ],
)
def test_a_read_only_full_or_broken_server(project, server, configuration, warning):
    server.start(configuration)
    assert_survives(project.declare(ALL, m=graphs.dense()), server.write, warning)


@pytest.mark.parametrize("status", [403, 204])
def test_other_answers_for_a_missing_key_are_misses(project, server, status):
    server.start(
        "set $case $request_method; if (!-e $request_filename) { set $case missing-$request_method; }"
        f"if ($case ~ missing-(GET|HEAD)) {{ return {status}; }}"
    )
    login = {"TINYGRAD_REMOTE_CACHE_TOKEN": "right"}
    project.declare(MODEL, m=graphs.dense())
    assert "warning" not in project.sibling("early").scons(env=server.read).output
    assert "warning" not in project.scons(env=server.write | login).output and blob_of(project, server).exists()
    reader = project.sibling("reader").declare("env.TinygradModel('a.onnx')\n" + MODEL, a=graphs.dense(1))
    result = reader.scons(env=server.read | login)
    assert result.compiles == ["a_tinygrad.pkl [cpu]: first build"] and "warning" not in result.output
    assert "from the remote cache" in result.output
    graphs.assert_matches(reader.load(), reader / "m.onnx")


@pytest.mark.parametrize(("role", "warning"), [("read", "403 to every request"), ("write", "403 to an upload")])
def test_credentials_that_are_refused_with_403_get_one_warning(project, server, role, warning):
    server.start('if ($http_authorization != "Bearer right") { return 403; }')
    env = getattr(server, role) | {"TINYGRAD_REMOTE_CACHE_TOKEN": "wrong"}
    assert "check the credentials" in assert_survives(project.declare(ALL, m=graphs.dense()), env, warning).output


def test_a_server_that_is_down_or_hangs(project, server):
    server.process.send_signal(signal.SIGSTOP)
    assert_survives(
        project.declare(ALL, m=graphs.dense()), server.write | {"TINYGRAD_REMOTE_CACHE_TIMEOUT": 1}, "is too slow"
    )
    server.kill()
    assert_survives(project.sibling("second"), server.write, "is down")


def test_a_trickle_and_a_server_killed_mid_transfer(project, server):
    project.declare(MODEL, m=graphs.dense(width=20000)).scons(env=server.write)
    server.start("limit_rate 5k;")
    assert_survives(project.sibling("slow"), server.read | {"TINYGRAD_REMOTE_CACHE_TIMEOUT": 1}, "is too slow")
    server.start("limit_rate 150k;")
    cut = project.sibling("cut")
    partial = cut / "build/tinygrad/m_tinygrad.pkl/scratch/out/m_tinygrad.pkl"
    with cut.start_scons(env=server.read) as build:
        wait_until(lambda: partial.exists() and partial.stat().st_size > 400_000)
        server.kill()
        output = build.communicate()[0]
    assert (
        "downloading, 0 of 0 MiB" in output
        and output.count("broke off") == 1
        and cut.artifacts() == project.artifacts()
    )


def test_credentials_work_and_are_never_shown(project, server):
    (server.folder / "users").write_text("ci:{PLAIN}s3cret\n")
    server.start("auth_basic cache; auth_basic_user_file users;")
    project.declare(MODEL, m=graphs.dense())
    wrong = server.write | {"TINYGRAD_REMOTE_CACHE": server.url.replace("//", "//ci:s3cret-wrong@")}
    assert "s3cret" not in assert_survives(project, wrong, "answered 401").output
    writer, reader = project.sibling("writer"), project.sibling("reader")
    writer.scons(env=server.write | {"TINYGRAD_REMOTE_CACHE_USER": "ci", "TINYGRAD_REMOTE_CACHE_PASSWORD": "s3cret"})
    (server.folder / "netrc").write_text("machine 127.0.0.1 login ci password s3cret\n")
    assert not reader.scons(env=server.read | {"NETRC": server.folder / "netrc"}).compiles
    files = [path for checkout in (project, writer, reader) for path in checkout.path.rglob("*") if path.is_file()]
    assert not any(b"s3cret" in path.read_bytes() for path in files)


def test_tls_is_verified(project, server):
    request = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj "
        "/CN=cache -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([needs.program("openssl"), *request.split()], cwd=server.folder, check=True, capture_output=True)
    server.start("ssl_certificate cert.pem; ssl_certificate_key key.pem;", listen="ssl")
    env = server.write | {"TINYGRAD_REMOTE_CACHE": server.url.replace("http", "https")}
    assert_survives(project.declare(MODEL, m=graphs.dense()), env, "failed TLS verification")
    project.sibling("trusting").scons(env=env | {"REQUESTS_CA_BUNDLE": server.folder / "cert.pem"})
    assert blob_of(project, server).exists()


def test_only_signed_entries_are_taken_with_a_trusted_key(project, server, tmp_path):
    (private, public), (stranger, _) = key_pair(tmp_path, "team"), key_pair(tmp_path, "stranger")
    trusting = server.read | {"TINYGRAD_TRUSTED_KEY": public}
    project.declare(MODEL, m=graphs.dense())
    for name, key in (("unsigned", None), ("foreign", stranger), ("signed", private)):
        shutil.rmtree(server.data / "ac", ignore_errors=True)
        project.sibling(name).scons(env=server.write | {"TINYGRAD_SIGNING_KEY": key})
        result = project.sibling(f"{name} reader").scons(env=trusting)
        assert bool(result.compiles) == ("is refused" in result.output) == (name != "signed")
    (entry,) = (server.data / "ac").iterdir()
    document, payload = json.loads(entry.read_text()), b"cos\nsystem\n."
    document["outputFiles"][0]["digest"] = {"hash": hashlib.sha256(payload).hexdigest(), "sizeBytes": str(len(payload))}
    (server.data / "cas" / hashlib.sha256(payload).hexdigest()).write_bytes(payload)
    entry.write_text(json.dumps(document))
    assert_survives(project, trusting, "is refused")


def test_eight_builders_at_once(project, server):
    project.declare(MODEL, m=graphs.dense())
    checkouts = [project.sibling(f"builder {number}") for number in range(8)]
    builds = [checkout.start_scons(env=server.write) for checkout in checkouts]
    assert all("warning" not in build.communicate()[0] and build.returncode == 0 for build in builds)
    assert not project.scons(env=server.read).compiles
    assert all(checkout.artifacts() == project.artifacts() for checkout in checkouts)
