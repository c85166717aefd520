"""Sets a guest up as a Kubernetes cluster of one node, with no network but `lo`.

The programs are conda-forge's. The API server authorises as a real one does, so kubelet's credentials can do no more
here than elsewhere. Pods have to use the node's network.
"""

import fcntl
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile

from tests.guests.guest import CACHE
from tests.support.waiting import eventually

PACKAGES = ("etcd=3.4", "kubernetes-client=1.34", "kubernetes-node=1.34", "kubernetes-server=1.34")
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "kubelet")
NODE = "gpu-1"  # not the guest's host name, as on EKS
ADDRESS = "192.0.2.1"  # on `lo`, since Kubernetes refuses to advertise 127.0.0.1
IMAGE = "test.invalid/busybox:1"
ETC = "/etc/kubernetes"

# kubelet wants to write these. Each is covered by a plain file, so the host's kernel keeps its own.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
EARLY_UNIT = """[Unit]
DefaultDependencies=no
Before=sysinit.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -e /usr/local/bin/like-a-host
[Install]
WantedBy=sysinit.target
"""
# The guest has no cgroup controllers and lacks CAP_MKNOD, and runc gives up if a container asks for either.
RUNC = """#!/usr/bin/python3 -IS
import json, os, pathlib, sys

if "--bundle" in sys.argv:
    file = pathlib.Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
    wanted = json.loads(file.read_text())
    wanted["linux"].pop("resources", None)
    sets = wanted["process"].get("capabilities", {})
    sets.update({key: sorted(set(names) - {"CAP_MKNOD"}) for key, names in sets.items()})
    file.write_text(json.dumps(wanted))
os.execvp("runc", sys.argv)
"""
CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
disable_apparmor = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
runtimes.runc = {{runtime_type = "io.containerd.runc.v2", options.BinaryName = "/usr/local/bin/modest-runc"}}
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": ADDRESS,
    "resolvConf": "",
    # What follows keeps it from managing what belongs to the host: cgroups, memory, disk space and the firewall.
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "oomScoreAdj": 0,
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {"nodefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
}
CONTROLLERS = "daemonset,serviceaccount,nodelifecycle,resource-claim-controller"
AS_ADMIN = f"--kubeconfig={ETC}/admin.conf --leader-elect=false --secure-port=0"
SERVICES = {
    "etcd": "--data-dir=/var/lib/etcd --listen-peer-urls=http://127.0.0.1:2380"
    " --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379",
    "kube-apiserver": f"--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address={ADDRESS}"
    f" --tls-cert-file={ETC}/server.pem --tls-private-key-file={ETC}/server.pem --client-ca-file={ETC}/ca.crt"
    f" --service-account-key-file={ETC}/server.crt --service-account-signing-key-file={ETC}/server.key"
    " --service-account-issuer=tests --service-cluster-ip-range=10.96.0.0/24 --allow-privileged"
    " --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction"
    " --feature-gates=WatchList=false",  # which needs a later etcd
    "kube-controller-manager": f"{AS_ADMIN} --controllers={CONTROLLERS}",
    "kube-scheduler": AS_ADMIN,
    "kubelet": f"--config={ETC}/kubelet.json --kubeconfig={ETC}/kubelet.conf"
    f" --node-ip={ADDRESS} --hostname-override={NODE}",
}


def programs():
    """A folder to lay over a guest's image, fetched at first use."""
    folder = CACHE / f"kubernetes-programs-{hashlib.sha256(repr(PACKAGES).encode()).hexdigest()[:8]}"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", draft / "conda", "-c", "conda-forge"]
            subprocess.run([*create, *PACKAGES], check=True)
            os.makedirs(draft / "usr/local/bin")
            for name in PROGRAMS:
                shutil.copy(draft / "conda/bin" / name, draft / "usr/local/bin")
            shutil.rmtree(draft / "conda")
            draft.rename(folder)
    return folder


def issue_all(guest):
    """A new authority, and new certificates from it."""
    _issue(guest, "ca", "/CN=tests")
    _issue(guest, "server", "/CN=server")
    _issue(guest, "admin", "/O=system:masters/CN=admin")
    _issue(guest, "kubelet", f"/O=system:nodes/CN=system:node:{NODE}")


def _issue(guest, name, subject):
    """NAME.pem holds both the certificate and its key, as kubelet's does under kubeadm."""
    signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    guest.sh(
        f"cd {ETC}; openssl req -x509 -noenc -newkey ec -pkeyopt group:P-256 -subj {subject} -out {name}.crt"
        f" -keyout {name}.key {'-addext keyUsage=keyCertSign' if name == 'ca' else signed}"
        f"; cat {name}.crt {name}.key >{name}.new; mv {name}.new {name}.pem"
    )


def _kubeconfig(name):
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{ETC}/ca.crt"}
    user = {"client-certificate": f"{ETC}/{name}.pem", "client-key": f"{ETC}/{name}.pem"}
    parts = {"cluster": cluster, "user": user, "context": {"cluster": "only", "user": "only"}}
    lists = {f"{kind}s": [{"name": "only", kind: part}] for kind, part in parts.items()}
    return json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "only", **lists})


def _tar(files, links=()):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in {**files, **dict.fromkeys(links, b"")}.items():
            member = tarfile.TarInfo(name)
            member.mode, member.size = 0o755, len(content)
            if name in links:
                member.type, member.linkname = tarfile.SYMTYPE, links[name]
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def _busybox_image(guest):
    """It idles until SIGTERM. Its links into /usr let a pod that mounts the guest's run the guest's programs."""
    links = {"bin/sh": "busybox", "bin/sleep": "busybox", "lib": "usr/lib", "lib64": "usr/lib64"}
    layer = _tar({"bin/busybox": guest.path("/usr/bin/busybox").read_bytes()}, links)
    about = {
        "os": "linux",
        "architecture": guest.sh("dpkg --print-architecture"),
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "trap exit TERM; sleep 86400 & wait"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"RepoTags": [IMAGE], "Config": "about.json", "Layers": ["layer"]}]
    return _tar(
        {"layer": layer, "about.json": json.dumps(about).encode(), "manifest.json": json.dumps(manifest).encode()}
    )


def _write_files(guest, kubelet_settings):
    script = [f"ip address add {ADDRESS}/32 dev lo", "mount --make-rshared /", "touch /dev/kmsg"]
    for number, (name, value) in enumerate(KERNEL_SETTINGS.items()):
        script.append(f"echo {value} >/run/setting{number}; mount --bind /run/setting{number} /proc/sys/{name}")
    guest.write("/usr/local/bin/like-a-host", "\n".join(script))
    guest.write("/etc/systemd/system/like-a-host.service", EARLY_UNIT)
    guest.write("/usr/local/bin/modest-runc", RUNC, 0o755)
    guest.write("/etc/containerd/config.toml", CONTAINERD)
    network = {"cniVersion": "1.0.0", "name": "lo", "plugins": [{"type": "loopback"}]}
    guest.write("/etc/cni/net.d/lo.conflist", json.dumps(network))
    guest.write(f"{ETC}/kubelet.json", json.dumps(KUBELET | kubelet_settings))
    guest.write(f"{ETC}/kubelet.conf", _kubeconfig("kubelet"), 0o600)
    for path in (f"{ETC}/admin.conf", "/root/.kube/config"):
        guest.write(path, _kubeconfig("admin"), 0o600)
    for name, flags in SERVICES.items():
        service = f"ExecStart=/usr/local/bin/{name} {flags}\nRestart=always\nRestartSec=1\nTimeoutStopSec=1"
        unit = f"[Unit]\nStartLimitIntervalSec=0\n[Service]\n{service}\n[Install]\nWantedBy=multi-user.target\n"
        guest.write(f"/etc/systemd/system/{name}.service", unit)


def start(guest, **kubelet_settings):
    """Returns once the node takes pods. The cluster also starts at every later boot."""
    assert guest.sh("ls /sys/class/net") == "lo"
    _write_files(guest, kubelet_settings)
    issue_all(guest)
    guest.sh("systemctl daemon-reload; systemctl enable --now like-a-host; systemctl enable --now etcd kube-apiserver")
    guest.path("/root/image.tar").write_bytes(_busybox_image(guest))
    guest.sh("systemctl restart containerd; ctr -n k8s.io images import --snapshotter native /root/image.tar")
    eventually(lambda: guest.ask("sleep 0.5; kubectl get --raw /readyz") == "ok", 120)
    guest.sh(f"systemctl enable --now {' '.join(SERVICES)}")
    ready = f"sleep 0.5; kubectl wait --for=condition=Ready node/{NODE}; kubectl get serviceaccount default"
    eventually(lambda: guest.run(ready).returncode == 0, 120)
