"""Exports are followed by what they do, however they were compiled. The libraries are read, and never run."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from watchdogd import BUILT_DIR
from watchdogd.base.libc import MACHINE
from watchdogd.kernel.elf import Elf
from watchdogd.kernel.placement.points import MAX_TABLE_BYTES, find_exports, place_probes
from watchdogd.kernel.placement.stubs import ARCHITECTURES, find_late_prologue, follow_stub
from watchdogd.kernel.placement.symbols import ARGUMENT_WIDTHS, PATCHED, SYMBOLS

SHAPES = Path(__file__).with_name("shapes.c")
NO_STUBS = SHAPES.parents[1] / "live/no_stubs.S"
POINTER_AND_SIZE = (8, 8)
ZIG = (sys.executable, "-m", "ziglang")
HARDENING = {"x86_64": "-fcf-protection=full", "aarch64": "-mbranch-protection=standard"}
OPTIONS = ("-O0", "-O2", "-Os", "-O2 {hardening} -fno-optimize-sibling-calls -fno-omit-frame-pointer")
BUILDS = [("clang", machine, options) for machine in ARCHITECTURES for options in OPTIONS]
BUILDS += [("gcc", MACHINE, options) for options in (*OPTIONS, "-O1", "-O3 -Wl,-z,pack-relative-relocs")]


@contextlib.contextmanager
def opened(path, machine):
    with open(path, "rb") as file:
        yield Elf(file.fileno(), MAX_TABLE_BYTES, machine)


def build(output, compiler, machine, *arguments):
    flags = ["-fPIC", "-fno-stack-protector", *arguments]
    if compiler == "gcc":
        subprocess.run(["gcc", "-shared", "-nostdlib", *flags, "-o", output], check=True)
        return output
    # Asked to link, `zig cc` would first spend seconds on a runtime library for each target and level of optimisation.
    code = output.with_suffix(".o")
    target = f"{machine}-linux-gnu"
    subprocess.run([*ZIG, "cc", "-c", "-target", target, "-fno-sanitize=all", *flags, "-o", code], check=True)
    subprocess.run([*ZIG, "ld.lld", "-shared", "-znow", "--eh-frame-hdr", code, "-o", output], check=True)
    return output


@pytest.fixture(scope="module", params=BUILDS, ids=" ".join)
def shapes(request, tmp_path_factory):
    compiler, machine, options = request.param
    options = options.format(hardening=HARDENING[machine]).split()
    path = build(tmp_path_factory.mktemp("shapes") / "shapes.so", compiler, machine, "-g", *options, SHAPES)
    with opened(path, machine) as library:
        yield library


def test_every_stub_is_followed_to_its_function_and_nothing_else_is(shapes):
    allocate = next(function.offset for function in shapes.functions(False) if function.name == "allocate")
    exports = [function for function in shapes.functions(True) if not function.name.startswith("cu")]
    found = {export.name: follow_stub(shapes, export, POINTER_AND_SIZE).target for export in exports}
    assert len(found) == SHAPES.read_text().count("\nSHAPE(") - 2
    assert found == {name: allocate if name.startswith("stub_") else None for name in found}


def test_a_function_that_another_export_calls_too_is_not_probed_for_a_stub(shapes):
    exports = find_exports(shapes)
    offsets = place_probes(shapes, exports)
    assert follow_stub(shapes, exports["cuMemHostAlloc"], ARGUMENT_WIDTHS["cuMemHostAlloc"]).target
    assert {name for name, export in exports.items() if offsets[name] != export.offset} == {"cuMemAlloc_v2"}


@pytest.mark.parametrize("machine", ARCHITECTURES)
@pytest.mark.parametrize(
    ("shape", "is_usable"),
    [("LATE_FRAME", True), ("EARLY_FRAME", False), ("SPOILT_SIZE", False), ("EARLY_WORK", False)],
)
def test_a_prologue_serves_only_past_the_patch_and_with_the_call_untouched(tmp_path, machine, shape, is_usable):
    with opened(build(tmp_path / "libcuda.so", "clang", machine, f"-D{shape}", NO_STUBS), machine) as library:
        export = find_exports(library)["cuMemAlloc_v2"]
        prologue = export.offset + {"x86_64": 12, "aarch64": 24}[machine]
        assert follow_stub(library, export, POINTER_AND_SIZE).target is None
        assert find_late_prologue(library, export, POINTER_AND_SIZE) == (prologue if is_usable else None)


@pytest.mark.parametrize("machine", ARCHITECTURES)
def test_the_stand_in_has_a_stub_for_every_export_that_gets_patched(machine):
    with opened(Path(BUILT_DIR, machine, "libcuda.so.1"), machine) as library:
        exports = find_exports(library)
        offsets = place_probes(library, exports)
    assert {name for name, export in exports.items() if offsets[name] != export.offset} == PATCHED


def test_every_probed_function_has_a_signature():
    assert ARGUMENT_WIDTHS.keys() == SYMBOLS.keys()


@pytest.mark.parametrize("machine", ARCHITECTURES)
@given(position=st.integers(0, 40), junk=st.binary(min_size=1, max_size=64))
def test_any_code_leads_to_code_or_nowhere(machine, position, junk):
    path = Path(BUILT_DIR, machine, "libcuda.so.1")
    with open(os.memfd_create("library"), "w+b", 0) as file:
        file.write(path.read_bytes())
        library = Elf(file.fileno(), MAX_TABLE_BYTES, machine)
        export = find_exports(library)["cuMemAlloc_v2"]
        os.pwrite(file.fileno(), junk, export.offset + position)
        offset = place_probes(library, {export.name: export})[export.name]
        assert library.code_at(library.address_of(offset), 1)
