"""What docs/architecture.md says of the imports."""

import ast
from pathlib import Path

import watchdogd

ROOT = Path(watchdogd.__file__).parent
FEATURES = ("tracking", "outbox", "notices", "incidents", "reclaim", "stop", "gate", "blackbox", "api", "daemon")


def imports(package):
    """Each import in it, as a dotted name."""
    for path in (ROOT / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from (f"{getattr(node, 'module', '')}.{name.name}".lstrip(".") for name in node.names)


def features_used_by(package):
    return {name.split(".")[1] for name in imports(package) if name.startswith("watchdogd.")} & {*FEATURES} - {package}


def test_a_feature_imports_only_those_before_it():
    for index, feature in enumerate(FEATURES):
        assert features_used_by(feature) <= set(FEATURES[:index]), feature


def test_the_shared_parts_import_no_feature():
    shared = ("policy", "sensors", "actions", "evidence", "outputs", "ebpf", "kernel", "config", "tracer")
    assert {package: features_used_by(package) for package in shared} == {package: set() for package in shared}


def test_policy_imports_nothing_that_can_read_or_act():
    computing = ["__future__", "array", "bisect", "collections", "dataclasses", "enum", "fnmatch", "itertools"]
    computing += ["math", "os.path", "re", "typing"]
    computing += [f"watchdogd.{name}" for name in ("policy", "model", "units", "text", "evidence.samples")]
    others = {name for name in imports("policy") if not any(f"{name}.".startswith(f"{ok}.") for ok in computing)}
    # Of the rest it may have types and constants, and one function that splits a path.
    assert {name for name in others if not name.rpartition(".")[2][0].isupper()} == {
        "watchdogd.sensors.cgroups.lineage"
    }
