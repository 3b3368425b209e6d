"""Runs the guest's scenes under no guard, earlyoom, nohang and gpu-watchdogd, and prints the table.

Each cell is saved as it finishes, and a saved cell is not run again.
"""

import argparse
import contextlib
import datetime
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.vm.harness.channel import GuestError
from tests.vm.harness.guest import Guest
from tests.vm.installed import installed_image
from tests.vm.scene import GUARDS, OURS, Scene, Stage

RESULTS = Path(__file__).with_name("results") / "guards.json"
# Each scene's workload, and whether the guest has swap.
SCENES = {
    "one call": ("one_call", False),
    "burst": ("burst", False),
    "chunks": ("chunks", False),
    "slow leak": ("leak", False),
    "compilers": ("compilers", False),
    "compilers, swap": ("compilers", True),
    "managed": ("managed", False),
    "managed, swap": ("managed", True),
    "fast load": ("fast_load", False),
    "full server": ("full_server", False),
}
HEALTHY = ("fast load", "full server")
RUN_S = 30
AFTERMATH_S = 3
ANSWER_S = 20
REPORT_S = 30  # an emulated guest can take many seconds to store the evidence that an alert waits for
Cell = dict[str, Any]


def play(stage: Stage, name: str) -> Cell:
    workload, swap = SCENES[name]
    with stage.scene(swap) as scene:
        job = scene.start(workload)
        outcome = job.outcome(RUN_S)
        time.sleep(AFTERMATH_S)  # the job keeps what it got, and a polling guard has its turn
        cell = {"outcome": outcome, "host": stage.guest.health(ANSWER_S)}
        cell["job_lives"] = job.answers(ANSWER_S) if outcome != "stuck" else job.process.status is None
        if cell["host"] != "responsive":
            job.process.kill(group=True)  # through the agent, to learn what became of the others
        with contextlib.suppress(GuestError):
            cell["bystanders_killed"] = [n for n, other in stage.bystanders.items() if other.process.status is not None]
            cell["kernel_kills"] = scene.kernel_kills()
            cell["line_named"] = names_a_line(scene, 0 if name in HEALTHY else REPORT_S)
    cell["measured_on"] = datetime.date.today().isoformat()
    return cell


def names_a_line(scene: Scene, within_s: float) -> bool:
    """Tell whether the guard's log comes to name a line of Python."""
    deadline = time.monotonic() + within_s
    while not re.search(r"(\.py|<string>):\d+", scene.journal()):
        if time.monotonic() >= deadline:
            return False
        time.sleep(1)
    return True


def run(cells: list[tuple[str, str]]) -> Iterator[tuple[str, str, Cell]]:
    """One guest serves for as long as it stays responsive."""
    while cells:
        with tempfile.TemporaryDirectory() as folder, Guest(installed_image(), Path(folder), swap_mib=128) as guest:
            stage = Stage(guest, cells[0][0])
            while cells:
                guard, name = cells.pop(0)
                if guard != stage.guard:
                    stage.use(guard)
                with contextlib.redirect_stdout(sys.stderr):
                    cell = play(stage, name)
                yield guard, name, cell
                if cell["host"] != "responsive" or "line_named" not in cell:
                    break


def harmed(cell: Cell) -> bool:
    return cell["outcome"] != "done" or not cell["job_lives"]


def describe(name: str, cell: Cell) -> str:
    if name in HEALTHY:
        fate = "**harmed**" if harmed(cell) else "runs"
    elif not cell["job_lives"]:
        fate = "killed"
    else:
        fate = {"done": "children killed", "stuck": "still growing"}.get(cell["outcome"], "gets an error")
    losses = [f"**{victim} killed**" for victim in cell["bystanders_killed"]]
    return ", ".join([fate, *losses, *[f"**host {cell['host']}**"] * (cell["host"] != "responsive")])


def tables(results: dict[str, dict[str, Cell]]) -> str:
    guards = [guard for guard in GUARDS if guard in results]
    summary = [["Guard", "Host survived", "Bystanders killed", "Healthy jobs harmed", "Line named", "Kernel OOM kills"]]
    for guard in guards:
        cells = list(results[guard].values())
        healthy = [cell for name, cell in results[guard].items() if name in HEALTHY]
        runaways = [cell for name, cell in results[guard].items() if name not in HEALTHY]
        summary.append(
            [
                guard,
                f"{sum(cell['host'] == 'responsive' for cell in cells)} of {len(cells)}",
                f"{sum(len(cell['bystanders_killed']) for cell in cells)} of {2 * len(cells)}",
                f"{sum(map(harmed, healthy))} of {len(healthy)}",
                f"{sum(cell.get('line_named', False) for cell in runaways)} of {len(runaways)}",
                str(sum(cell.get("kernel_kills", 0) for cell in cells)),
            ]
        )
    detail = [["Scene", *guards]]
    detail += [[n, *(describe(n, results[g][n]) if n in results[g] else "not run" for g in guards)] for n in SCENES]
    return "\n\n".join(map(_markdown, (summary, detail)))


def _markdown(rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.guards", description=__doc__)
    parser.add_argument("--guard", action="append", choices=GUARDS, help=f"Default: all, from none to {OURS}.")
    parser.add_argument("--scene", action="append", choices=SCENES, help="Default: all.")
    parser.add_argument("--cells", type=int, metavar="N", help="Stop after this many.")
    parser.add_argument("--again", action="store_true", help="Run the chosen cells even if they are saved.")
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="FILE")
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    chosen = [(guard, name) for guard in options.guard or GUARDS for name in options.scene or SCENES]
    due = [(guard, name) for guard, name in chosen if options.again or name not in results.get(guard, {})]
    if chosen and not due:
        print(f"These results are saved in {options.results}. Add --again to measure afresh.", file=sys.stderr)
    for guard, name, cell in run(due[: options.cells]):
        print(f"{guard}, {name}: {describe(name, cell)}", file=sys.stderr, flush=True)
        results.setdefault(guard, {})[name] = cell
        options.results.parent.mkdir(exist_ok=True)
        draft = options.results.with_suffix(".new")
        draft.write_text(json.dumps(results, indent=1) + "\n")
        draft.replace(options.results)
    print(tables(results))


if __name__ == "__main__":
    main()
