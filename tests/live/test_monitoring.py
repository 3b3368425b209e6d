"""The alert rules and the dashboard, in a real Prometheus."""

import json
import re
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import pytest

from tests.live.rig import Rig, free_port, wait_for
from tests.live.test_outputs import fetch, hostile_worker
from watchdogd.base.units import GIB

pytestmark = pytest.mark.optional

ROOT = Path(__file__).parents[2]
RULES = f"{ROOT}/monitoring/alerts.yml"
UP = 'up{job="gpu-watchdogd"}'
TEXTFILE = 'node_textfile_mtime_seconds{file="/x/gpu-watchdogd.prom"}'
# A value for each minute, in promtool's notation.
HEALTHY = {
    "exhaustion_seconds": "1e9x70",
    "host_available_bytes": "50x70",
    'threshold_bytes{level="warn"}': "7x70",
    'device_exhaustion_seconds{gpu="3"}': "1e9x70",
    'device_used_bytes{gpu="3"}': "72x70",
    'device_total_bytes{gpu="3"}': "80x70",
    'incidents_total{kind="refused"}': "2x70",
    'incidents_total{kind="stopped"}': "0x70",
    'incidents_total{kind="shortage"}': "0x70",
    'incidents_total{kind="postmortem"}': "1x70",
    "start_time_seconds": "0x70",
    "host_stall_ratio": "0.01x70",
    "gate_armed": "1x70",
    "acting": "1x70",
    UP: "1x70",
    TEXTFILE: "0+60x70",
}
TROUBLE = {
    "GpuHostNearExhaustion": {"exhaustion_seconds": "90x70", "host_available_bytes": "5x70"},
    "GpuNearExhaustion": {'device_exhaustion_seconds{gpu="3"}': "90x70"},
    "GpuAllocationRefused": {'incidents_total{kind="refused"}': "2x65 3x5"},
    "GpuJobStopped": {'incidents_total{kind="stopped"}': "0x65 1x5"},
    "GpuHostShortOfMemory": {'incidents_total{kind="shortage"}': "0x65 1x5"},
    "GpuHostCrashed": {"start_time_seconds": "4000x70"},
    "GpuHostStalling": {"host_stall_ratio": "0.5x70"},
    "GpuWatchdogUnprotected": {"acting": "0x70"},
    "GpuWatchdogDown": {UP: "0x70"},
    "GpuWatchdogTextfileStale": {TEXTFILE: "0x70"},
}
LOADING = {
    "exhaustion_seconds": "90x70",
    'device_exhaustion_seconds{gpu="3"}': "90x70",
    'device_used_bytes{gpu="3"}': "20x70",
}


@pytest.fixture
def programs():
    found = [
        shutil.which(name, path=f"{ROOT}/.cache/prometheus/usr/bin:/usr/bin") for name in ("prometheus", "promtool")
    ]
    if not all(found):
        pytest.skip("needs Prometheus, which `make test` fetches where apt has it")
    return found


def test_each_rule_fires_for_its_own_trouble_and_none_for_a_healthy_host(programs, tmp_path):
    def scene(changes, *alerts):
        series = [
            {"series": name if name in (UP, TEXTFILE) else f"gpu_watchdogd_{name}", "values": values}
            for name, values in (HEALTHY | changes).items()
        ]
        firing = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "70m",
            "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts],
        }
        return {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}

    assert set(TROUBLE) == set(re.findall(r"alert: (\w+)", Path(RULES).read_text()))
    scenes = [scene({}), scene(LOADING), *(scene(changes, alert) for alert, changes in TROUBLE.items())]
    path = tmp_path / "scenes.yml"
    path.write_text(json.dumps({"rule_files": [RULES], "tests": scenes}))
    subprocess.run([programs[1], "check", "rules", RULES], check=True)
    subprocess.run([programs[1], "test", "rules", path], check=True)


def test_a_real_prometheus_scrapes_it_and_runs_the_rules_and_the_dashboard(rig, programs):
    prometheus, promtool = programs
    port = free_port()
    discrete_port = free_port()
    web = free_port()
    rig.start(config=f"[metrics]\nenabled = true\nport = {port}")
    worker = hostile_worker(rig)
    subprocess.run([promtool, "check", "metrics"], input=fetch(port, "/metrics"), text=True, check=True)
    unified = f"127.0.0.1:{port}"
    discrete = f"127.0.0.1:{discrete_port}"
    scrape = {"job_name": "gpu-watchdogd", "static_configs": [{"targets": [unified, discrete]}]}
    # A scrape that outlasts its interval fails, and its series vanish until the next.
    timing = {"scrape_interval": "1s", "evaluation_interval": "200ms"}
    settings = {"global": timing, "scrape_configs": [scrape], "rule_files": [RULES]}
    flags = [f"--config.file={rig.write('prometheus.yml', json.dumps(settings))}", "--log.level=error"]
    rig.spawn([prometheus, *flags, f"--web.listen-address=127.0.0.1:{web}", f"--storage.tsdb.path={rig.folder}/tsdb"])

    def query(expression):
        answer = fetch(web, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        return answer and json.loads(answer)["data"]["result"]

    (series,) = wait_for(lambda: query("gpu_watchdogd_job_gpu_bytes > 0"))
    assert (series["metric"]["program"], series["value"][1]) == ('a"} 1\\n\\\\x1b$(x)', str(3 * GIB))
    assert query(f'ALERTS{{instance="{unified}"}}') == []  # the other target is not up yet
    worker.run("code_of(cuda.alloc, 400 * GIB)")
    firing = wait_for(lambda: query('ALERTS{alertstate="firing"}'))
    assert [alert["metric"]["alertname"] for alert in firing] == ["GpuAllocationRefused"]
    groups = json.loads(fetch(web, "/api/v1/rules"))["data"]["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}

    panels = json.loads((ROOT / "monitoring/dashboard.json").read_text())["panels"]

    def shown(title, instance):
        (panel,) = (panel for panel in panels if panel["title"] == title)
        return [query(target["expr"].replace("$instance", instance)) for target in panel["targets"]]

    def stat(title, instance):
        return wait_for(lambda: shown(title, instance)[0], title)[0]["value"][1]

    def empty():
        return [panel["title"] for panel in panels if not all(shown(panel["title"], unified))]

    wait_for(lambda: empty() == ["Discrete GPUs, in use", "Memory stall"], "the panels")  # this host has no PSI
    assert (stat("Gate", unified), stat("Time to exhaustion", unified)) == ("2", "86400")
    with Rig() as observing:
        observing.simulate(model="discrete", devices=2)
        observing.start(
            "--dry-run", config=f"gate.process_limit = '1GiB'\n[metrics]\nenabled = true\nport = {discrete_port}"
        )
        wait_for(lambda: len(shown("Discrete GPUs, in use", discrete)[0]) == 2)
        assert stat("Gate", discrete) == "1"
        assert shown("Incidents in the last 5 minutes", discrete) == [[]]
        observing.worker().run("cuda.alloc(2 * GIB)")
        (first,) = wait_for(lambda: shown("Incidents in the last 5 minutes", discrete)[0])
        assert first["metric"]["kind"] == "refused, only reported"
