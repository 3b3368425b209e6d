"""`doctor`'s proof. It prints the hardware report."""

import json


def test_doctor_proves_the_gate_beside_a_daemon_that_files_nothing(machine, capsys):
    machine.start_with_probes()
    report = json.loads(machine.cli("doctor", "--json", f"--proc-root={machine.gpu.proc_root}").stdout)
    check = next(check for check in report["checks"] if check["name"] == "driver")
    with capsys.disabled():
        print(f"\n{check['detail']}\n{json.dumps(report['hardware'])}")
    assert check["status"] == "ok" and report["hardware"]["proven"], check
    assert report["hardware"]["gate_method"] == machine.status()["gate"]["method"]
    machine.stop()  # which files whatever was still in doubt
    assert not machine.incidents()
