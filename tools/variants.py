"""Builds variants of the package, and loads several into one process.

A variant is a copy of the Python package with an extension of its own. Its name, `jax_mla_<variant>`,
replaces `jax_mla` throughout, and so in the FFI targets' names too.
"""

import dataclasses
import importlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from tools import spills

ROOT = Path(__file__).parents[1]
VARIANTS = ROOT / "build" / "variants"
"""All that a machine with a GPU needs, beside the checkout."""

_WORK = ROOT / "build" / "tuning"  # Variants share one build folder, so that only what differs is compiled.
_PARTS = ("CMakeLists.txt", "cmake", "csrc", "jax_mla")

Files = dict[str, bytes]


@dataclasses.dataclass
class Recipe:
    name: str
    source: str
    """A checkout's folder, a folder to use as this checkout's `csrc`, or a commit."""
    flags: list[str]

    @classmethod
    def parse(cls, text: str) -> "Recipe":
        name, _, rest = text.partition("=")
        words = shlex.split(rest)
        sources = [word for word in words if not word.startswith("-")]
        if not re.fullmatch(r"\w+", name, re.ASCII) or len(sources) > 1:
            raise SystemExit(f"Cannot read {text!r}. Write NAME, or NAME='[FOLDER or COMMIT] [-FLAG ...]'.")
        return cls(name, sources[0] if sources else str(ROOT), [word for word in words if word[0] == "-"])

    def files(self) -> Files:
        folder = Path(self.source)
        if not folder.is_dir():
            files = _read_commit(self.source)
        else:
            root = folder if (folder / "csrc").is_dir() else ROOT
            places = {part: root / part for part in _PARTS} | ({} if root is folder else {"csrc": folder})
            files = {
                name: data for part, place in places.items() for name, data in _read(part, place).items()
            }
        for flag in self.flags:
            if flag.startswith("-D"):
                _define(files, *flag[2:].split("=", 1))
        return files


def _read(name: str, place: Path) -> Files:
    paths = (
        path for path in [place, *place.rglob("*")] if path.is_file() and path.suffix not in (".so", ".pyc")
    )
    return {str(name / path.relative_to(place)): path.read_bytes() for path in paths}


def _read_commit(commit: str) -> Files:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"{commit} is neither a folder nor a commit.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        members = (member for member in tar if member.name.split("/")[0] in _PARTS)
        return {member.name: file.read() for member in members if (file := tar.extractfile(member))}


def _define(files: Files, macro: str, value: str = "1") -> None:
    """Defines it only in the files that use it. As a flag, it would have every file compiled again."""
    users = [n for n in files if n.startswith("csrc/") and re.search(rf"\b{macro}\b".encode(), files[n])]
    if not users:
        raise SystemExit(f"No source uses the macro {macro}.")
    for name in users:
        files[name] = f"#define {macro} {value}\n#line 1\n".encode() + files[name]


def _mirror(files: Files, folder: Path) -> None:
    """Files that are already right keep their times."""
    present = _read("", folder)
    for name in present.keys() - files.keys():
        (folder / name).unlink()
    for name, data in files.items():
        if present.get(name) != data:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)


def _cmake(*arguments: str | Path) -> str:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["cmake", *arguments],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise SystemExit(re.sub(r"(?m)^(ptxas info|.* bytes stack frame).*\n", "", done.stdout))
    return done.stdout


def build(recipe: Recipe, operations: Sequence[str], one_shape: bool) -> list[spills.Usage]:
    """Returns what ptxas says of the kernels that had to be compiled."""
    files, source, objects, staging = recipe.files(), _WORK / "source", _WORK / "objects", _WORK / "staging"
    _mirror(files, source)
    # The loader would otherwise give all variants one copy of each static variable of an inline function.
    (_WORK / "exports").write_text("{ global: PyInit_*; local: *; };\n")
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CUDA_FLAGS": shlex.join(["-Xptxas=-v", *(f for f in recipe.flags if not f.startswith("-D"))]),
        "CMAKE_MODULE_LINKER_FLAGS": shlex.quote(f"-Wl,--version-script={_WORK / 'exports'}"),
        "JAX_MLA_ONE_SHAPE": "ON" if one_shape else "OFF",
        "JAX_MLA_OPERATIONS": ";".join(operations),
        "Python_EXECUTABLE": sys.executable,
        "SKBUILD_SABI_COMPONENT": "Development.SABIModule" if sys.version_info >= (3, 12) else "",
    }
    _cmake("-GNinja", "-S", source, "-B", objects, *(f"-D{name}={value}" for name, value in settings.items()))
    log = _cmake("--build", objects)

    package = VARIANTS / f"jax_mla_{recipe.name}"
    shutil.rmtree(package, ignore_errors=True)
    _mirror(
        {
            name.removeprefix("jax_mla/"): data.replace(b"jax_mla", package.name.encode())
            for name, data in files.items()
            if name.startswith("jax_mla/")
        },
        package,
    )
    _cmake("--install", objects, "--prefix", staging)
    shutil.copytree(staging / "jax_mla", package, dirs_exist_ok=True)
    shutil.rmtree(staging)
    return spills.read_log(log)


def built() -> list[str]:
    return sorted(package.name.removeprefix("jax_mla_") for package in VARIANTS.glob("jax_mla_*"))


def load(name: str) -> ModuleType:
    if name == "installed":
        return importlib.import_module("jax_mla")
    if name not in built():
        raise SystemExit(
            f"{VARIANTS} has no variant {name!r}, only {built()}. Run: python -m tools.tune build"
        )
    if str(VARIANTS) not in sys.path:
        sys.path.append(str(VARIANTS))
    package = f"jax_mla_{name}"
    (library,) = (VARIANTS / package).rglob("_kernels.*so")
    extension = importlib.import_module(".".join([*library.parent.relative_to(VARIANTS).parts, "_kernels"]))
    handlers = extension.handlers  # The package registers them at its first call.
    for target in list(handlers):
        handlers[target.replace("jax_mla", package)] = handlers.pop(target)
    return importlib.import_module(package)
