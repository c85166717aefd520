"""The rooms of the source stay apart, and the tests are filed like them."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A room may import from those that come before it. One on a line with others may not import those.
ROOMS = [
    *(["core"], ["formats"], ["system"], ["state"], ["site"], ["gpu"], ["consumers"]),
    ["consumers.slurm", "consumers.kubernetes"],
    *(["slices"], ["status"], ["pool", "run"], ["edit"], ["daemon", "sim"], ["selftest"], ["cli"]),
]


def imports_of(path):
    for statement in ast.walk(ast.parse(path.read_text())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


def test_a_room_imports_only_from_the_rooms_before_it():
    ranks = {room: rank for rank, rooms in enumerate(ROOMS) for room in rooms}
    for path in ROOT.glob("migd/*/**/*.py"):
        own = ".".join(path.parent.relative_to(ROOT / "migd").parts)
        assert own in ranks, path
        for name in imports_of(path):
            other = max((room for room in ranks if f"{name}.".startswith(f"migd.{room}.")), key=len, default=own)
            assert other == own or ranks[other] < ranks[own], (path, name)


def test_each_library_has_one_importer():
    importers = {"pynvml": set(), "dbus_next": set(), "sdnotify": set(), "h2": set()}
    for path in ROOT.glob("migd/**/*.py"):
        for name in imports_of(path):
            importers.get(name.partition(".")[0], set()).add(path.stem)
    assert importers == {
        "pynvml": {"nvml"},
        "dbus_next": {"bus"},
        "sdnotify": {"systemd"},
        "h2": {"podresources"},
    }


def test_one_class_name_means_one_thing():
    statements = [each for path in ROOT.glob("migd/**/*.py") for each in ast.parse(path.read_text()).body]
    names = [each.name for each in statements if isinstance(each, ast.ClassDef)]
    aliases = [each.targets[0] for each in statements if isinstance(each, ast.Assign)]
    names += [alias.id for alias in aliases if re.fullmatch("[A-Z][a-z]\\w*", getattr(alias, "id", ""))]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_the_tests_are_filed_by_room_and_import_no_other_test():
    folders = {room for rooms in ROOMS for room in rooms} | {"project", "guests"}
    for path in ROOT.glob("tests/**/*.py"):
        assert not [name for name in imports_of(path) if re.search(r"(^|\.)test_", name)], path
        if path.name.startswith("test_"):
            assert ".".join(path.parent.relative_to(ROOT / "tests").parts) in folders, path
