import shutil
import sys

import pytest

from accelerate_awq.custom_ops.cpu import build
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from support.models import CHECKPOINTS
from support.processes import run_python


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """An empty cache and a compiler that writes a line of text, with the libraries that would have been loaded."""
    compiler = tmp_path / "compiler.py"
    compiler.write_text("import sys\nopen(sys.argv[-1], 'w').write('built')\n")
    monkeypatch.setenv("CXX", f"{sys.executable} {compiler}")
    monkeypatch.setenv("ACCELERATE_AWQ_CACHE", str(tmp_path / "cache"))
    libraries = []
    monkeypatch.setattr(build.torch.ops, "load_library", lambda path: libraries.append((path, path.read_bytes()[:5])))
    return libraries


def load():
    build.load_library.__wrapped__("portable")


def test_a_cached_library_needs_no_compiler(loaded, monkeypatch):
    load()
    monkeypatch.setenv("CXX", "no-such-compiler")
    load()
    assert loaded[0] == loaded[1]


def test_another_compiler_builds_its_own_and_so_does_an_updated_one(loaded, tmp_path, monkeypatch):
    load()
    monkeypatch.setenv("CXX", str(compiler := tmp_path / "c++"))
    for version in ("one", "three", "three"):
        if not compiler.exists() or version not in compiler.read_text():
            compiler.write_text(f"#!{sys.executable}\nimport sys\nopen(sys.argv[-1], 'w').write('{version}')\n")
            compiler.chmod(0o755)
        load()
    assert [content[:3] for _, content in loaded] == [b"bui", b"one", b"thr", b"thr"]
    assert len({path for path, _ in loaded}) == 3


def test_a_damaged_library_is_rebuilt(loaded):
    load()
    loaded[0][0].write_bytes(b"junk")
    load()
    assert loaded[1] == loaded[0]


def test_a_library_that_others_could_write_is_not_loaded(loaded, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    load()
    loaded[0][0].chmod(0o777)
    with pytest.warns(FallbackWarning, match="Another user"):
        load()
    assert loaded[1][0].parent != loaded[0][0].parent


def test_a_cache_that_cannot_be_written_is_survived(loaded, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    load()
    assert loaded[0][1] == b"built"


def test_a_failed_build_names_the_cause_and_leaves_nothing(loaded, tmp_path):
    (tmp_path / "compiler.py").write_text("import sys\nsys.exit('error: no omp.h')\n")
    with pytest.raises(build.BuildError, match=r"no omp\.h.*Set CXX"):
        load()
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} <= {".lock"}


def test_the_cache_is_keyed_by_source_and_instruction_set(tmp_path):
    sources = shutil.copytree(build.SOURCES, tmp_path / "csrc")
    assert build.library_name("avx2", sources) == build.library_name("avx2") != build.library_name("avx512")
    (sources / "simd.h").write_text("changed")
    assert build.library_name("avx2", sources) != build.library_name("avx2")


@pytest.mark.parametrize(
    ("level", "features", "may_use_amx", "best"),
    [
        ("AVX512", "amx_int8 avx512_vbmi avx512_vnni avx_vnni", True, "amx"),
        ("AVX512", "amx_int8 avx512_vbmi avx512_vnni avx_vnni", False, "avx512vnni"),
        ("AVX512", "avx512_vbmi avx512_vnni", True, "avx512vnni"),
        ("AVX512", "", True, "avx512"),
        ("AVX2", "amx_int8 avx512_vbmi avx512_vnni avx_vnni", True, "avxvnni"),
        ("AVX2", "", True, "avx2"),
        ("DEFAULT", "", True, "portable"),
        ("SVE256", "neon dot i8mm", False, "i8mm"),
        ("DEFAULT", "neon dot i8mm", False, "i8mm"),
        ("DEFAULT", "neon dot", False, "dotprod"),
        ("DEFAULT", "neon", False, "portable"),
    ],
)
def test_a_cpu_gets_its_best_instruction_set(monkeypatch, level, features, may_use_amx, best):
    monkeypatch.delenv("ACCELERATE_AWQ_CPU_ISA", raising=False)
    monkeypatch.setattr(build.torch.backends.cpu, "get_cpu_capability", lambda: level)
    monkeypatch.setattr(build.torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    monkeypatch.setattr(build, "enable_amx", lambda: may_use_amx)
    assert build.chosen_isa() == best


def test_an_unknown_instruction_set_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("ACCELERATE_AWQ_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'.*portable"):
        build.chosen_isa()


def test_it_generates_with_neither_triton_nor_a_compiler(tmp_path):
    code = f"""
import sys
sys.modules["triton"] = None
from accelerate_awq import explain
from support.models import Sample
sample = Sample({(CHECKPOINTS / "qwen2-gemm").name!r})
assert sample.continues(sample.model)
print(explain(sample.model))
"""
    result = run_python("-c", code, CXX="no-such-compiler", ACCELERATE_AWQ_CACHE=tmp_path)
    assert result.stderr.count("FallbackWarning") == 1
    assert "no-such-compiler, which was not found" in result.stdout
    assert "kernels      PyTorch's built-in int4 matmul" in result.stdout
    assert "15 compiled steps, 0 eager" in result.stdout
