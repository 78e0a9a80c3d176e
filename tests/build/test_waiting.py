"""Locks: none is on the user's folders, and a job that waits says for what, and stops when it is told to."""

import contextlib
import json
import signal
import threading

import pytest

from scons_tinygrad.formats import locks, publish
from scons_tinygrad.host import cores
from support import graphs

MODEL = "built = env.TinygradModel('m.onnx')\n"


def test_everything_works_in_folders_that_the_user_has_locked(project):
    project.declare(MODEL + "env.TinygradBundle('all.tar', built)", m=graphs.dense())
    project.save("n", graphs.dense())
    with contextlib.ExitStack() as stack:
        for name in (".", "cache", "robot"):
            (project / name).mkdir(exist_ok=True)
            stack.enter_context(locks.locked(project / name))
        for seed in (0, 1):
            project.save("m", graphs.dense(seed))
            assert project.scons(env={"TINYGRAD_CACHE": project / "cache"}).compiles
        graphs.assert_matches(project.load(), project / "m.onnx")
        project.command("verify", ".", "--record")
        project.command("install", "all.tar", "robot")
        project.declare("env.TinygradModel('n.onnx', TINYGRAD_OPTIMIZE=0)").scons(env={"TINYGRAD_TUNE": 1})
    assert (project / "tuning.json").exists() and not list(project.path.rglob(".*.lock"))


def holding(project, what):
    return {
        "core": lambda: cores.borrow(project / "locks", cores.count()),
        "gpu": lambda: locks.locked(project / "locks/scons-tinygrad-gpu.lock"),
        "target": lambda: locks.locked(project / "build/tinygrad/m_tinygrad.pkl/lock"),
        "artifact": lambda: publish.reading(project / "m_tinygrad.pkl"),
    }[what]()


def first_wait(build):
    return next((line for line in build.stdout if "waiting for" in line), "it never waited")


@pytest.mark.parametrize(
    ("what", "said", "ending"),
    [
        ("core", "a core that no job holds in locks", signal.SIGTERM),
        ("gpu", "another job on the GPU, which holds locks/scons-tinygrad-gpu.lock", signal.SIGINT),
        ("target", "another scons, which holds build/tinygrad/m_tinygrad.pkl/lock", signal.SIGTERM),
        ("target", "another scons", None),
        ("artifact", "a program that loads it, which holds m_tinygrad.pkl.json", signal.SIGTERM),
        ("artifact", "a program that loads it", None),
    ],
)
def test_a_job_says_what_it_waits_for_and_can_be_stopped(project, what, said, ending):
    body = "env['TINYGRAD_PROFILES'] = {'gpu': {'base': 'cpu', 'exclusive': True}}\n" + MODEL
    project.declare(body.replace("'m.onnx'", "'m.onnx', profile='gpu'"), m=graphs.dense(), old=graphs.dense())
    env = {"TINYGRAD_LOCK_DIR": project / "locks"}
    if what == "artifact":
        project.scons(env=env)
        project.save("m", graphs.dense(1))
    with contextlib.ExitStack() as outer:
        with holding(project, what):
            build = outer.enter_context(project.start_scons("-j2" if what == "gpu" else "-j1", env=env))
            outer.callback(build.kill)
            assert f"m_tinygrad.pkl: waiting for {said}" in first_wait(build)
            if ending:
                build.send_signal(ending)
                output = build.communicate(timeout=60)[0]
                assert build.returncode == 2 and "interrupted" in output and "Traceback" not in output
        build.wait(120)
    if what == "artifact" or not ending:
        graphs.assert_matches(project.load(), project / ("old.onnx" if ending else "m.onnx"))


def test_a_job_says_that_it_waits_for_memory(project):
    project.declare("for n in 'ab': env.TinygradModel(n + '.pkl', 'm.onnx')", m=graphs.dense())
    env = project.hook("import sys, time; 'scons_tinygrad.worker' in sys.orig_argv and time.sleep(600)")
    with project.start_scons("-j2", env=env | {"TINYGRAD_MEMORY_BYTES": 1}) as build:
        line = first_wait(build)
        build.terminate()
        build.communicate(timeout=60)
    assert "MiB of memory that other jobs hold" in line


def test_a_reader_sees_one_whole_set_of_files_while_they_are_replaced(tmp_path):
    artifact, names = tmp_path / "m.pkl", ["a", "m.pkl", "m.pkl.json", "z"]

    def write(version):
        with publish.publishing(artifact) as folder:
            for name in names:
                (folder / name).write_text(str(version))

    write(0)
    writer = threading.Thread(target=lambda: list(map(write, range(1, 150))))
    writer.start()
    while writer.is_alive():
        with publish.reading(artifact):
            assert len({publish.locate(artifact, name).read_text() for name in names}) == 1
    assert artifact.read_text() == "149"


def test_no_edit_of_a_shared_file_is_lost(tmp_path):
    def count():
        for _ in range(100):
            with locks.editing(path := tmp_path / "count"):
                path.write_text(str(json.loads(path.read_text()) + 1 if path.exists() else 1))

    threads = [threading.Thread(target=count) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["400"]
