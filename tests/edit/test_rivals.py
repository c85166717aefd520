"""The site's own units that change MIG, as `doctor` and `import` name them."""

import os
import time

import pytest

from migd.edit import rivals
from migd.sim.host import SimulatedHost
from migd.system import files
from tests.support.harness import BALANCED_AT

ETC, LIB = "/etc/systemd/system", "/usr/lib/systemd/system"
CARVE = "nvidia-smi mig -cgi 9,9 -C"

CHANGING_COMMANDS = [
    "-/usr/bin/nvidia-smi -i 0 -mig 1",
    "+-nvidia-smi --id=0 --multi-instance-gpu=1",
    "@/bin/sh carve -c 'nvidia-smi mig -dci'",
    "/usr/bin/nvidia-smi \\\n# why\n  mig -i 0 \\\n  --create-gpu-instance 9",
    "/bin/true ; /usr/bin/nvidia-smi mig -dgi",
    "/usr/bin/nvidia-mig-parted -d apply -f /srv/layouts.yaml -c halves",
    "/usr/bin/env A=b timeout 60 nvidia-mig-parted restore -f /srv/saved",
    '/bin/bash -eo pipefail -o nounset -lc "sleep 5 && for i in 0 1; do nvidia-smi -i $$i -mig 1; done"',
    f"/usr/bin/flock /run/lock/mig -c '{CARVE}'",
    "/bin/sh -c 'nvidia-mig-parted assert -c a || nvidia-mig-parted apply -c a'",
    "/usr/bin/nvidia-smi $ARGS\nEnvironment='ARGS=mig -cgi 9'",
    "/bin/bash -e /opt/carve start",
    "/usr/bin/flock -n /run/lock/mig /opt/carve",
    "/bin/sh carve\nWorkingDirectory=/opt",
    "/bin/sh -c 'cd /opt; ./carve'",
    "linked",
]
HARMLESS_COMMANDS = [
    "/usr/bin/nvidia-smi -pl 500",
    "/usr/bin/nvidia-smi mig -lgi",
    "/usr/bin/nvidia-smi mig -cgi --help",
    "/usr/bin/nvidia-smi --query-gpu=mig.mode.current --format=csv",
    "/usr/bin/nvidia-mig-parted assert -c apply",
    "/usr/bin/nvidia-mig-parted export",
    "/bin/sh -c 'nvidia-smi -L | grep -c -mig; other -mig 1'",
    f"/bin/true\n#ExecStart={CARVE}\n;ExecStart={CARVE}\nExecReload={CARVE}\nDescription={CARVE}",
    f"{CARVE}\nExecStart=\nExecStart=/bin/true",
    "/bin/cp /opt/carve /srv",
    "/usr/bin/flock /opt/notes /bin/true",
    "/usr/bin/ssh other nvidia-smi -mig 1",
    "/opt/compiled",
    "/opt/pipe",
    "/opt/missing 'unpaired",
]
CHANGING_SCRIPTS = [
    f"# it's ours\nif [ $# -eq 0 ]; then sudo {CARVE} >/dev/null 2>&1; fi",
    'SMI="${SMI:-/usr/bin/nvidia-smi}"\nretry 3 "$SMI" -i $(first gpu) \\\n -mig 1',
    "export SMI=$(command -v nvidia-smi)\n$SMI mig -dgi",
    'said="$(nvidia-smi -i "$gpu" -mig 1)"',
    f'command="{CARVE}"\neval "$command"',
    f"cat <<EOF\nit's text\nEOF\n{CARVE}",
    'here="$(cd "$(dirname "$0")" && pwd)"\n. "$here/carve"',
    '#!/usr/bin/env python3\nsubprocess.run(["nvidia-smi", "-i", gpu, "-mig", "1"])',
    '#!/usr/bin/python3\nos.system(f"nvidia-smi mig -i {gpu} -cgi 9")',
]
HARMLESS_SCRIPTS = [
    f"# {CARVE}\nnvidia-smi -pm 1  # not {CARVE}",
    f"echo run {CARVE}\nusage '{CARVE}'\necho \"or \\`{CARVE}\\`\" '$({CARVE})'",
    f"cat <<-'EOF' >/etc/motd\n\t{CARVE}\n\tEOF",
    "sort >/opt/carve\n/opt/script\n" + "a=$a$a$a.\n" * 40,
    f'#!/usr/bin/python3\n"""\n{CARVE}\n"""\nprint("{CARVE}")',
    f"#!/usr/bin/perl\n=pod\n{CARVE}\n=cut",
]


@pytest.fixture
def host(tmp_path):
    made = SimulatedHost(tmp_path)
    write(made, "/opt/carve", f"#!/bin/sh\n{CARVE}\n", 0o755)
    write(made, "/opt/notes", CARVE)
    write(made, "/opt/compiled", f"\x7fELF\0\n{CARVE}\n", 0o755)
    link(made, "/usr/local/bin/linked", "/opt/carve")
    os.mkfifo(made.path("/opt/pipe"), 0o755)
    return made


def write(host, inside, text, mode=0o644):
    path = host.path(inside)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def link(host, inside, target):
    host.path(inside).parent.mkdir(parents=True, exist_ok=True)
    host.path(inside).symlink_to(target)


def enable(host, name, text=None, wanted_in=f"{ETC}/multi-user.target.wants"):
    if text is not None:
        write(host, f"{LIB}/{name}", f"[Service]\n{text}\n")
    link(host, f"{wanted_in}/{name}", f"{LIB}/{name}")


def remedies(host, mode_only=False):
    return {rival.text.split()[0].removesuffix(".service"): rival.remedy for rival in rivals.find(host, mode_only)}


def test_a_unit_is_named_only_if_a_command_of_its_own_changes_mig(host, capfd):
    commands = [*CHANGING_COMMANDS, *HARMLESS_COMMANDS]
    for number, command in enumerate(commands):
        enable(host, f"{number:02}.service", f"ExecStart={command}")
    assert [commands[int(name)] for name in remedies(host)] == CHANGING_COMMANDS
    assert not capfd.readouterr().err


def test_a_script_counts_only_for_what_it_would_run(host, capfd):
    scripts = [*CHANGING_SCRIPTS, *HARMLESS_SCRIPTS]
    write(host, "/opt/script", "/opt/script\n" * 50, 0o755)
    for number, script in enumerate(scripts):
        write(host, f"/opt/{number}", script, 0o755)
        enable(host, f"{number:02}.service", f"ExecStartPre=/opt/{number}")
    assert [scripts[int(name)] for name in remedies(host)] == CHANGING_SCRIPTS
    assert not capfd.readouterr().err


def test_units_are_read_as_systemd_reads_them(host):
    write(host, f"{LIB}/disabled.service", f"ExecStart={CARVE}")
    for name in ("masked", "replaced", "cleared", "nvidia-mig-manager"):
        enable(host, f"{name}.service", f"ExecStart={CARVE}")
    link(host, f"{ETC}/masked.service", "/dev/null")
    write(host, f"{ETC}/replaced.service", "ExecStart=/bin/true")
    write(host, f"{ETC}/cleared.service.d/off.conf", "ExecStart=\nExecStart=/bin/true")
    enable(host, "added.service", "ExecStart=/bin/true")
    write(host, f"{ETC}/added.service.d/mig.conf", f"ExecStartPost={CARVE}")
    write(host, f"{LIB}/each@.service", "ExecStart=/opt/%i")
    enable(host, "each@carve.service")
    enable(host, "each@other.service")
    write(host, "/opt/linked.service", f"ExecStart={CARVE}")
    link(host, f"{ETC}/linked.service", "/opt/linked.service")
    enable(host, "linked.service")
    assert list(remedies(host)) == ["added", "each@carve", "linked"]


def test_the_remedy_works_for_how_the_unit_starts_and_stops_nothing_that_matters(host):
    enable(host, "plain.service", f"ExecStart={CARVE}\nExecStop=/usr/bin/nvidia-smi -pm 0")
    enable(host, "tidy.service", f"ExecStart={CARVE}\nExecStop=-/usr/bin/nvidia-smi mig -dgi")
    enable(host, "needed.service", f"ExecStart={CARVE}")
    enable(host, "serve.service", "Requires=needed.service\nWants=pulled.service")
    enable(host, "timed.timer", "OnBootSec=5")
    enable(host, "rc-local.service", f"ExecStart={CARVE}", "/run/systemd/generator/multi-user.target.wants")
    for name in ("pulled", "timed"):
        write(host, f"{LIB}/{name}.service", f"ExecStart={CARVE}")
    assert {name: remedy.partition("run ")[2] for name, remedy in remedies(host).items()} == {
        "plain": "`systemctl disable --now plain.service`",
        "tidy": "`systemctl disable tidy.service`; do not stop it, since its ExecStop= would remove the slices",
        "needed": "`systemctl disable needed.service`",
        "pulled": "`systemctl disable pulled.service`, and take it out of the dependencies of serve.service",
        "timed": "`systemctl disable --now timed.timer`",
        "rc-local": "`systemctl mask rc-local.service`",
    }


def test_with_mode_only_a_unit_may_make_the_slices(host):
    enable(host, "slices.service", f"ExecStart={CARVE}")
    enable(host, "mode.service", "ExecStart=nvidia-smi -mig 0")
    assert list(remedies(host, mode_only=True)) == ["mode"]


def test_a_script_that_cannot_be_read_in_time_costs_a_warning(host, monkeypatch, capfd):
    enable(host, "carve.service", "ExecStart=/opt/carve")
    monkeypatch.setattr(rivals, "TIMEOUT", 0.01)
    content = files.content
    monkeypatch.setattr(files, "content", lambda *args: time.sleep(5) or content(*args))
    assert remedies(host) == {}
    assert "see for yourself" in capfd.readouterr().err


def test_doctor_and_import_name_it_with_its_script_and_no_argument(node):
    bench = node()
    bench.seed(BALANCED_AT)
    write(bench.host, "/opt/carve", "nvidia-mig-parted apply -c secret", 0o755)
    enable(bench.host, "carve.service", "ExecStart=/opt/carve")
    text = (
        f"carve.service is enabled, and changes MIG with `nvidia-mig-parted apply` in {bench.host.path('/opt/carve')}"
    )
    findings = bench.ok("doctor", "--json").json["findings"]
    assert [(each["check"], each["level"]) for each in findings if each["text"] == text] == [("rival", "warn")]
    said = bench.ok("import").out
    assert text in said
    assert "systemctl disable --now carve.service" in said
