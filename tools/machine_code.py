"""Reads the kernels out of a library, an object file or a cubin."""

import dataclasses
import functools
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from elftools.elf.elffile import ELFFile

from tools.names import readable

_PYPI_PROGRAMS = Path(sysconfig.get_path("platlib"), "nvidia", "cu13", "bin")


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    architecture: str
    name: str
    symbol: str
    registers: int
    stack_bytes: int
    code: bytes
    cubin: Path

    @functools.cached_property
    def instructions(self) -> list[str]:
        """Without the padding at the end, and without labels' numbers, which count through the cubin."""
        text = _disassemble(self.cubin)[self.symbol]
        lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", re.sub(r"`\(.*?\)", "label", text))
        while lines[-1] == "NOP":
            lines.pop()
        return lines


def _run(program: str, *arguments: str | Path, folder: Path | None = None) -> str:
    path = shutil.which(program, path=_PYPI_PROGRAMS) or shutil.which(program)
    if path is None:
        raise SystemExit(f"{program} is missing. Run: pip install nvidia-cuda-{program}")
    return subprocess.run([path, *arguments], cwd=folder, capture_output=True, text=True).stdout


@functools.cache
def _disassemble(cubin: Path) -> dict[str, str]:
    _, *parts = re.split(r"^\.text\.(\S+):$", _run("nvdisasm", "--print-code", cubin), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _kernels_in_cubin(cubin: Path) -> list[Kernel]:
    architecture = cubin.suffixes[-2][1:]
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", _run("cuobjdump", "-res-usage", cubin))
    with cubin.open("rb") as file:
        elf = ELFFile(file)
        code = {s.name: s.data() for s in elf.iter_sections() if s.name.startswith(".text.")}
    names = readable([symbol for symbol, _, _ in usage])
    return [
        Kernel(architecture, name, symbol, int(registers), int(stack), code[f".text.{symbol}"], cubin)
        for name, (symbol, registers, stack) in zip(names, usage, strict=True)
    ]


def read_kernels(files: Sequence[Path], scratch: Path) -> list[Kernel]:
    """The cubins are put in `scratch`, which must last while `instructions` is used."""
    kernels = []
    for file in files:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        _run("cuobjdump", "--extract-elf", "all", file.resolve(), folder=folder)
        kernels += [kernel for cubin in sorted(folder.iterdir()) for kernel in _kernels_in_cubin(cubin)]
    return kernels
