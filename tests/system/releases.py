"""The packages that the upgrade tests move between."""

import os
import shutil
import subprocess
import sys

from gpu_node import REPOSITORY, build

FIRST_RELEASE = "74ca0251681d0e115b7aa130a78f13a22ee8174e"  # 0.1.0, whose deb had /etc/migd.conf as a conffile
NEW_SETTING = "\n# A setting that only the next release describes.\n#MIGD_LATER=no\n"
SOURCES = ("migd", "hooks", "packaging", "systemd", "docs", "examples", "README.md", "LICENSE")


def build_first(kind, folder):
    """The first release, built by its own scripts."""
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=REPOSITORY, capture_output=True)
    assert archive.returncode == 0, (
        f"the upgrade tests need commit {FIRST_RELEASE[:7]} from the project's history; "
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
    """Builds each of "first", "this" and "next" once, when a test first asks for it."""

    def __init__(self, tmp_path_factory):
        self._folders, self._built = tmp_path_factory, {}

    def package(self, kind, name):
        if (kind, name) not in self._built:
            builder = {"first": build_first, "this": build, "next": build_next}[name]
            self._built[kind, name] = builder(kind, self._folders.mktemp(f"{name}-{kind}"))
        return self._built[kind, name]

    def install(self, node, kind, name):
        """Install or upgrade as an unattended run does: with no input, and no option that answers a question."""
        shutil.copy(self.package(kind, name), node.path(f"/root/{name}.{kind}"))
        # Debian has no rpm database to satisfy the rpm's dependencies.
        tool = {"deb": "dpkg -i", "rpm": "rpm -U --nodeps"}[kind]
        return node.sh(f"{tool} /root/{name}.{kind} </dev/null 2>&1")
