"""Deadlines. The limits are a thousand times too long or too short, so no test depends on the machine's speed."""

import itertools
import threading

import pytest

from scons_tinygrad import Error
from scons_tinygrad.formats.deadline import Deadline
from scons_tinygrad.runtime import timing
from scons_tinygrad.tool import arguments
from scons_tinygrad.tool.quiet import Presence
from support import graphs, policies
from support.project import wait_until

BUDGET = "budget={'p99_ms': float(ARGUMENTS['ms'])}"


def test_a_native_build_that_misses_keeps_the_last_artifact(project):
    policies.declare(project, more=BUDGET)
    assert project.scons("ms=1000").output.count("within its deadline of 1000 ms") == 3
    before = project.artifacts()
    assert "part see:1 misses its deadline of 1e-06 ms: of 1000 calls" in project.refusal("ms=1e-6")
    assert project.artifacts() == before
    assert "deadline" in project.command("verify", ".")


def test_an_artifact_that_misses_is_cached_and_is_timed_again_when_it_is_fetched(project):
    project.declare(f"CacheDir('../cache'); env.TinygradModel('m.onnx', {BUDGET})", m=graphs.dense())
    assert project.scons("ms=1e-6", status=2).compiles
    result = project.sibling("other").scons("ms=1e-6", status=2)
    assert result.lines("fetch") and not result.compiles and "misses its deadline" in result.output


def test_the_robot_enforces_that_of_a_cross_build(project):
    lines = f"""
        from scons_tinygrad.host import cpu
        arch = {{"x86_64": "x86_64,x86-64-v2", "arm64": "arm64,generic"}}[cpu.machine()]
        env["TINYGRAD_PROFILES"] = {{"p": {{"base": "cpu", "arch": arch}}}}
        env.TinygradBundle("all.tar", env.ModelLibrary("m.onnx", profile="p", {BUDGET})[0])
    """
    assert "deadline" not in project.declare(lines, m=graphs.dense()).scons("ms=1000").output
    assert project.manifest("libm.a")["deadline"] == {"p99_ms": 1000, "rate_hz": None}
    assert "libm.a has passed" in project.command("install", "all.tar", "robot")
    installed = (project / "robot/current").resolve()
    project.scons("ms=1e-6")
    assert "misses its deadline" in project.command("verify", "libm.a", status=1)
    refusal = project.command("install", "all.tar", "robot", status=1)
    assert "misses its deadline" in refusal and (project / "robot/current").resolve() == installed
    assert "over the ceiling" in project.command("bench", "libm.a", "--p99-ms", 1e-6, status=1)
    assert project.command_json("bench", "libm.a", "--rate", 1e6, "--runs", 9)["runs"] == 9


class Clock:
    """Stands in for `time`. Only sleeping and the model's steps move it."""

    now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def scripted(builder, monkeypatch):
    """Returns a function that makes a model whose timed calls take the given seconds, and the list of their starts."""
    model, clock = builder.build(graphs.dense()), Clock()
    monkeypatch.setattr(timing, "time", clock)

    def with_times(seconds):
        spans, starts = itertools.chain([0.0] * 3, seconds), []
        monkeypatch.setattr(
            model._engine, "step", lambda *_, **__: (starts.append(clock.now), clock.sleep(next(spans)))
        )
        return model, starts

    return with_times


def test_rare_slow_calls_miss_a_deadline_that_the_median_meets(scripted):
    model, _ = scripted(itertools.cycle([0.001] * 199 + [0.03]))
    assert timing.check_deadline(model, None, Deadline(2)) == pytest.approx(1)
    model, _ = scripted(itertools.cycle([0.001] * 49 + [0.03]))
    with pytest.raises(Error, match=r"of 1000 calls, p50 is 1 ms, p99 30 ms and the worst 30 ms. Stop other work"):
        timing.check_deadline(model, None, Deadline(2))
    model, _ = scripted(itertools.repeat(0.5))
    with pytest.raises(Error, match=r"of 100 calls.* smaller"):
        timing.check_deadline(model, None, Deadline(2))


def test_calls_keep_their_rate_and_a_late_one_is_not_made_up_for(scripted):
    model, starts = scripted([0.002, 0.004, 0.05, 0.002, 0.002, 0.002, 0.002])
    times = timing.time_calls(model, None, 7, is_exact=True, rate_hz=100)
    assert times.finished == pytest.approx([0.002, 0.004, 0.05, 0.002, 0.002, 0.002, 0.002])
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts[3:])]
    assert gaps == pytest.approx([0.01, 0.01, 0.05, 0.005, 0.01, 0.01])


def test_a_job_that_times_waits_for_the_others_and_holds_new_ones_back(tmp_path):
    log, may_end = [], threading.Event()

    def times():
        with Presence(tmp_path) as presence, presence.alone():
            log.append("timing starts")
            may_end.wait()
            log.append("timing ends")

    def newcomer():
        with Presence(tmp_path):
            log.append("newcomer")

    threads = [threading.Thread(target=target, daemon=True) for target in (times, newcomer)]
    with Presence(tmp_path):
        for thread in threads:
            thread.start()
            thread.join(0.3)
        log.append("first job ends")
    wait_until(lambda: "timing starts" in log)
    may_end.set()
    for thread in threads:
        thread.join()
    assert log == ["first job ends", "timing starts", "timing ends", "newcomer"]


def test_a_job_that_has_been_timed_finishes_before_the_next_is_timed(tmp_path):
    log = []

    def second():
        with presence.alone():
            log.append("second is timed")
        presence.__exit__()

    with Presence(tmp_path) as first:
        presence, thread = Presence(tmp_path), threading.Thread(target=second, daemon=True)
        with first.alone():
            thread.start()
            thread.join(0.2)
        thread.join(0.2)
        log.append("first publishes")
    thread.join()
    assert log == ["first publishes", "second is timed"]


@pytest.mark.parametrize(
    "budget",
    [{"rate_hz": 30}, *({"p99_ms": own} for own in (0, "20", True, float("nan"))), {"p99_ms": 1, "rate_hz": 0}],
    ids=str,
)
def test_bad_deadlines(budget):
    with pytest.raises(Error, match="Give"):
        arguments.deadline(budget)


def test_a_relative_folder_of_locks_is_the_same_for_all_of_them(project):
    project.declare("SConscript('robot/SConscript', exports='env')", m=graphs.dense())
    (project / "robot/locks").mkdir(parents=True)
    call = "env.TinygradModel('m.pkl', '#m.onnx', TINYGRAD_LOCK_DIR='locks')"
    (project / "robot/SConscript").write_text(f"Import('env')\n{call}\n")
    project.scons()
    names = {path.name for path in (project / "robot/locks").iterdir()}
    assert names >= {"scons-tinygrad-core-0.lock", "scons-tinygrad-room.lock"} and not (project / "locks").exists()
