"""The helper's own JSON and C structures, against the libraries that it is too small to import."""

import ctypes
import json
import os
import subprocess

import pynvml
from hypothesis import given, settings
from hypothesis import strategies as st

from watchdogd.base.children import spawn_standing
from watchdogd.host.sensors import nvml_helper

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(VALUES)
def test_whatever_the_driver_says_is_one_line_of_json(value):
    line = nvml_helper.to_json(value)
    assert json.loads(line) == value
    assert "\n" not in line


def layout(structure):
    fields = [getattr(structure, name) for name, _ in structure._fields_]
    return ctypes.sizeof(structure), [(field.offset, field.size) for field in fields]


def test_the_structures_are_those_of_nvidias_bindings():
    assert layout(nvml_helper.Memory) == layout(pynvml.c_nvmlMemory_t)
    assert layout(nvml_helper.ProcessInfo) == layout(pynvml.c_nvmlProcessInfo_v3_t)


def test_the_helper_ends_quietly_when_nobody_reads_its_answer():
    reader, writer = os.pipe()
    os.close(reader)
    helper = spawn_standing(nvml_helper.__name__, stdin=subprocess.PIPE, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert helper.communicate(b"\n")[1] == b""
