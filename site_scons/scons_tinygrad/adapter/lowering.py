"""Takes over tinygrad's lowering, to keep kernels between builds, apply tuning and make host twins."""

import contextlib
import dataclasses
import functools
import gc
import math
import multiprocessing
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any

from tinygrad import Context, Device, codegen, helpers
from tinygrad.engine import jit, realize
from tinygrad.uop.ops import Ops, UOp

from ..cache.kernels import KernelCache
from ..errors import Error
from . import host_llvm, image_padding, look_ups, workgroups

_KERNELS_PER_HELPER = 6  # a helper takes as long to start as a few kernels take to lower
_HOST_CONTEXT = {"IMAGE": 0, "NOLOCALS": 0, "NUM_CPU_THREADS": 1}
_STEPS_WORTH_OPTIMISING = 10_000_000  # a smaller twin takes longer to optimise than to run a few times
_OF_THE_PROCESS = ("DEV", "ALLOW_DEVICE_USAGE", "CAPTURING")


def _settings() -> dict[str, Any]:
    """All of tinygrad's that may shape a kernel."""
    variables = getattr(codegen, "to_program_context", None) or helpers.ContextVar._cache.values()
    return {variable.key: variable.value for variable in variables if variable.key not in _OF_THE_PROCESS}


@dataclasses.dataclass
class Lowering:
    cache: KernelCache
    tuning: dict[str, Any]
    borrow_cores: Callable[[int], contextlib.AbstractContextManager[int]]
    progress: Callable[[int, int], None]
    stands_in: bool  # the device is absent, so nothing can be timed on it
    twins: dict[Any, Any] | None  # filled with a host build of each kernel
    scope: str  # the real GPU or CPU, which a renderer's target need not name
    ids: dict[tuple[UOp, ...], str] = dataclasses.field(default_factory=dict)
    originals: dict[str, tuple[UOp, Any]] = dataclasses.field(default_factory=dict)
    _finished: dict[tuple[UOp, Any, str], UOp] = dataclasses.field(default_factory=dict)

    _runs_once: bool = False

    def install(self) -> None:
        if self.twins is not None and hasattr(jit, "run_linear"):
            jit.run_linear = functools.partial(self._run_once, jit.run_linear)
        if original := getattr(realize, "lower_and_compile", None):
            realize.lower_and_compile = lambda linear: original(self._lowered(linear))
            return
        rewrite = realize.graph_rewrite

        def lowering_first(linear: UOp, rules: Any, *others: Any, **options: Any) -> UOp:
            return rewrite(self._lowered(linear) if rules is realize.pm_compile else linear, rules, *others, **options)

        realize.graph_rewrite = lowering_first

    def _run_once(self, run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """A JIT runs what needs no input while it is traced, and keeps the results. The target never sees that code."""
        self._runs_once = True
        try:
            return run(*arguments, **options)
        finally:
            self._runs_once = False

    def apply(self, found: dict[str, Any]) -> None:
        """Has later traces use what a search has found."""
        self.tuning |= {name: self.tuning.get(name, {}) | entry for name, entry in found.items() if entry}
        self._finished.clear()

    def id_of(self, program: Any) -> str | None:
        return self.ids.get(program.src)

    def _lowered(self, linear: UOp) -> UOp:
        """With finished programs in its calls, so that tinygrad finds nothing left to do."""
        context = _settings()
        calls = [call for call in linear.toposort() if call.op is Ops.CALL and call.src[0].op is Ops.SINK]
        if self._runs_once and self.twins is not None:
            return _with_programs(linear, dict(zip(calls, self._only_twins(calls, context, self.twins))))
        keys = {call: (call.src[0], Device[call.device].renderer, repr(context)) for call in calls}
        wanted = [key for key in dict.fromkeys(keys.values()) if key not in self._finished]
        names = [ast.key.hex()[:16] for ast, _, _ in wanted]
        tasks = [(self._tuned(ast, name), renderer, context) for name, (ast, renderer, _) in zip(names, wanted)]
        if self.twins is not None:
            tasks += [_twin_task(ast, context) for ast, _, _ in wanted]
        programs = self._lower_all(tasks) if tasks else []
        for index, (key, name) in enumerate(zip(wanted, names)):
            program = self._with_workgroup(programs[index], key[1], name)
            if self.twins is not None:
                twin = programs[len(wanted) + index]
                # Mesa's code does not hold an image's sides, so kernels whose twins differ may look alike.
                while _is_mesas(key[1]) and self.twins.get(_key_of(program), (twin,))[-1] is not twin:
                    program = program.replace(arg=dataclasses.replace(program.arg, name=f"{program.arg.name}_"))
                self.twins[_key_of(program)] = program.arg.globals, twin.arg.globals, twin
            self._finished[key], self.ids[program.src], self.originals[name] = program, name, key[:2]
        return _with_programs(linear, {call: self._finished[keys[call]] for call in calls})

    def _only_twins(self, calls: list[UOp], context: dict[str, Any], twins: dict[Any, Any]) -> list[UOp]:
        asts = list(dict.fromkeys(call.src[0] for call in calls))
        programs = dict(zip(asts, self._lower_all([_twin_task(ast, context) for ast in asts])))
        twins |= {_key_of(twin): (twin.arg.globals, twin.arg.globals, twin) for twin in programs.values()}
        return [programs[call.src[0]] for call in calls]

    def _tuned(self, ast: UOp, name: str) -> UOp:
        from tinygrad.codegen.opt import Opt, OptOps

        entry = self.tuning.get(name, {})
        if "opts" not in entry or not all(op in OptOps.__members__ for op, _, _ in entry["opts"]):
            return ast
        options = tuple(
            Opt(OptOps[op], axis, tuple(arg) if isinstance(arg, list) else arg) for op, axis, arg in entry["opts"]
        )
        return _with_options(ast, options)

    def _with_workgroup(self, program: UOp, renderer: Any, name: str) -> UOp:
        if program.arg.local_size is not None:
            return program
        items = program.arg.global_size
        workgroup = tuple(self.tuning.get(name, {}).get("workgroup", ()))
        if not workgroup or not _admits(program, renderer, workgroup):
            if not self.stands_in:
                return program
            workgroup = workgroups.best_for(items, may_round_up=_is_mesas(renderer))
        groups = workgroups.groups_of(items, workgroup)
        return program.replace(arg=dataclasses.replace(program.arg, global_size=groups, local_size=workgroup))

    def _lower_all(self, tasks: Sequence[tuple[UOp, Any, dict[str, Any]]]) -> list[UOp]:
        keys = [
            repr((self.scope, ast.key, type(renderer).__name__, renderer.target, context))
            for ast, renderer, context in tasks
        ]
        stored = [self.cache.get(key) for key in keys]
        missing = [index for index, data in enumerate(stored) if data is None]
        with (
            self.borrow_cores(len(missing) // _KERNELS_PER_HELPER) as spare,
            _mapping(spare + 1, self.stands_in) as apply,
        ):
            results = apply(_lower, [tasks[index] for index in missing])
            for done, (index, data) in enumerate(zip(missing, results)):
                stored[index] = data
                self.cache.put(keys[index], data)
                self.progress(done + 1, len(missing))
        return [pickle.loads(data or b"") for data in stored]


def _key_of(program: UOp) -> tuple[str, bytes]:
    """Returns what a device is told of a kernel. One code may serve several sizes, which the name tells apart."""
    return program.arg.function_name, program.src[-1].arg


def _with_options(ast: UOp, options: tuple[Any, ...] | None) -> UOp:
    return ast.replace(arg=dataclasses.replace(ast.arg, opts_to_apply=options))


def _is_mesas(renderer: Any) -> bool:
    return renderer.target.renderer == "IR3"


def _is_rounded_up(program: UOp, renderer: Any) -> bool:
    """Whether its launch may have surplus threads. Only `cross-qcom` has them: a thneed has no workgroups at all."""
    if not _is_mesas(renderer) or program.arg.local_size is not None:
        return False
    items = program.arg.global_size
    return not workgroups.divides(workgroups.best_for(items, may_round_up=True), items)


def _admits(program: UOp, renderer: Any, workgroup: tuple[int, ...]) -> bool:
    """A recorded size may have been timed on another compiler's kernel, with fewer registers."""
    items = program.arg.global_size
    if _is_mesas(renderer):
        from .adreno import most_threads

        if math.prod(workgroup) > most_threads(program.src[-1].arg):
            return False
    if _is_rounded_up(program, renderer):
        return all(count > 1 or size == 1 for count, size in zip(items, workgroup))
    return workgroups.divides(workgroup, items)


def _twin_task(ast: UOp, context: dict[str, Any]) -> tuple[UOp, Any, dict[str, Any]]:
    from .host_renderer import HostRenderer

    steps = math.prod(uop.vmax + 1 for uop in ast.toposort() if uop.op is Ops.RANGE)
    own = _HOST_CONTEXT | {"NOOPT": int(steps < _STEPS_WORTH_OPTIMISING)}
    return ast, HostRenderer(), context | {name: value for name, value in own.items() if name in context}


def _with_programs(linear: UOp, programs: dict[UOp, UOp]) -> UOp:
    return linear.substitute({call: call.replace(src=(program, *call.src[1:])) for call, program in programs.items()})


@contextlib.contextmanager
def _mapping(processes: int, has_no_device: bool) -> Iterator[Any]:
    """Not tinygrad's pool, which waits for ever for the kernel that crashed one of its helpers."""
    if processes == 1 or multiprocessing.current_process().daemon:
        yield map
        return
    start = "fork" if has_no_device and sys.platform != "darwin" else "spawn"
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context(start), _start_helper, gc.get_threshold())
    try:
        yield pool.map
    except BrokenProcessPool:
        raise Error(
            "a process that compiles kernels crashed. If memory ran out, lower -j; else try another compiler."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_helper(*thresholds: int) -> None:
    gc.set_threshold(*thresholds)
    if (helpers.DEV.device, helpers.DEV.renderer) == ("CPU", "LLVM"):
        host_llvm.keep_to_reported_features()


def _finished_for_mesa(program: UOp, renderer: Any) -> UOp:
    """These edit the lowered instructions, so only Mesa runs again, which is quick."""
    from .adreno import waves_of

    def compiled(instructions: UOp) -> UOp:
        return codegen.do_to_program(program.replace(src=(program.src[0], instructions)), renderer)

    if _is_rounded_up(program, renderer):
        program = compiled(workgroups.stopping_surplus_threads(program.src[1]))
    if (instructions := image_padding.without_branches(program.src[1])) is None:
        return program
    # With no branch between them Mesa may start many reads at once, and their registers can cost more than is saved.
    straight = compiled(instructions)
    return straight if waves_of(straight.src[-1].arg) >= waves_of(program.src[-1].arg) else program


def _lower(task: tuple[UOp, Any, dict[str, Any]]) -> bytes:
    # Slow to import, and a build with our own kernels never comes here.
    from tinygrad.codegen.opt import KernelOptError

    from .arithmetic import keep_exact_in
    from .image_selections import select_among_floats
    from .index_division import multiply_to_divide_in
    from .remembering import simplifications

    ast, renderer, context = task
    sys.setrecursionlimit(20000)
    keep_exact_in(renderer)  # this may be a helper process
    select_among_floats()
    if _is_mesas(renderer):
        multiply_to_divide_in(renderer)
    with Context(**context), simplifications():
        try:
            program = codegen.do_to_program(ast, renderer)
        except KernelOptError:
            print(f"A tuning record does not suit {type(renderer).__name__}; one kernel is left untuned.")
            program = codegen.do_to_program(_with_options(ast, None), renderer)
        is_untuned_for_adreno = renderer.target.device == "QCOM" and ast.arg.opts_to_apply is None
        if is_untuned_for_adreno and (options := look_ups.narrower_tile(program)) is not None:
            program = codegen.do_to_program(_with_options(ast, options), renderer)
        if _is_mesas(renderer):
            program = _finished_for_mesa(program, renderer)
    sink, linear, *code = program.src
    if _is_mesas(renderer):
        from .adreno import without_host_pointers

        code[-1] = code[-1].replace(arg=without_host_pointers(code[-1].arg))
    parameters = tuple(uop for uop in linear.src if uop.op is Ops.PARAM)
    # A launch needs only the parameters. Image kernels keep their instructions, to be counted and interpreted.
    instructions = linear if context["IMAGE"] or renderer.target.device == "QCOM" else linear.replace(src=parameters)
    return pickle.dumps(program.replace(src=(sink.replace(src=parameters), instructions, *code)))
