"""A real kernel and a real disk: a boot, a reboot, a power cut in the middle of a change, and jobs in a pool.

The guest drives itself and talks on its console, as QEMU without KVM is too slow for a command at a time.
"""

import shutil
import subprocess

from tests.guests.gpu_node import add_fake_gpus
from tests.guests.guest import image
from tests.support.waiting import eventually

SCRIPT = r"""#!/bin/sh
exec >/dev/ttyS0 2>&1
trap 'echo "FAILED at boot $boot"; journalctl -b -u migd' EXIT
set -e
boot=$(($(cat /var/boots 2>/dev/null || echo 0) + 1))
echo $boot >/var/boots
case $boot in
1)
    dpkg -i /root/migd.deb
    echo MIGD_SELECTED_CONFIG=all-balanced >/etc/migd.conf
    migd status --wait 300
    echo "boot 1: $(fake-gpus count) slices"
    trap - EXIT
    systemctl reboot ;;
2)
    echo "boot 2: the consumer saw $(cat /run/saw) slices"
    systemctl start dcgm-exporter
    fake-gpus set '{"faults": [{"on": "change", "skip": 5, "times": 1, "do": "hang"}]}'
    echo MIGD_SELECTED_CONFIG=all-1g.5gb >/etc/migd.conf
    sync /var/boots /etc/migd.conf
    until grep -q '"times": 0' /var/lib/fake-gpus/node.json; do sleep 1; done
    sync /var/lib/fake-gpus/node.json /var/lib/fake-gpus
    echo "boot 2: in the middle, the exporter is $(systemctl is-active dcgm-exporter)"
    sleep 600 ;;
3)
    migd status --wait 300
    journalctl -b -u migd | grep recovering
    test ! -e /var/lib/migd/journal.json
    echo "boot 3: the consumer saw $(cat /run/saw) slices, the exporter is $(systemctl is-active dcgm-exporter)"
    migd switch all-pool
    setpriv --reuid=1000 --regid=1000 --clear-groups migd run 20gb -- sh -c '
        echo job: $(find /dev/nvidia-caps -user 1000 -printf "%y%m\n")
        echo reads: $(find /dev/nvidia[0-9] /dev/nvidia-caps -type c -readable | wc -l)'
    while [ "$(fake-gpus count)" != 0 ] || [ -e /run/migd/pool-jobs.json ]; do sleep 1; done
    echo "after the job: $(find /dev/nvidia-caps -user 1000 | wc -l) files"
    systemd-run -q --wait --pipe -u hub --uid nobody -p MemoryMax=200M -p TasksMax=50 -p CPUQuota=90% /usr/bin/hub
    echo "The end."
    sleep 600 ;;
esac
"""
# Each job's worker takes 120 MB. Either fits under the service's limit, and the two together do not.
HUB = r"""#!/bin/sh
export TAKE='import sys, time; memory = b"x" * 120_000_000; open(sys.argv[1], "w"); time.sleep(900)'
job='python3 -c "$TAKE" /tmp/$0; status=$?; sleep 3; echo "a worker ended with $status, and its job went on" >>/tmp/said
    cd /sys/fs/cgroup$(cut -c4- /proc/self/cgroup)/..; echo limits: $(cat memory.max pids.max cpu.max) >>/tmp/said
    grep "^oom_kill " memory.events >>/tmp/said'
migd run --wait 5gb -- sh -c "$job" first &
until [ -e /tmp/first ]; do sleep 1; done
echo "one worker fits"
migd run --wait 5gb -- sh -c "$job" second &
until grep -qs oom_kill /tmp/said || [ $((waited = waited + 1)) = 120 ]; do sleep 1; done
cat /tmp/said
"""
UNITS = {
    "story.service": "[Unit]\nAfter=kubelet.service dcgm-exporter.service\n[Service]\nExecStart=/root/story\n",
    "kubelet.service": "[Service]\nType=oneshot\nExecStart=/bin/sh -c 'fake-gpus count >/run/saw'\n",
    "dcgm-exporter.service": "[Service]\nExecStart=/bin/sleep infinity\n",
    "multi-user.target.d/story.conf": "[Unit]\nWants=story.service kubelet.service\n",
}


def test_boot_reboot_power_cut_and_pool(deb, tmp_path):
    root, disk, console = tmp_path / "root", tmp_path / "disk.img", tmp_path / "console"
    subprocess.run(["cp", "-a", image("qemu"), root], check=True)
    add_fake_gpus(root, "2xa100-40gb", devices=True)
    shutil.copy(deb, root / "root/migd.deb")
    for name, text in {"root/story": SCRIPT, "usr/bin/hub": HUB}.items():
        (root / name).write_text(text)
        (root / name).chmod(0o755)
    for name, text in UNITS.items():
        (root / "etc/systemd/system" / name).parent.mkdir(exist_ok=True)
        (root / "etc/systemd/system" / name).write_text(text)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, disk, "2G"], check=True)

    def run_until(words):
        command = ["qemu-system-x86_64", "-accel", "tcg", "-m", "1G", "-nodefaults", "-display", "none", "-nic", "none"]
        command += ["-kernel", root / "vmlinuz", "-initrd", root / "initrd.img", "-serial", f"file:{console}"]
        command += ["-append", "root=/dev/vda rw quiet console=ttyS0", "-drive", f"file={disk},format=raw,if=virtio"]
        console.write_text("")
        with subprocess.Popen(command) as machine:
            try:
                eventually(
                    lambda: any(each in console.read_text(errors="replace") for each in (words, "FAILED at")), 900
                )
            finally:
                machine.kill()  # the power cut
                print(console.read_text(errors="replace"))
        return console.read_text(errors="replace")

    said = run_until("the exporter is inactive")
    assert "boot 1: 8 slices" in said and "boot 2: the consumer saw 8 slices" in said
    said = run_until("The end.")
    assert "boot 3: the consumer saw 14 slices, the exporter is active" in said
    assert "job: c400 c400" in said and "reads: 3" in said and "after the job: 0 files" in said
    assert "one worker fits" in said and "a worker ended with 137, and its job went on" in said
    assert f"limits: {200 * 2**20} 50 90000 100000" in said and "oom_kill 1" in said
