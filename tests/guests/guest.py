"""A throwaway Debian machine with real systemd and a real bus, in namespaces of its own."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import uuid
from pathlib import Path

from tests.support.waiting import eventually

CACHE = Path(os.environ.get("MIGD_GUEST_CACHE", "/var/tmp/migd-guests"))
BASE = "systemd systemd-sysv dbus procps python3 python3-yaml"
IMAGES = {
    "bookworm": ("bookworm", f"{BASE} rpm slurmd slurmctld slurm-client munge iproute2 python3-apt"),
    "trixie": ("trixie", BASE),
    "trixie-slurm": ("trixie", f"{BASE} slurmd slurmctld slurm-client munge iproute2"),
    "logins": ("trixie", f"{BASE} libpam-systemd passwd"),
    "podman": ("bookworm", f"{BASE} podman crun busybox-static"),
    "kubernetes": (
        "trixie",
        f"{BASE} busybox-static containerd containernetworking-plugins iproute2 openssl python3-grpcio runc",
    ),
    "qemu": ("bookworm", f"{BASE} udev kmod linux-image-cloud-amd64"),
}
MASKED = """getty.target timers.target systemd-binfmt.service proc-sys-fs-binfmt_misc.automount
    sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount dev-hugepages.mount
    sys-fs-fuse-connections.mount systemd-pstore.service e2scrub_reap.service"""
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Becomes PID 1. The host's kernel settings stay read-only, and its devices, modules and clock out of reach.
INIT = """
mount -t overlay guest -o "lowerdir=$IMAGE,upperdir=changes,workdir=scratch" root
cd root
mount -t proc proc proc
mount -o bind,ro proc/sys proc/sys
if [ -e proc/sysrq-trigger ]; then mount -o bind,ro /dev/null proc/sysrq-trigger; fi
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
for folder in run dev; do mount -t tmpfs -o mode=755 tmpfs $folder; done
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
mkdir -p dev/pts dev/shm mnt
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
cat /proc/sys/kernel/random/uuid >run/boot-id
mount -o bind run/boot-id proc/sys/kernel/random/boot_id
pivot_root . mnt
hash -r
umount -l /mnt
exec env -i container=migd-test /usr/bin/setpriv \
  --bounding-set=-sys_module,-sys_rawio,-sys_time,-syslog,${MKNOD}mknod,-audit_read,-audit_control /lib/systemd/systemd
"""


def image(name):
    """The root folder of an image, built on first use from the host's Debian mirror."""
    suite, packages = IMAGES[name]
    folder = CACHE / f"{name}-{hashlib.sha256(packages.encode()).hexdigest()[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True, mode=0o700)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = Path(f"{folder}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            ask = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
            mirror = subprocess.check_output(ask, text=True).split()[0]
            build = ["unshare", "--mount", "mmdebstrap", "--variant=apt", f"--include={packages}"]
            subprocess.run([*build, suite, draft, f"deb {mirror} {suite} main"], check=True)
            units = draft / "etc/systemd/system"
            for unit in MASKED.split():
                (units / unit).symlink_to("/dev/null")
            for pattern in ("*.wants/slurm*", "*.wants/munge*"):
                for link in units.glob(pattern):
                    link.unlink()
            (draft / "etc/hostname").write_text("guest\n")
            (draft / "etc/hosts").write_text("127.0.0.1 localhost guest\n")
            (draft / "etc/machine-id").write_text(f"{uuid.uuid4().hex}\n")
            draft.rename(folder)
    return folder


class Guest:
    may_make_devices = False

    def __init__(self, folder, name="bookworm"):
        self.folder, self.image = Path(folder), image(name)
        self.process = None
        for part in ("changes", "scratch", "root"):
            (self.folder / part).mkdir(parents=True)
        mount = subprocess.check_output(["findmnt", "-fno", "TARGET", "-t", "cgroup2"], text=True).strip()
        own = Path("/proc/self/cgroup").read_text().split("0::")[1].strip()
        self.cgroup = Path(mount + own, f"migd-guest-{uuid.uuid4().hex[:8]}")

    def power_on(self, wait=True):
        """Start booting, and wait until commands can run."""
        self.cgroup.mkdir()
        join = f'echo $$ >{self.cgroup}/cgroup.procs && exec "$@"'
        spaces = ["--pid", "--mount", "--net", "--uts", "--ipc", "--cgroup"]
        with open(self.folder / "console", "ab") as console:
            self.process = subprocess.Popen(
                ["sh", "-c", join, "sh", "unshare", "--fork", "--kill-child", *spaces, "sh", "-ec", INIT],
                cwd=self.folder,
                env={"PATH": PATH, "IMAGE": str(self.image), "MKNOD": "+" if self.may_make_devices else "-"},
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        if wait:
            eventually(self._find_init)

    def _find_init(self):
        assert self.process.poll() is None, (self.folder / "console").read_text()
        found = subprocess.run(["pgrep", "-xP", str(self.process.pid), "systemd"], capture_output=True)
        self.init = int(found.stdout or 0)
        return self.init and self.path("/run/systemd/private").exists()

    def boot(self):
        self.power_on()
        self.booted()

    def booted(self, seconds=60):
        eventually(lambda: self.ask("systemctl is-system-running") in ("running", "degraded"), seconds)

    def reboot(self):
        self.run("systemctl --no-block reboot")
        self.process.wait(60)
        self.power_off()
        self.boot()

    def power_off(self):
        if self.process:
            (self.cgroup / "cgroup.kill").write_text("1")
            self.process.wait(30)
            eventually(lambda: "populated 0" in (self.cgroup / "cgroup.events").read_text())
            for folder, _, _ in os.walk(self.cgroup, topdown=False):
                os.rmdir(folder)
            self.process = None

    def enter(self):
        """The start of a command line that runs its remainder in the guest."""
        return ["nsenter", "--all", "--target", str(self.init), "env", "-i", f"PATH={PATH}", "HOME=/root"]

    def run(self, script, timeout=120):
        command = [*self.enter(), "sh", "-ec", script]
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, input="")

    def ask(self, script):
        """What a script prints, whether or not it succeeds."""
        return self.run(script).stdout.strip()

    def sh(self, script):
        """What a script prints. It must succeed."""
        done = self.run(script)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def journal(self, flags=""):
        """Of this boot. journald may lag behind those who write to it, so it catches up first."""
        return self.sh(f"journalctl --sync; journalctl -b -o cat {flags}")

    def path(self, inside):
        root = Path(f"/proc/{self.init}/root") if self.process else self.folder / "changes"
        return root / inside.lstrip("/")

    def write(self, inside, text, mode=0o644):
        path = self.path(inside)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
