"""Score `gpu-watchdogd leaks` on leaks from public bug reports. The GPU is simulated, under the stand-in runtime.

Each scene has a daemon and a GPU of its own, and is watched twice: as its cured twin, and then as it leaks.
The exit status is 1 if the goal is missed. Arguments may name some scenes, and `--no-watch` only checks that they grow
and that their twins do not.

The scenes use torch, transformers, Lightning, diffusers, JAX, CuPy and C. Fourteen leak host memory, and most grow by
2 to 8 MiB/s. The true line is the scene's own line that allocates most of what is kept. The list and these
model-labelled lines were fixed before any watch, and the watch of the first run was written without sight of them.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tests.live.rig import SPARK_BYTES, why_no_probes
from tests.real.bench import Bench
from tests.real.public_leaks import catalogue
from tests.real.public_leaks.catalogue import Leak
from tests.real.public_leaks.running import RunningScene
from watchdogd.base.units import GIB, MIB

Result = TypeVar("Result")

# The goal is the true line first for 27 of the 30.
MOST_MISSES = 3
# No scene comes near this, so none is warned about or refused.
ROOM_BYTES = 32 * GIB
# A watch that has not ended by then gets Ctrl-C, as a user's would.
PATIENCE_S = 180
AFTER_CTRL_C_S = 30
# A step that takes this much longer than usual is a stall. A busy machine alone delays some by a second.
STALL_S = 3
# Without a watch, growth is measured over this many seconds. JAX's pool doubles, and so grows seldom.
GROWTH_S = 40
# A twin is flat if it grows at under this share of its leak's rate.
FLAT_SHARE = 0.1


@dataclass(frozen=True)
class Watch:
    """What one `leaks --json` printed, and what became of the job. `answer` is None if the command failed."""

    answer: dict[str, Any] | None
    seconds: float
    harm: str

    @property
    def first_line(self) -> tuple[str, int] | None:
        if self.answer is None:
            return None
        for site in self.answer["sites"]:
            if site["growth_bytes_per_s"]:
                line = site["line"] or {"file": "no line", "line": 0}
                return line["file"], line["line"]
        return None

    @property
    def is_all_clear(self) -> bool:
        """Whether the job was said to have no leak, or to have settled."""
        if self.answer is None or self.first_line:
            return False
        return not self.answer["books"] and not self.answer.get("creep_bytes")

    def describe(self) -> str:
        if self.answer is None:
            return "no answer"
        if self.first_line:
            file, line = self.first_line
            return f"{Path(file).name}:{line}"
        if self.is_all_clear:
            return "settled" if self.answer["settled"] else "no leak"
        return "growth, but no line"


def watch(bench: Bench, scene: RunningScene, output: Path) -> Watch:
    """Run the command on a scene's main process, and keep what it prints in `output` with two suffixes."""
    command = [sys.executable, "-m", "watchdogd", "leaks", *bench.folders, scene.pid, "--json"]
    started = time.monotonic()
    process = bench.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        printed, errors = process.communicate(timeout=PATIENCE_S)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        printed, errors = process.communicate(timeout=AFTER_CTRL_C_S)
    seconds = time.monotonic() - started
    output.with_suffix(".json").write_text(printed)
    output.with_suffix(".stderr").write_text(errors)

    time.sleep(STALL_S)  # A job that the end of the watch has stopped shows only now.
    harm = ""
    if scene.has_ended:
        harm = "crashed"
        output.with_suffix(".crash").write_text(scene.errors)
    elif scene.longest_delay_s(since=started) >= STALL_S:
        harm = "stalled"
    answer = json.loads(printed) if printed else None
    return Watch(answer, seconds, harm)


@contextlib.contextmanager
def quiet_bench(cache: Path, built: Path) -> Iterator[Bench]:
    """Make a bench that does not print its daemon's log at the end."""
    with contextlib.redirect_stdout(io.StringIO()), Bench(cache, built) as bench:
        yield bench


def watch_twin_and_leak(cache: Path, built: Path, outputs: Path, leak: Leak) -> tuple[Watch, Watch]:
    with quiet_bench(cache, built) as bench:
        bench.start_with_room(ROOM_BYTES)
        scene = RunningScene(leak, bench, built)
        twin = watch(bench, scene, outputs / f"{leak.name}-cured")
        if scene.has_ended:
            scene = RunningScene(leak, bench, built)
        scene.start_leaking()
        leaking = watch(bench, scene, outputs / f"{leak.name}-leaking")
    (outputs / f"{leak.name}-daemon.log").write_text(bench.final_log)
    return twin, leaking


def growth_bytes_per_s(scene: RunningScene) -> float:
    times = []
    sizes = []
    for _ in range(GROWTH_S):
        times.append(time.monotonic())
        sizes.append(scene.memory_bytes())
        time.sleep(1)
    return statistics.linear_regression(times, sizes).slope


def measure_twin_and_leak(cache: Path, built: Path, leak: Leak) -> tuple[float, float]:
    with quiet_bench(cache, built) as bench:
        bench.simulate_host(ROOM_BYTES, SPARK_BYTES)
        scene = RunningScene(leak, bench, built)
        twin = growth_bytes_per_s(scene)
        scene.start_leaking()
        return twin, growth_bytes_per_s(scene)


def overlapped(play: Callable[[Leak], Result], leaks: list[Leak], at_once: int) -> Iterator[tuple[Leak, Result]]:
    """Play each scene in a process of its own, because a bench ends all of its process's children."""
    with ProcessPoolExecutor(at_once) as pool:
        yield from zip(leaks, pool.map(play, leaks), strict=True)


def print_score(results: Iterator[tuple[Leak, tuple[Watch, Watch]]]) -> bool:
    """Print a row for each scene and the totals. Return whether the goal is met."""
    row = "{:<19} {:<12} {:<6} {:<30} {:<24} {:>7}  {}"
    print(row.format("Scene", "Library", "Memory", "Leak", "Cured twin", "Seconds", "Harm"))
    scenes = found = false_all_clears = twins_flagged = harmed = 0
    for leak, (twin, leaking) in results:
        is_found = leaking.first_line == leak.true_line
        scenes += 1
        found += is_found
        false_all_clears += leaking.is_all_clear
        twins_flagged += not twin.is_all_clear
        harmed += bool(twin.harm or leaking.harm)
        said = "true line" if is_found else f"MISS: {leaking.describe()}"
        seconds = f"{leaking.seconds:.0f}, {twin.seconds:.0f}"
        harm = leaking.harm or twin.harm
        print(row.format(leak.name, leak.library, leak.memory, said, twin.describe(), seconds, harm), flush=True)
    print(f"\nTrue line first: {found} of {scenes}")
    print(f"False all-clears: {false_all_clears}")
    print(f"Cured twins flagged (told of a line, or of growth that goes on): {twins_flagged}")
    print(f"Jobs crashed or stalled: {harmed}")
    return scenes - found <= MOST_MISSES and not (false_all_clears or twins_flagged or harmed)


def print_growth(results: Iterator[tuple[Leak, tuple[float, float]]]) -> bool:
    """Print how fast each scene and its twin grow. Return whether all scenes grow and all twins are flat."""
    print(f"{'Scene':<19} {'Leak':>6} {'Twin':>6}  (MiB/s)")
    all_sound = True
    for leak, (twin, leaking) in results:
        is_sound = abs(twin) < FLAT_SHARE * leaking
        all_sound &= is_sound
        print(f"{leak.name:<19} {leaking / MIB:6.2f} {twin / MIB:6.2f}  {'' if is_sound else 'UNSOUND'}", flush=True)
    return all_sound


def main() -> int:
    known = catalogue.read_leaks()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.public_leaks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENE", help=f"Of {', '.join(known)}. Default: all.")
    parser.add_argument("--at-once", type=int, default=4, metavar="N", help="How many scenes overlap. Default: 4.")
    parser.add_argument("--outputs", type=Path, default=Path(".cache/public-leaks"), help="Where the answers are kept.")
    parser.add_argument("--no-watch", action="store_true", help="Only check that scenes grow and twins do not.")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no scene {unknown.pop()!r}")
    if reason := why_no_probes():
        sys.exit(reason)
    cache = Path(os.environ.get("REAL_CACHE") or Path.home() / ".cache/gpu-watchdogd")
    leaks = [known[name] for name in options.names or known]

    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder)
        catalogue.build(cache, built)
        if options.no_watch:
            measure = functools.partial(measure_twin_and_leak, cache, built)
            return int(not print_growth(overlapped(measure, leaks, options.at_once)))
        options.outputs.mkdir(parents=True, exist_ok=True)
        play = functools.partial(watch_twin_and_leak, cache, built, options.outputs)
        return int(not print_score(overlapped(play, leaks, options.at_once)))


if __name__ == "__main__":
    sys.exit(main())
