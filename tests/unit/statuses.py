"""Made-up answers to `status`. Each fits the schema, and has the fields that a test gives it."""

import types
import typing

from watchdogd.protocol.status import DeviceStatus, JobStatus, ProcessStatus, RoomStatus, Status, UserStatus


def blank(schema):
    """Make the emptiest value of a type: zero, empty or None, or a TypedDict of those."""
    if typing.is_typeddict(schema):
        return {name: blank(field) for name, field in typing.get_type_hints(schema).items()}
    if isinstance(schema, types.UnionType) or typing.get_origin(schema) is typing.Union:
        return None
    return (typing.get_origin(schema) or schema)()


def job(**fields):
    return blank(JobStatus) | fields


def process(**fields):
    return blank(ProcessStatus) | fields


def device(**fields):
    return blank(DeviceStatus) | fields


def user(**fields):
    return blank(UserStatus) | fields


def room(**fields):
    return blank(RoomStatus) | fields


def status(host=None, armed=True, devices=(), **fields):
    """Make the status of a guarded host with 9 bytes of unified memory, of which 5 can be allocated."""
    made = blank(Status)
    made["host"].update(memory_model="unified", total_bytes=9, available_bytes=7, reserve_bytes=2, warn_bytes=3)
    made["host"].update(host or {})
    made["gate"]["armed"] = armed
    made["nvml"]["devices"] = list(devices)
    return made | {"version": "9", "room": room(bytes=5)} | fields
