"""Reads the machine code of compiled kernels, to count what a GPU would execute."""

import importlib.metadata
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

FLOAT64 = r"D(ADD|MUL|FMA|SETP|MNMX)|\w+2\w+\S*\.F64|MUFU\.\w+64H"
LOCAL_MEMORY = r"LDL|STL"


class Instruction(NamedTuple):
    address: int
    is_conditional: bool
    opcode: str
    operands: str


class Kernel(NamedTuple):
    registers: int
    instructions: list[Instruction]


def count(instructions, opcodes):
    return sum(bool(re.match(opcodes, each.opcode)) for each in instructions)


def kernels_of(cubin):
    """Each kernel by its name."""
    (tool,) = (file.locate() for file in importlib.metadata.files("nvidia-cuda-cuobjdump") if file.name == "cuobjdump")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        path = f"{Path(tool).parent}{os.pathsep}{os.environ['PATH']}"  # it calls nvdisasm, which lies beside it
        listing = subprocess.check_output([tool, "-sass", "-res-usage", file.name], env={"PATH": path}, text=True)
    registers = dict(re.findall(r"Function (\w+):\s+REG:(\d+)", listing))
    kernels = {}
    for name, code in re.findall(r"Function : (\w+)(.*?)\.{10}", listing, re.DOTALL):
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+?)( .*?)?;", code)
        instructions = [Instruction(int(at, 16), bool(guard), opcode, rest) for at, guard, opcode, rest in lines]
        kernels[name] = Kernel(int(registers[name]), instructions)
    return kernels


def _successors(instruction):
    """The addresses that can come next. A call leads to a slow path, as does a warp that has diverged."""
    following = instruction.address + 16
    if instruction.opcode.startswith(("CALL", "EXIT", "RET")):
        return [following] * instruction.is_conditional
    if not instruction.opcode.startswith("BRA") or instruction.opcode == "BRA.DIV":
        return [following]
    target = int(instruction.operands.split()[-1], 16)
    return [target, following] if instruction.is_conditional or "," in instruction.operands else [target]


def hot_loop(kernel, work):
    """The shortest way round any loop that does the work: at least so many instructions of each kind of opcode."""
    kinds = {each.address: [count([each], opcodes) for opcodes in work] for each in kernel.instructions}
    wanted = tuple(work.values())

    def way_round(first, last):
        paths = {first: {(0,) * len(work): ()}}  # the shortest to each address, for each amount of work done
        for each in kernel.instructions[first // 16 : last // 16 + 1]:
            for done, path in paths.pop(each.address, {}).items():
                done = tuple(min(a + b, most) for a, b, most in zip(done, kinds[each.address], wanted, strict=True))
                if each.address == last and done == wanted:
                    yield (*path, each)
                for address in _successors(each):
                    known = paths.setdefault(address, {})
                    if done not in known or len(known[done]) > len(path) + 1:
                        known[done] = (*path, each)

    loops = [(to, each.address) for each in kernel.instructions for to in _successors(each) if to < each.address]
    return min((path for loop in loops for path in way_round(*loop)), key=len)
