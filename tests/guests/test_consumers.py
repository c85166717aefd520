"""CDI and the metrics, inside the unit's sandbox. promtool is real; nvidia-ctk stands in."""

import json
import os
import stat
import subprocess

from tests.guests.gpu_node import REPOSITORY
from tests.support.harness import BALANCED_AT, Bench
from tests.support.waiting import eventually


def test_cdi_is_refreshed_through_its_unit_without_holding_the_boot(node):
    late = "After=multi-user.target\nStartLimitBurst=1\nStartLimitIntervalSec=600"
    node.unit("nvidia-cdi-refresh", "Type=oneshot\nExecStart=/bin/true", late, enable=False)
    node.reboot()
    eventually(lambda: node.starts("nvidia-cdi-refresh") == [8])
    node.sh("migd apply")
    node.settle("all-1g.5gb")
    eventually(lambda: node.starts("nvidia-cdi-refresh") == [8, 14])


def test_cdi_is_refreshed_through_nvidia_ctk_where_there_is_no_unit(node):
    node.write("/usr/bin/nvidia-ctk", '#!/bin/sh\necho "$* $(fake-gpus count)" >>/run/ctk\n', 0o755)
    node.settle("all-1g.5gb")
    eventually(lambda: node.ask("cat /run/ctk") == "cdi generate --output=/var/run/cdi/nvidia.yaml 14")


def test_missing_capability_nodes_are_made(tmp_path):
    bench = Bench(tmp_path, "a100-40gb")
    bench.seed(BALANCED_AT)
    bench.write("/proc/devices", "Character devices:\n195 nvidia\n511 nvidia-caps\n")
    for path in bench.host.path("/dev/nvidia-caps").iterdir():
        path.unlink()
    bench.ok("apply", "-c", "all-balanced")
    nodes = {path.name: path.stat() for path in bench.host.path("/dev/nvidia-caps").iterdir()}
    assert len(nodes) == 8
    assert (nodes["nvidia-cap12"].st_rdev, nodes["nvidia-cap12"].st_mode) == (os.makedev(511, 12), stat.S_IFCHR | 0o444)


def test_promtool_accepts_the_metrics_and_the_alerts_fire(node, tmp_path):
    file = "/var/lib/prometheus/node-exporter/migd.prom"
    node.sh(f"mkdir -p {os.path.dirname(file)}; systemctl restart migd")
    node.settle("all-1g.5gb", f"MIGD_METRICS_FILE={file}")
    assert 'migd_slices{gpu="1",profile="1g.5gb"} 7\n' in node.path(file).read_text()
    node.select("'no\"such\\label'", f"MIGD_METRICS_FILE={file}")
    node.says("failed")
    text = node.path(file).read_text()
    assert "migd_layout_in_place 0\n" in text and "migd_failures_total 1\n" in text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)

    rules = REPOSITORY / "examples/prometheus/alerts.yml"
    subprocess.run(["promtool", "check", "rules", rules], check=True)
    samples = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in ("MigLayoutNotInPlace", "MigNodeNotWell")]
    test = {
        "interval": "1m",
        "input_series": [
            {"series": name, "values": f"{value}+{60 if 'heartbeat' in name else 0}x30"} for name, value in samples
        ],
        "promql_expr_test": [{"expr": "count by (alertname) (ALERTS)", "eval_time": "20m", "exp_samples": firing}],
    }
    critical = 'ALERTS{alertname="MigLayoutNotInPlace",alertstate="firing",severity="critical"}'
    test["promql_expr_test"].append(
        {"expr": 'ALERTS{severity="critical"}', "eval_time": "20m", "exp_samples": [{"labels": critical, "value": 1}]}
    )
    in_place = [each | {"values": "1+0x30"} if "in_place" in each["series"] else each for each in test["input_series"]]
    not_well = {"expr": "count by (alertname) (ALERTS)", "eval_time": "20m", "exp_samples": firing[1:]}
    tests = [test, test | {"input_series": in_place, "promql_expr_test": [not_well]}]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)
