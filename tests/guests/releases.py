"""The packages that the upgrade tests move between."""

import os
import shutil
import subprocess
import sys
from functools import partial

from tests.guests.gpu_node import REPOSITORY, build

RELEASED = {
    "0.1.0": "74ca0251681d0e115b7aa130a78f13a22ee8174e",  # its deb had /etc/migd.conf as a conffile
    "0.2.0": "186305e981edf88b3225c4a90c7982da8811731b",
    "0.3.0": "85a09bfbd413e1b50aefade803128ce78acee340",
}
NEW_SETTING = "\n# A setting that only the next release describes.\n#MIGD_LATER=no\n"
SOURCES = ("migd", "hooks", "packaging", "systemd", "docs", "examples", "LICENSE", *REPOSITORY.glob("*.md"))


def build_released(commit, kind, folder):
    """An earlier release, built by its own scripts."""
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True)
    assert archive.returncode == 0, (
        f"the upgrade tests need commit {commit[:7]} from the project's history; "
        f"in a shallow clone, run `git fetch --unshallow`. git said: {archive.stderr.decode()}"
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return _build_tree(kind, folder, release=1)


def build_next(kind, folder):
    """The working tree as a later release, whose conf has one more setting to describe."""
    subprocess.run(["cp", "-a", *SOURCES, folder], cwd=REPOSITORY, check=True)
    with open(folder / "packaging/migd.conf", "a") as conf:
        conf.write(NEW_SETTING)
    return _build_tree(kind, folder, release=2)


def _build_tree(kind, folder, release):
    environment = {**os.environ, "DIST": str(folder / "dist"), "RELEASE": str(release)}
    command = ["sh", "packaging/build.sh", kind, sys.executable]
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    return next(folder.glob(f"dist/*.{kind}"))


class Releases:
    """Builds each released version, "this" and "next" once, when a test first asks for it."""

    def __init__(self, tmp_path_factory):
        self._folders, self._built = tmp_path_factory, {}

    def package(self, kind, name):
        if (kind, name) not in self._built:
            builder = {"this": build, "next": build_next}.get(name) or partial(build_released, RELEASED[name])
            self._built[kind, name] = builder(kind, self._folders.mktemp(f"{name}-{kind}"))
        return self._built[kind, name]

    def install(self, node, kind, name):
        """Install or upgrade as an unattended run does: with no input, and no option that answers a question."""
        shutil.copy(self.package(kind, name), node.path(f"/root/{name}.{kind}"))
        # Debian has no rpm database to satisfy the rpm's dependencies.
        tool = {"deb": "dpkg -i", "rpm": "rpm -U --nodeps"}[kind]
        return node.sh(f"{tool} /root/{name}.{kind} </dev/null 2>&1")
