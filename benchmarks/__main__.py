"""`make bench`: the benchmarks that are safe outside a guest. Exits non-zero if a target is missed."""

import argparse
import compileall
import importlib
import sys

import watchdogd
from tests.live.rig import why_no_probes

QUICK = ("hold", "unnoticed", "observe", "probes", "idle", "scale", "floods", "training")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"Of {', '.join(QUICK)}, soak and leaks. Default: all but the last."
    )
    names = parser.parse_args().names or [*QUICK, "soak"]
    if unknown := set(names) - {*QUICK, "soak", "leaks"}:
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    if reason := why_no_probes():
        sys.exit(reason)
    # As an install does. A process that must compile its source starts later, and keeps more memory.
    compileall.compile_dir(watchdogd.__path__[0], quiet=1)
    missed = False
    for name in names:
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{module.__doc__}", flush=True)
        for row in module.measure():
            verdict = "" if row.met is None else f"  [{'met' if row.met else 'MISSED'}: {row.target}]"
            print(f"  {row.name}: {row.value}{verdict}", flush=True)
            missed |= row.met is False
    return int(missed)


sys.exit(main())
