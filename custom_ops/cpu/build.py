"""Compile the C++ kernels once for each source, compiler, setting, instruction set and torch build.

`torch.utils.cpp_extension` is not used: it needs ninja on PATH, which an environment that was never activated lacks,
and a killed build leaves a lock file on which every later process waits for ever.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from accelerate_awq.custom_ops.runtime.disk_cache import cache_folder, entry_path
from accelerate_awq.custom_ops.runtime.notices import long_step
from accelerate_awq.custom_ops.torch_compat import enable_amx

SOURCES = Path(__file__).parent / "csrc"
_TORCH = Path(torch.__file__).parent
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
_X86_FLAGS = {
    "amx": [*_AVX512, "-mavx512vnni", "-mavx512vbmi", "-DAWQ_AMX"],
    "avx512vnni": [*_AVX512, "-mavx512vnni"],
    "avx512": _AVX512,
    "avxvnni": [*_AVX2, "-mavxvnni"],
    "avx2": _AVX2,
}
_ISA_FLAGS = {
    **_X86_FLAGS,
    "i8mm": ["-march=armv8.2-a+dotprod+i8mm", "-DAWQ_DOTPROD", "-DAWQ_I8MM"],
    "dotprod": ["-march=armv8.2-a+dotprod", "-DAWQ_DOTPROD"],
    "portable": [],
}
# A compiler that may fuse a product with a sum can do so in one loop and not in another that must give the same bits.
# And for ARM, GCC moves loads so far ahead that the inner loops run out of registers.
_AS_WRITTEN = ["-ffp-contract=off", "-fno-schedule-insns"]
# The other kernels must not inline rowwise.cpp, whose results have to have the same bits for every caller.
_APART = ("rowwise.cpp", "sample.cpp", "checksum.cpp")


class BuildError(RuntimeError):
    """The kernels cannot be had. The message gives the cause and a hint."""


def supported_isas() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    level, has = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities()
    usable = {
        "amx": level == "AVX512" and has.get("amx_int8") and has.get("avx512_vbmi") and enable_amx(),
        "avx512vnni": level == "AVX512" and has.get("avx512_vnni"),
        "avx512": level == "AVX512",
        "avxvnni": level == "AVX2" and has.get("avx_vnni"),
        "avx2": level in ("AVX2", "AVX512"),
        "i8mm": has.get("dot") and has.get("i8mm"),
        "dotprod": has.get("dot"),
        "portable": True,
    }
    return [isa for isa, is_usable in usable.items() if is_usable]


def chosen_isa() -> str:
    supported = supported_isas()
    isa = os.environ.get("ACCELERATE_AWQ_CPU_ISA", "").lower() or supported[0]
    if isa not in supported:
        raise ValueError(f"ACCELERATE_AWQ_CPU_ISA is {isa!r}. Unset it, or choose from {', '.join(supported)}.")
    return isa


@cache
def load_library(isa: str) -> Any:
    """The namespace of `torch.ops` that holds the kernels for `isa`."""
    try:
        _build_and_load(isa, _library_file(isa))
    except OSError:  # a read-only or full cache costs a build in every process, and nothing more
        try:
            with tempfile.TemporaryDirectory() as scratch:
                _build_and_load(isa, Path(scratch, f"{library_name(isa)}.so"))
        except OSError as error:
            hint = "Set ACCELERATE_AWQ_CACHE to a writable folder from which programs may run."
            raise BuildError(f"the kernels could not be stored and loaded ({error}). {hint}") from error
    return getattr(torch.ops, f"accelerate_awq_{isa}")


def library_name(isa: str, sources: Path = SOURCES) -> str:
    key = hashlib.sha256(repr((torch.__version__, torch.version.git_version, platform.machine(), _flags(isa))).encode())
    for source in sorted(sources.rglob("*.*")):
        key.update(source.read_bytes())
    return f"cpu-{isa}-{key.hexdigest()[:16]}"


def _library_file(isa: str) -> Path:
    """The one for this compiler. Where there is no compiler, one that any has built will do."""
    name = library_name(isa)
    try:
        command = _compiler()
    except BuildError:
        places = (entry_path(file.name) for file in sorted(cache_folder().glob(f"{name}-*.so")))
        if built := next(filter(_is_whole, places), None):
            return built
        raise
    programs = [Path(found).resolve() for found in map(shutil.which, command) if found]
    identity = command, [(str(file), file.stat().st_size, int(file.stat().st_mtime)) for file in programs]
    return entry_path(f"{name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}.so")


def _build_and_load(isa: str, library: Path) -> None:
    if not _is_whole(library):
        with long_step(f"Building the {isa} CPU kernels (once)"), FileLock(library.with_suffix(".lock")):
            if not _is_whole(library):  # another process may have built it while this one waited
                _build(isa, library)
    torch.ops.load_library(library)


def _is_whole(library: Path) -> bool:
    """Loading a truncated library kills the process, so each ends with a checksum of itself."""
    content = library.read_bytes() if library.is_file() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # which no other maker has


def kernel_flags(isa: str) -> list[str]:
    """All that the inner loops need, which know neither torch nor threads."""
    return [
        *("-std=c++20", "-O2", "-fPIC", "-fno-math-errno", "-fvisibility=hidden"),
        *(["-ffp-contract=fast"] if isa in _X86_FLAGS else _AS_WRITTEN),
        *_ISA_FLAGS[isa],
        *(["-DAWQ_AMD"] if isa == "avx512vnni" and _is_amd() else []),
    ]


def _flags(isa: str) -> list[str]:
    openmp = ["-Xpreprocessor", "-fopenmp"] if sys.platform == "darwin" else ["-fopenmp"]
    return [
        *kernel_flags(isa),
        *openmp,
        f"-DAWQ_LIBRARY=accelerate_awq_{isa}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "no C++ compiler was found"
    raise BuildError(f"{missing}. Install g++ or clang++, or set CXX to one.")


def translation_units() -> dict[str, list[Path]]:
    """The files that are compiled as one, since their headers take longer than most of them."""
    return {
        "bindings": sorted(SOURCES.glob("bindings/*.cpp")),
        "kernels": sorted(file for file in SOURCES.glob("*.cpp") if file.name not in (*_APART, "attend.cpp")),
        "attention": [SOURCES / "attend.cpp"],  # which alone takes as long as the other kernels
        "apart": [SOURCES / name for name in _APART],
    }


def _build(isa: str, library: Path) -> None:
    compiler = [*_compiler(), *_flags(isa)]

    def run(*arguments: str | Path) -> None:
        result = subprocess.run([*compiler, *arguments], capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            cause = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr[-200:])
            hint = "Set CXX to a compiler with C++20 and OpenMP."
            raise BuildError(f"{compiler[0]} failed with status {result.returncode} ({cause.strip()}). {hint}")

    def compile_unit(files: list[Path], target: Path) -> None:
        source = target.with_suffix(".cpp")
        source.write_text("".join(f'#include "{file.relative_to(SOURCES)}"\n' for file in files))
        run("-isystem", _TORCH / "include", "-I", SOURCES, "-c", source, "-o", target)

    with tempfile.TemporaryDirectory(dir=library.parent) as scratch, ThreadPoolExecutor() as pool:
        units = translation_units()
        objects = [Path(scratch, f"unit-{name}.o") for name in units]
        list(pool.map(compile_unit, units.values(), objects))
        built = Path(scratch, library.name)
        late_binding = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        run("-shared", *objects, "-L", _TORCH / "lib", "-lc10", "-ltorch_cpu", *late_binding, "-o", built)
        content = built.read_bytes()
        built.write_bytes(content + hashlib.sha256(content).digest())
        built.chmod(0o755)
        built.replace(library)
