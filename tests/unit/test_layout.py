"""The Python side of the maps must match the C side."""

import ctypes
import subprocess
from pathlib import Path

from watchdogd.kernel import layout


def test_sizes_offsets_and_numbers_match_the_probes(tmp_path):
    expected = {
        "sizeof(struct shared)": ctypes.sizeof(layout.Shared),
        "sizeof(struct rules)": ctypes.sizeof(layout.Rules),
        "sizeof(struct process)": layout.ACCOUNT.size,
        "sizeof(struct hold)": layout.HOLD.size,
        "sizeof(struct call)": layout.CALL.size,
        "sizeof(struct place)": layout.PLACE.size,
        "sizeof(struct terms)": layout.TERMS.size,
        "sizeof(struct budget)": layout.BUDGET.size,
        "sizeof(struct entry)": layout.ENTRY_BYTES,
        "sizeof(struct slot)": layout.SLOT_BYTES,
        "1 << SLOT_BITS": layout.SLOTS,
        "offsetof(struct call, started_ns)": 24,
        "offsetof(struct call, unmapped_bytes)": 248,
        "offsetof(struct call, piece)": 256,
        "offsetof(struct call, refused_ns)": 264,
        "offsetof(struct call, freed)": 272,
        "offsetof(struct call, turn)": 32,
        **{turn.name: turn.value for turn in layout.Turn},
        **{stage.name: stage.value for stage in layout.ExitStage},
        "IN_SCOPE": layout.IN_SCOPE,
        "ROOTS_CHILD": layout.ROOTS_CHILD,
        "SCOPE_ROOT": layout.SCOPE_ROOT,
    }
    for name, struct in (("shared", layout.Shared), ("rules", layout.Rules), ("meter", layout.Meter)):
        expected |= {f"offsetof(struct {name}, {field})": getattr(struct, field).offset for field, _ in struct._fields_}
    for index, field in enumerate(layout.Account._fields):
        member = f"bytes[K_{field.upper()}]" if field in layout.KINDS else field.replace("place_", "place.")
        expected[f"offsetof(struct process, {member})"] = 8 * index
    for prefix, numbers in (("OP", layout.Op), ("F", layout.Flag), ("EV", layout.Event), ("CMD", layout.Command)):
        expected |= {f"{prefix}_{number.name}": number.value for number in numbers}
    probes = Path(__file__).parents[2] / "probes"
    lines = ["#include <stddef.h>", '#include "libbpf.h"', '#include "types.h"']
    lines += [f'_Static_assert({text} == {value}, "{text}");' for text, value in expected.items()]
    source = tmp_path / "check.c"
    source.write_text("\n".join(lines))
    result = subprocess.run(["cc", "-fsyntax-only", f"-I{probes}", source], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
