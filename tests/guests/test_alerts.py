"""The example rules, judged by the real promtool on the metrics of a simulated node."""

import json
import subprocess

import pytest

from tests.guests.gpu_node import REPOSITORY
from tests.support.harness import Bench

CASES = {
    "well": ("all-balanced", {}, []),
    "a pool": ("all-pool", {}, []),
    "no slice": ("all-enabled", {}, ["MigNoUsableGpu", "MigGpuWithoutSlices"]),
    "a unit that is down": ("all-balanced", {'migd_condition{kind="unit-down"}': "1+0x20"}, ["MigNodeNotWell"]),
    "no file": ("all-balanced", {"migd_heartbeat_timestamp_seconds": "0+60x2 stale"}, ["MigMetricsGone"]),
    "a lost card": ("all-balanced", {"migd_gpus_lost": "1+0x20"}, ["MigGpuLost"]),
    "one failed look": ("all-balanced", {"migd_failed_looks": "1+0x20"}, []),
    "a silent driver": ("all-balanced", {"migd_failed_looks": "2+1x20"}, ["MigGpusUnreadable"]),
    "a dead daemon": ("all-balanced", {"migd_heartbeat_timestamp_seconds": "0+60x2 120+0x20"}, ["MigDaemonDead"]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_right_alerts_fire_within_ten_minutes(tmp_path, case):
    label, changed, alerts = CASES[case]
    bench = Bench(tmp_path / "node", "2xa100-40gb")
    bench.select(label, "MIGD_METRICS_FILE=/migd.prom")
    bench.ok("apply")
    samples = (line.rsplit(" ", 1) for line in bench.lines("/migd.prom") if not line.startswith("#"))
    series = {name: f"{value}+0x20" for name, value in samples} | {"migd_heartbeat_timestamp_seconds": "0+60x20"}
    assert changed.keys() <= series.keys()
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "10m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts],
    }
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in (series | changed).items()],
        "promql_expr_test": [firing],
    }
    rules = REPOSITORY / "examples/prometheus/alerts.yml"
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": [test]}))
    assert subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"]).returncode == 0
