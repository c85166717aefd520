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

from migd.cli.commands import COMMANDS
from migd.core import catalogue, settings
from migd.core.verdict import ConditionKind, State
from migd.formats import conf, config, metrics
from migd.formats import hooks as hooks_format
from tests.support.harness import entry

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")), ROOT / "ansible/README.md"]
# Their blocks build on each other, so each page has a test of its own.
FOLLOWED = ("getting-started.md", "tutorial.md", "users.md")


def blocks(language):
    pages = [page for page in PAGES if page.name not in FOLLOWED]
    return [block for page in pages for block in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def links(source):
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text())
    return [((source.parent / name if name else source).resolve(), anchor) for name, anchor in found]


def anchors(target):
    prose = re.sub(r"(?ms)^```.*?^```", "", target.read_text())
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", prose)]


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
    assert conf.parse(text.encode(), "f", {}) == settings.Settings()
    assert re.findall(r"(?m)^#(MIGD_\w+)=", text) == list(settings.KEYS)
    shown = conf.parse(text.replace("#MIGD_", "MIGD_").encode(), "f", {})
    files = {"config_file": settings.CONFIG_FILE, "hooks_file": settings.HOOKS_FILE}
    assert replace(shown, origins={}, files={}) == settings.Settings(**files)


def test_every_setting_hook_command_flag_condition_model_and_metric_is_documented():
    hook_variables = {
        name for path in ROOT.glob("migd/**/*.py") for name in re.findall(r"MIGD_RUN_\w+", path.read_text())
    }
    expected = {
        "reference/settings": [f"`{name}`" for name in settings.KEYS],
        "reference/hooks": [f"`{name}`" for name in (*hooks_format.NAMES, *sorted(hook_variables))],
        "reference/commands": [
            *(f"`migd {name}" for name in COMMANDS),
            *(flag.names.split()[-1] for command in COMMANDS.values() for flag in command.flags),
            *(f"`{each.value}`" for each in (*State, *ConditionKind)),
            *catalogue.models(),
        ],
        "guides/fleet": re.findall(r"(?m)^(migd_\w+):", (ROOT / "ansible/roles/migd/defaults/main.yml").read_text()),
        "guides/monitoring": re.findall(r"TYPE (\w+)", metrics.render("", State.FAILED, [], metrics.MetricValues())),
    }
    assert [word for name, words in expected.items() for word in words if word not in page(name)] == []


def test_every_json_field_is_documented(node):
    bench = node()
    labels = bench.labels(mine=[entry("all", {"1g": 1})])
    keys = set()
    commands = ["switch all-1g", "status", "plan -c all-7g", "list", "list profiles", "list layouts", "doctor"]
    commands += ["history", "jobs --since 1d"]
    for command in (*commands, f"check {labels}", "suggest a=80%", "plan -c nonsense"):
        json.loads(bench.migd(*command.split(), "--json").out, object_hook=keys.update)
        bench.job(0, 0)
    internal = {"slices", "max_count"}  # NVML's own words, inside `compute_profiles`
    assert [key for key in keys - internal if not key[0].isdigit() and f"`{key}`" not in page("reference/json")] == []


def test_links_lead_somewhere():
    broken = [
        (source.name, target.name, anchor)
        for source in PAGES
        for target, anchor in links(source)
        if not target.is_file() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    starts = (ROOT / "README.md", ROOT / "docs/inside/architecture.md")
    linked = {target for start in starts for target, _ in links(start)}
    assert [each for each in ROOT.glob("docs/**/*.md") if each.resolve() not in linked] == []


def test_each_page_that_the_source_names_exists():
    folders = ("migd", "systemd", "examples", "ansible", "benchmarks", "packaging", "hooks")
    files = [ROOT / "Makefile", *(path for folder in folders for path in (ROOT / folder).rglob("*"))]
    texts = [path.read_text(errors="replace") for path in files if path.is_file() and path.suffix != ".pyc"]
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_daemon_starts_before_every_schedulers_unit():
    before = " ".join(re.findall(r"(?m)^Before=(.*)", (ROOT / "systemd/migd.service").read_text())).split()
    assert set(settings.SCHEDULER_UNITS) <= set(before)
