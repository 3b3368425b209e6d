"""Resolving --gpus and CUDA_VISIBLE_DEVICES."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker_shim.visible import BadDevice, Gpu, Mig, from_environment, parse, resolve

GPUS = [
    Gpu(0, "GPU-ab12-00", "H100"),
    Gpu(1, "GPU-ab34-00", "H100", (Mig("MIG-c1-00", 1, 0), Mig("MIG-c2-00", 2, 0))),
]


@pytest.mark.parametrize(
    ("text", "uuids"),
    [
        ("", []),
        ("1, 0,", ["GPU-ab34-00", "GPU-ab12-00"]),
        ("GPU-AB1,0", ["GPU-ab12-00"]),
        ("MIG-c2,GPU-ab12-00", ["MIG-c2-00", "GPU-ab12-00"]),
        ("MIG-GPU-ab34/1/0", ["MIG-c1-00"]),
    ],
)
def test_each_kind_of_name_resolves_to_its_device(text, uuids):
    assert [choice.uuid for choice in resolve(text, GPUS)] == uuids


@pytest.mark.parametrize(
    "text", ["2", "-1", "0,,1", ",", "all", "0 1", "GPU-", "GPU-ab", "GPU-ff", "MIG-c", "MIG-GPU-ab12/1/0", "\u0660"]
)
def test_what_cannot_be_resolved_is_an_error(text):
    with pytest.raises(BadDevice):
        resolve(text, GPUS)


def test_unset_differs_from_empty():
    assert from_environment(GPUS, {}) is None
    assert from_environment(GPUS, {"CUDA_VISIBLE_DEVICES": ""}) == []


def test_an_index_among_different_models_needs_the_pci_order():
    mixed = [Gpu(0, "GPU-0a", "T4"), Gpu(1, "GPU-0b", "H100")]
    environ = {"CUDA_VISIBLE_DEVICES": "0"}
    with pytest.raises(BadDevice, match="PCI_BUS_ID"):
        from_environment(mixed, environ)
    assert from_environment(mixed, environ | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})[0].gpu is mixed[0]


@given(st.lists(st.sampled_from(["0", "1", ",", " ", "-", "/", "GPU-", "MIG-", "ab", "c1", "34"])).map("".join))
def test_a_list_never_gives_more_devices_than_it_has_names(text):
    try:
        choices = resolve(text, GPUS)
    except BadDevice as error:
        assert "\n" not in str(error)
    else:
        assert len(choices) <= len(parse(text))
