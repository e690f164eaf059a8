"""Code for each instruction set, read as assembly since the host runs at most one kind."""

import re
import struct

import pytest

from firesteel._compat.native import address_of
from firesteel.context.options import Options
from firesteel.ir.target import KernelRequest
from firesteel.ir.text import parse_kernel
from firesteel.targets.llvm import compile_kernels, library
from firesteel.targets.llvm.assemble import Assembler
from firesteel.targets.llvm.function import write_function
from firesteel.targets.llvm.isa import CPUS
from firesteel.targets.llvm.link import link
from tests.ir.kernels import BY_NAME, CASES, OP_CASES
from tests.targets.llvm.cases import TUNED_CASES

ALL = BY_NAME | {case.name: case for case in TUNED_CASES}


def assembly(name, cpu):
    return Assembler(CPUS[cpu]).assembly(write_function(ALL[name].request(), CPUS[cpu]).text)


@pytest.mark.parametrize(
    ("cpu", "name", "instruction"),
    [
        ("avx2", "softmax", r"vfmadd\d+ps.*%ymm"),
        ("avx2", "symbolic", r"vmaskmovps"),
        ("avx2", "transposed_f32_133_70", r"vunpcklps.*%ymm"),
        ("avx2", "casts_from_f32", r"vcvtps2ph"),
        ("avx2", "mulhi_i32", r"vpmuludq.*%ymm"),
        ("avx512", "softmax", r"vfmadd\d+ps.*%zmm"),
        ("avx512", "kept_on_heap", r"vpmov\w+.*\{%k\d\}"),
        ("avx512", "column_sum", r"vaddps.*%zmm"),
        ("neon", "softmax", r"fmla\s+v\d+\.4s"),
        ("neon", "transposed_f32_133_70", r"zip1\s+v\d+\.4s"),
        ("neon", "casts_from_f32", r"fcvtn\s+v\d+\.4h"),
        ("neon", "maximum_f32", r"fmax\s+v\d+\.4s"),
        ("neon", "mulhi_i32", r"umull2\s+v\d+\.2d"),
    ],
)
def test_code_uses_the_vector_instructions(cpu, name, instruction):
    assert re.search(instruction, assembly(name, cpu))


@pytest.mark.parametrize("cpu", CPUS)
def test_only_large_transposes_prefetch(cpu):
    assert re.search(r"prefetcht1|prfm", assembly("transposed_f32_371_357", cpu))
    assert not re.search(r"prefetcht1|prfm", assembly("transposed_f32_133_70", cpu))


@pytest.mark.parametrize("cpu", CPUS)
def test_nothing_is_contracted(cpu):
    assert not re.search(r"fmadd|fmla", assembly("contiguous", cpu))


@pytest.mark.parametrize("cpu", CPUS)
def test_code_links_and_needs_no_helper_of_the_compiler(cpu):
    cases = [case for case in CASES if case.name.startswith(("casts", "folds"))]
    cases += [ALL[name] for name in ("index_arithmetic", "accesses_i16_13", "sin_f32", "quot_i64")]
    if cpu in ("avx512", "neon"):  # On most hosts, no other test compiles for these.
        cases = CASES + OP_CASES + TUNED_CASES
    for generated in compile_kernels([case.request() for case in cases], Options(), CPUS[cpu]):
        for name, _ in generated.kernel.imports:
            assert address_of(name) and not name.startswith("__"), generated.kernel.name


def test_without_sleef_each_lane_calls_libm(monkeypatch):
    monkeypatch.setattr(library, "address_of", lambda name: None)
    (generated,) = compile_kernels([ALL["atan_f32"].request()], Options())
    assert [name for name, _ in generated.kernel.imports] == ["atanf"]


def test_arm_code_is_linked_to_its_constants_and_its_imports():
    text = """
        declare <4 x float> @outside(<4 x float>) nounwind
        define <4 x float> @f(<4 x float> %x, ptr %p) nounwind {
          %y = fmul <4 x float> %x, <float 1.5, float 2.5, float 3.5, float 4.5>
          PADDING
          %z = tail call <4 x float> @outside(<4 x float> %y)
          ret <4 x float> %z
        }
    """
    # So that the constant lies on another page.
    text = text.replace("PADDING", "store volatile i32 0, ptr %p\n" * 1500)
    code, ((name, slot),) = link(Assembler(CPUS["neon"]).object_code(text), is_arm=True)
    words = list(enumerate(struct.unpack(f"<{len(code) // 4}I", code)))
    at, adrp = next((at, word) for at, word in words if word & 0x9F000000 == 0x90000000)
    load = next(word for _, word in words if word & 0xFFC00000 == 0x3DC00000)
    page = 4 * at // 4096 + ((adrp >> 5 & 0x7FFFF) << 2 | adrp >> 29 & 3)
    assert page > 0
    assert struct.unpack_from("<4f", code, 4096 * page + 16 * (load >> 10 & 0xFFF)) == (
        1.5,
        2.5,
        3.5,
        4.5,
    )
    at, jump = next((at, word) for at, word in words if word >> 26 == 0b000101)
    assert (name, slot) == ("outside", 4 * (at + (jump & 0x3FFFFFF)) + 8)


def test_a_choice_in_place_is_no_masked_store():
    kernel = parse_kernel(
        "with kernel(), outer(i0=4096):\n x = load(f32, p0[i0])\n"
        " store(p0[i0], where(lt(x, 0), 0, x))"
    )
    (generated,) = compile_kernels([KernelRequest("relu", kernel, {})], Options(), CPUS["avx2"])
    assembly = Assembler(CPUS["avx2"]).assembly(generated.text)
    assert "vmovups" in assembly and "vmaskmov" not in assembly
