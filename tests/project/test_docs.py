"""The docs and examples stay true."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from migd.cli.arguments import COMMANDS
from migd.core import catalogue, settings
from migd.core.verdict import State
from migd.formats import conf, config, metrics
from migd.formats import hooks as hooks_format
from tests.support.harness import entry

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pages = [page for page in PAGES if page.name != "tutorial.md"]  # its blocks build on each other, in its own test
    return [block for page in pages for block in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


@pytest.mark.parametrize("block", blocks("console"), ids=lambda block: block.split("\n")[0])
def test_a_transcript_is_what_the_commands_print(block, tmp_path):
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
        argv = [sys.executable, "-m", *shlex.split(command)]
        assert subprocess.check_output(argv, env={**os.environ, "XDG_STATE_HOME": tmp_path}, text=True) == shown


def test_every_yaml_example_is_read_and_fits(node):
    bench = node("8xa100-40gb")
    for text in blocks("yaml") + [path.read_text() for path in ROOT.glob("examples/*.yaml")]:
        if "\nhooks:" in text:
            assert hooks_format.parse("example", text.encode())
        else:
            assert config.parse([("example", text.encode())])
            bench.ok("check", "-", "--gpus", "8xa100-40gb", stdin=text)


def test_the_shipped_conf_selects_nothing_and_shows_every_default():
    text = (ROOT / "packaging/migd.conf").read_text()
    assert conf.parse(text.encode(), "f", {}) == settings.Settings(blank=False)
    assert re.findall(r"(?m)^#(MIGD_\w+)=", text) == list(settings.KEYS)
    shown = conf.parse(text.replace("#MIGD_", "MIGD_").encode(), "f", {})
    files = {"config_file": settings.CONFIG_FILE, "hooks_file": settings.HOOKS_FILE}
    assert replace(shown, origins={}, files={}) == settings.Settings(**files, blank=False)


def test_every_setting_hook_command_model_and_metric_is_documented():
    expected = {
        "configuration": [f"`{name}`" for name in (*settings.KEYS, *hooks_format.NAMES)],
        "commands": [*(f"`migd {name}" for name in COMMANDS), *catalogue.models()],
        "monitoring": re.findall(r"TYPE (\w+)", metrics.render("", State.FAILED, [], metrics.MetricValues())),
    }
    assert [word for name, words in expected.items() for word in words if word not in page(name)] == []


def test_every_json_field_is_documented(node):
    bench = node()
    labels = bench.labels(mine=[entry("all", {"1g": 1})])
    keys = set()
    commands = ["switch all-1g", "status", "plan -c all-7g", "list", "list profiles", "list layouts", "doctor"]
    commands += ["history"]
    for command in (*commands, f"check {labels}", "suggest a=80%", "plan -c nonsense"):
        json.loads(bench.migd(*command.split(), "--json").out, object_hook=keys.update)
        bench.job(0, 0)
    internal = {"slices", "max_count"}  # NVML's own words, inside `compute_profiles`
    assert [key for key in keys - internal if not key[0].isdigit() and f"`{key}`" not in page("commands")] == []


def test_links_lead_somewhere():
    for source in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (source.parent / name if name else source).read_text())
            assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings], (source, name)


def test_the_daemon_starts_before_every_schedulers_unit():
    before = " ".join(re.findall(r"(?m)^Before=(.*)", (ROOT / "systemd/migd.service").read_text())).split()
    assert set(settings.SCHEDULER_UNITS) <= set(before)
