"""A kernel in OpenCL C, over the macros of prelude.cl. It assumes no warps, and no arithmetic on halves."""

import math
from dataclasses import replace

import numpy as np

from ....compiler.codegen.c_text import element_type
from ....compiler.codegen.expr import Call, Expr, ExprLike, Name, Size
from ....compiler.codegen.statements import Declare, Evaluate, cooperates
from ....compiler.ir import formulas, scalars
from ....compiler.ir.dtypes import FLOAT, HALF
from ....compiler.ir.scalars import ScalarOp
from ....compiler.plan.calls import KernelCall
from ....compiler.plan.views import View
from ....program import Argument
from ..addresses import WIDEST_ACCESS, Run
from ..kernel import Kernel, Operands
from ..scalar_text import AS_STORED, ScalarFunctions, widened

PIXEL = 4  # elements
_MAY_OVERFLOW = {
    scalars.ADD,
    scalars.SUBTRACT,
    scalars.MULTIPLY,
    scalars.MULTIPLY_ADD,
    scalars.NEGATE,
    scalars.SHIFT_LEFT,
}


class _Functions(ScalarFunctions):
    def _call(self, op: ScalarOp, given: list[np.dtype], dtype: np.dtype, parts: list[str]) -> str:
        if op is AS_STORED or (op is formulas.rounded_to_half and widened(dtype) == FLOAT):
            return f"nearest_half({parts[0]})"
        if dtype.kind in "iu" and op in _MAY_OVERFLOW:  # OpenCL has no option that makes signed integers wrap
            parts = [f"({'u64' if dtype.itemsize == 8 else 'u32'}){part}" for part in parts]
        elif op is scalars.MULTIPLY_ADD:
            return f"MULTIPLY_ADD({', '.join(parts)})"
        elif op is scalars.SQUARE_ROOT:
            return f"root_of_{element_type(widened(dtype))}({parts[0]})"
        return super()._call(op, given, dtype, parts)


class OpenClKernel(Kernel):
    warp = 1

    def __init__(self, threads: int, included: str, *, reads_images: bool, takes_starts: bool) -> None:
        """With `takes_starts`, offsets are arguments, so that launches which differ only in those share a kernel."""
        super().__init__(threads, included)
        self.functions, self._reads_images, self._takes_starts = _Functions(), reads_images, takes_starts
        self._pixel_loads: list[tuple[Operands, Call]] = []
        self._local_arrays: dict[tuple[str, int, int], Name] = {}

    def _key(self, view: View, *, from_start: bool) -> Operands:
        has_start = self._takes_starts and not (from_start or view.storage.is_input)
        return Operands(view.storage, view.offset if has_start and 0 <= view.offset < view.storage.size else 0)

    def _located(self, view: View, key: Operands, *, written: bool = False) -> tuple[Name, Size]:
        name = self._named(view, key, written=written)
        return name, Call("START_OF", name) if key.start else view.offset

    def _parameter(self, view: View, *, written: bool = False, from_start: bool = False) -> tuple[Name, Size]:
        return self._located(view, self._key(view, from_start=from_start), written=written)

    def read(self, address: Expr, dtype: np.dtype) -> Expr:
        return Call("READ_HALF", address) if dtype == HALF else super().read(address, dtype)

    def put(self, view: View, run: Run, value: ExprLike) -> None:
        if view.dtype == HALF:
            self.call("WRITE_HALF", self._lane_address(view, run, written=True), value)
        else:
            super().put(view, run, value)

    def register_type(self, dtype: np.dtype) -> str:
        return element_type(widened(dtype))

    def load(self, array: Expr, view: View, run: Run, inside: Expr | None = None) -> None:
        if not run.is_one_access(view):
            super().load(array, view, run, inside)
            return
        # An input may be the caller's own buffer, over which there is no image.
        may_be_image = self._reads_images and view.dtype in (FLOAT, HALF) and not view.storage.is_input
        key = self._key(view, from_start=inside is not None)._replace(are_pixels=may_be_image and run.lanes >= PIXEL)
        (name, shift), width = self._located(view, key), _width(view, run)
        for first in range(0, run.lanes, width):
            index = self._index(view, run, inside, shift, first)
            self.add(Evaluate(load := Call("LOAD", element_type(view.dtype), width, array, first, name, index)))
            self._pixel_loads += [(key, load)] * key.are_pixels

    def store(self, view: View, run: Run, value: Expr) -> None:
        if not run.is_one_access(view):
            super().store(view, run, value)
            return
        with self.block():
            stored, width = self.array(self.register_type(view.dtype), "stored", run.lanes), _width(view, run)
            with self.each_lane(run.lanes) as lane:
                self.assign(stored[lane], value)
            for first in range(0, run.lanes, width):
                address = self.address(view, run, written=True, more=first)
                self.call("STORE", element_type(view.dtype), width, stored, first, address)

    def shared_array(self, name: str, dtype: np.dtype, *shape: int) -> Name:
        """OpenCL wants it at the top of the kernel. Arrays of one type and shape are the same array."""
        (rows, columns), kind = shape, self.register_type(dtype)
        if (kind, rows, columns) not in self._local_arrays:
            self._local_arrays[kind, rows, columns] = own = Name(self.new_name(name))
            if self.threads == 1:  # any other work items of its workgroup are other blocks
                self.body.insert(0, Declare(kind, own.text, shape=shape))
            else:
                self.body.insert(0, Evaluate(Call("LOCAL_ARRAY", kind, own, rows, columns, self._shared_bytes)))
                self._shared_bytes += math.ceil(rows * columns * widened(dtype).itemsize / 8) * 8
        return self._local_arrays[kind, rows, columns]

    def _is_image(self, key: Operands) -> bool:
        """OpenCL leaves undefined what an image holds while a kernel writes to the buffer under it."""
        return key.are_pixels and all(key.storage is not written.storage for written in self._written)

    def finish(self, name: str, blocks: int, flops: int, tuning_id: str | None = None) -> KernelCall:
        of_images = [load for key, load in self._pixel_loads if self._is_image(key)]
        for load in of_images:
            load.function = "LOAD_PIXEL"
        return replace(
            super().finish(name, blocks, flops, tuning_id),
            arguments=tuple(
                Argument(key.storage.dtype.itemsize, self._is_image(key), bool(key.start)) for key in self._operands
            ),
            image_reads=len(of_images),
            needs_its_workgroup=cooperates(self.body),
        )

    def _heading(self, name: str) -> str:
        parameters = []
        for place, key in enumerate(self._operands):
            macro = "IMAGE" if self._is_image(key) else "BUFFER" if key.storage.data is None else "WEIGHTS"
            start = f" WITH_START(p{place})" * bool(key.start)
            parameters.append(f"{macro}({element_type(key.storage.dtype)}, p{place}){start}")
        return f"{'WORKGROUP_KERNEL' if cooperates(self.body) else 'PLAIN_KERNEL'}({name}, ({', '.join(parameters)}))"


def _width(view: View, run: Run) -> int:
    """Returns the elements of one access."""
    return min(run.lanes, PIXEL, WIDEST_ACCESS // view.dtype.itemsize)
