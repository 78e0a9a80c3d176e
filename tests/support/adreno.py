"""Runs the `scons-tinygrad` command with tinygrad's real QCOM runtime over a stand-in for the kernel driver.

The stand-in reads the command stream that the runtime submits, takes each launch's sizes, buffers and images from it,
and interprets the kernel's lowered instructions. Adreno machine code is uploaded, and never executed.
"""

import mmap
import os
import pickle
import sys
from types import SimpleNamespace

import numpy as np
from tinygrad.dtype import dtypes
from tinygrad.helpers import is_image_shape, to_mv
from tinygrad.runtime import ops_python, ops_qcom
from tinygrad.runtime.autogen import kgsl, mesa
from tinygrad.runtime.support.hcq import FileIOInterface
from tinygrad.uop.ops import AxisType, Ops, UOp, python_alu

from scons_tinygrad.cli import main

PROGRAMS_BY_KEY, KERNELS_BY_ADDRESS = {}, {}
REGISTER_WRITE, DESCRIPTOR_BYTES = 4, 64


def bits(word, start, count):
    return word >> start & (1 << count) - 1


def address(words):
    return words[0] | words[1] << 32


class Driver(FileIOInterface):
    def __init__(self, *_):
        self.registers, self.constants, self.clock = {}, None, 0

    def __del__(self):
        pass

    def mmap(self, start, size, protection, flags, offset):
        return self.anon_mmap(0, size, protection, mmap.MAP_SHARED | mmap.MAP_ANON, 0)

    def ioctl(self, request, argument):
        if isinstance(argument, kgsl.struct_kgsl_device_getproperty) and argument.type == kgsl.KGSL_PROP_DEVICE_INFO:
            kgsl.struct_kgsl_devinfo.from_address(argument.value).chip_id = int(
                os.environ.get("CHIP_ID", "06030001"), 16
            )
        elif isinstance(argument, kgsl.struct_kgsl_map_user_mem):
            argument.gpuaddr = argument.hostptr
        elif isinstance(argument, kgsl.struct_kgsl_gpu_command):
            commands = kgsl.struct_kgsl_command_object.from_address(argument.cmdlist)
            self.play(iter(to_mv(commands.gpuaddr, commands.size).cast("I")))
        return 0

    def play(self, words):
        for header in words:
            writes_registers = bits(header, 28, 4) == REGISTER_WRITE
            payload = [next(words) for _ in range(bits(header, 0, 7 if writes_registers else 14))]
            opcode = bits(header, 16, 7)
            if writes_registers:
                self.registers |= dict(enumerate(payload, start=bits(header, 8, 18)))
            elif opcode == mesa.CP_EVENT_WRITE and len(payload) == 4:
                to_mv(address(payload[1:]), 4).cast("I")[0] = payload[3]
            elif opcode == mesa.CP_REG_TO_MEM:
                to_mv(address(payload[1:]), 8).cast("Q")[0] = self.clock
            elif opcode == mesa.CP_LOAD_STATE6_FRAG:
                if (bits(payload[0], 14, 2), bits(payload[0], 18, 4)) == (mesa.ST_CONSTANTS, mesa.SB6_CS_SHADER):
                    self.constants = address(payload[1:])
            elif opcode == mesa.CP_EXEC_CS:
                self.launch(payload[1:4])

    def pointer(self, register):
        return address([self.registers[register], self.registers[register + 1]])

    def image(self, table, index):
        descriptor = to_mv(self.pointer(table) + DESCRIPTOR_BYTES * index, DESCRIPTOR_BYTES).cast("I")
        start, rows, pitch = address(descriptor[4:]), bits(descriptor[1], 15, 15), bits(descriptor[2], 7, 22)
        assert start % 64 == pitch % 64 == 0
        return to_mv(start, rows * pitch)

    def launch(self, groups):
        kernel, program = KERNELS_BY_ADDRESS[self.pointer(mesa.REG_A6XX_SP_CS_CNTL_0 + 4)]
        workgroup = [bits(self.registers[mesa.REG_A6XX_SP_CS_NDRANGE_0], start, 10) + 1 for start in (2, 12, 22)]
        assert workgroup[0] * workgroup[1] * workgroup[2] <= kernel.max_threads
        # This clock likes workgroups four wide, so that a search has something to find.
        self.clock += 1000 * (1 + abs(workgroup[0] - 4))
        if "TIME_ONLY" in os.environ:
            return
        images = [self.image(mesa.REG_A6XX_SP_CS_UAV_BASE, index) for index in range(kernel.ibo_cnt)]
        textures = {
            kernel.tex_to_image[index]: self.image(mesa.REG_A6XX_SP_CS_TEXMEMOBJ_BASE, index)
            for index in range(kernel.tex_cnt)
        }
        images += [textures[position] for position in sorted(textures)]
        pointers = list(to_mv(self.constants + kernel.buf_off, 8 * len(kernel.signature)).cast("Q"))
        memory = [
            images.pop(0) if is_image_shape(shape) else to_mv(pointers.pop(0), shape[0] * dtype.itemsize)
            for _, _, dtype, shape in kernel.signature
        ]
        interpret(program, memory, groups, workgroup)


def interpret(program, memory, groups, workgroup):
    """The interpreter has no global ids, so a kernel that uses them runs as groups of one."""
    copies, is_alone = {}, program.src[0].arg.dont_use_locals
    for uop in program.src[1].src:
        is_global_id = uop.op is Ops.SPECIAL and uop.arg.startswith("i")
        copies[uop] = uop.replace(
            src=tuple(copies.get(source, source) for source in uop.src), arg=f"g{uop.arg}" if is_global_id else uop.arg
        )
        # The interpreter would still load in a branch that is not taken, so a branch becomes a loop of 0 or 1 rounds.
        if is_alone and uop.op is Ops.IF:
            copies[uop] = UOp(Ops.RANGE, dtypes.int, copies[uop].src[:1], (-len(copies), AxisType.REDUCE))
        elif is_alone and uop.op is Ops.ENDIF:
            copies[uop] = UOp(Ops.END, dtypes.void, copies[uop].src * 2)
    if is_alone:
        groups, workgroup = [count * size for count, size in zip(groups, workgroup)], (1, 1, 1)
    binary = SimpleNamespace(lib=pickle.dumps([copies[uop] for uop in program.src[1].src]))
    ops_python.PythonProgram(None, binary)(*memory, global_size=tuple(groups), local_size=tuple(workgroup))


def install():
    to_elf, construct, load, store = UOp.to_elf, ops_qcom.QCOMProgram.__init__, ops_python._load, ops_python._store

    def remember_program(program):
        binary = to_elf(program)
        PROGRAMS_BY_KEY[binary.profile_key] = program
        return binary

    def remember_kernel(kernel, device, binary):
        construct(kernel, device, binary)
        KERNELS_BY_ADDRESS[kernel.lib_gpu.va_addr] = kernel, PROGRAMS_BY_KEY[binary.profile_key]

    # Python 3.11 has no memoryview of halves, and a half image is read and written as floats.
    def load_halves_too(memory, index, dtype):
        if memory.format == "H" and dtypes.is_float(dtype) and index is not None:
            return float(np.uint16(load(memory, index, dtypes.uint16)).view(np.float16))
        return load(memory, index, dtype)

    def store_halves_too(memory, index, value, dtype):
        if memory.format == "H" and dtypes.is_float(dtype):
            value, dtype = int(np.float16(value).view(np.uint16)), dtypes.uint16
        store(memory, index, value, dtype)

    UOp.to_elf, ops_qcom.QCOMProgram.__init__, ops_qcom.FileIOInterface = remember_program, remember_kernel, Driver
    ops_python._load, ops_python._store = load_halves_too, store_halves_too
    ops_python.storage_fmt_for_dtype = lambda dtype: "H" if dtype == dtypes.half else dtype.fmt
    python_alu[Ops.FDIV] = lambda numerator, denominator: numerator * python_alu[Ops.RECIPROCAL](denominator)


if __name__ == "__main__":
    sys.setrecursionlimit(20000)
    install()
    sys.exit(main())
