"""The core page and the users' page work when they are followed from top to bottom."""

import os
import re
import shlex
from pathlib import Path

from tests.support.waiting import eventually

DOCS = Path(__file__).parents[2] / "docs"
A_SHORT_TRIAL = "--trial 0.1"


def blocks(name):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (DOCS / name).read_text())


def follow(bench, transcript):
    """Run each command, and compare what it prints. Where lines break does not count, and `...` is any text."""
    for command, shown in re.findall(r"(?m)^\$ (?:sudo )?migd (.*)\n((?:(?!\$ ).*\n)*)", transcript):
        words = shlex.split(re.sub(r"--trial \w+", A_SHORT_TRIAL, command))
        result = bench.migd(*words, env={"PATH": os.defpath})
        printed = " ".join(result.out.replace(str(bench.host.root), "").split())
        assert re.fullmatch(".+".join(map(re.escape, " ".join(shown.split()).split("..."))), printed), result.said
        assert result.code == (1 if "State:    failed" in shown else 0), result.said


def test_the_core_page(node, quick):
    bench = node("2xh100-80gb")
    bench.unit("vllm.service", After="migd.service")
    bench.write("/etc/migd.conf", (DOCS.parent / "packaging/migd.conf").read_text())
    bench.daemon().ready()
    for language, block in blocks("getting-started.md"):
        if language == "console":
            follow(bench, block)
        elif file := re.match(r"# (/etc/\S+)", block):
            bench.write(file[1], block)
    assert "stop vllm.service" in bench.unit_log()
    assert bench.active("vllm.service")


def test_the_users_page(node):
    bench = node("2xh100-80gb")
    bench.ok("switch", "all-pool")
    for language, block in blocks("guides/users.md"):
        if language == "console":
            follow(bench, block)
            eventually(lambda: not bench.ok("jobs", "--json").json["jobs"])
