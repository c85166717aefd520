"""How migd finds kubelet's credentials, and reaches the API server with them."""

import json
import os
import ssl
import subprocess
import sys
from base64 import b64encode

import pytest

from migd.consumers.kubernetes import kubelet
from migd.consumers.kubernetes.api import Api
from migd.core.errors import ClusterOutage
from migd.core.settings import Settings
from tests.support.kube_standin import KUBEADM, NODE
from tests.support.kubernetes_node import (
    MANAGED,
    WHOLE_CHANGE,
)
from tests.support.sweeps import sampled


@pytest.mark.parametrize(
    ("path", "root"),
    sampled(
        [
            ("/etc/kubernetes/kubelet.conf", "/var/lib/kubelet"),
            ("/var/lib/rancher/k3s/agent/kubelet.kubeconfig", "/var/lib/kubelet"),
            ("/var/lib/rancher/rke2/agent/kubelet.kubeconfig", "/var/lib/kubelet"),
            ("/var/snap/microk8s/current/credentials/kubelet.config", "/var/snap/microk8s/common/var/lib/kubelet"),
            ("/var/lib/kubelet/kubeconfig", "/var/lib/kubelet"),
        ],
        quick=[0, 3],
    ),
    ids=["kubeadm", "k3s", "rke2", "MicroK8s", "EKS"],
)
def test_each_distributions_files_are_found(joined, path, root):
    bench, cluster = joined(MANAGED, root=root)
    bench.host.path(KUBEADM).unlink()
    assert "set MIGD_KUBECONFIG" in bench.migd("switch", "all-1g.5gb").said
    cluster.write_kubeconfig(path)
    bench.ok("switch", "all-1g.5gb")
    assert cluster.writes == WHOLE_CHANGE


def test_the_setting_outranks_kubelets_flag_and_that_the_usual_places(joined):
    bench, cluster = joined()
    cluster.tokens = {"flag"}
    cluster.write_kubeconfig("/opt/flag", token="flag")
    bench.write(f"/proc/{cluster.kubelet.pid}/cmdline", "kubelet\0--bootstrap-kubeconfig=/x\0--kubeconfig\0/opt/flag\0")
    assert Api(bench.host, Settings()).node().name == NODE
    cluster.tokens = {"setting"}
    cluster.write_kubeconfig("/opt/setting", tokenFile="token")
    bench.write("/opt/token", "setting\n")
    assert Api(bench.host, Settings(kubeconfig="/opt/setting")).node().name == NODE


@pytest.mark.parametrize(
    ("file", "text"),
    [("status", "Uid:\t54321\n"), ("status", "Uid:\t0\nNSpid:\t99\t1\n"), ("cgroup", "0::/kubepods/pod1/1\n")],
    ids=["a user's", "a container's", "a pod's"],
)
def test_a_process_that_is_only_named_kubelet_is_not_believed(joined, file, text):
    bench, cluster = joined()
    assert kubelet.find(bench.host).pid == cluster.kubelet.pid
    bench.host.path(f"/proc/{cluster.kubelet.pid}/{file}").unlink()
    bench.write(f"/proc/{cluster.kubelet.pid}/{file}", text)
    assert kubelet.find(bench.host).pid is None


def test_credentials_that_name_no_node_leave_the_name_to_kubelet(joined):
    bench, cluster = joined()
    cluster.user = "admin"
    api = Api(bench.host, Settings())
    assert api.node_name == os.uname().nodename.lower()
    api.close()
    bench.write(f"/proc/{cluster.kubelet.pid}/cmdline", "k3s\0agent\0--kubelet-arg=hostname-override=GPU-1\0")
    assert api.node().name == NODE


def certificate(folder, name, issuer=None, *extensions):
    """With no key usage and no key identifiers, as MicroK8s and EKS once made them."""
    (folder / "empty.cnf").write_text("[req]\ndistinguished_name=none\n[none]\n")
    command = f"openssl req -config empty.cnf -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name}"
    command += f" -out {name}.crt -keyout {name}.key" + (f" -CA {issuer}.crt -CAkey {issuer}.key" if issuer else "")
    for extension in ("subjectKeyIdentifier=none", "authorityKeyIdentifier=none", *extensions):
        command += f" -addext {extension}"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("authority", "name", "reached"),
    [("cluster", "api.test", True), ("stranger", "api.test", False), ("cluster", "other.test", False)],
)
def test_the_server_is_checked_as_kubelet_checks_it(joined, tmp_path, monkeypatch, authority, name, reached):
    bench, cluster = joined()
    for subject, issuer in (("root", None), ("cluster", "root"), ("stranger", None)):
        certificate(tmp_path, subject, issuer, "basicConstraints=critical,CA:TRUE")
    certificate(tmp_path, "server", "cluster", "subjectAltName=DNS:api.test")
    serving, usual = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context
    serving.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")

    def as_in_python_3_13(**how):
        context = usual(**how)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    where = {"server": f"https://127.0.0.1:{cluster.serve_tls(serving)}", "tls-server-name": name}
    cluster.write_kubeconfig(KUBEADM, where | {"certificate-authority": str(tmp_path / f"{authority}.crt")})
    if reached:
        assert Api(bench.host, Settings()).node().name == NODE
    else:
        with pytest.raises(ClusterOutage, match="CERTIFICATE_VERIFY_FAILED"):
            Api(bench.host, Settings()).node()


@pytest.fixture
def secured(joined):
    """An API server that speaks TLS. The keys lie beside the kubeconfig."""
    bench, cluster = joined()
    folder = bench.host.path(KUBEADM).parent
    for subject in ("cluster", "stranger"):
        certificate(folder, subject, None, "basicConstraints=critical,CA:TRUE")
    certificate(folder, "server", "cluster", "subjectAltName=IP:127.0.0.1")
    certificate(folder, "node", "cluster")

    def serve(wants_a_certificate):
        serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        serving.load_cert_chain(folder / "server.crt", folder / "server.key")
        if wants_a_certificate:
            serving.load_verify_locations(folder / "cluster.crt")
            serving.verify_mode, cluster.tokens = ssl.CERT_REQUIRED, {""}
        authority = b64encode((folder / "cluster.crt").read_bytes()).decode()
        return {"server": f"https://127.0.0.1:{cluster.serve_tls(serving)}", "certificate-authority-data": authority}

    return bench, cluster, folder, serve


def test_a_client_certificate_is_shown_in_each_form(secured):
    bench, cluster, folder, serve = secured
    where = serve(wants_a_certificate=True)

    def forms(name):
        crt, key = (folder / f"{name}.crt").read_text(), (folder / f"{name}.key").read_text()
        (folder / "current.pem").write_text(crt + key)
        (folder / "answer").write_text(json.dumps({"status": {"clientCertificateData": crt, "clientKeyData": key}}))
        bench.program("plugin", f"cat {folder}/answer")
        inline = {"client-certificate-data": crt, "client-key-data": key}
        return {
            "kubeadm's one file": dict.fromkeys(("client-certificate", "client-key"), str(folder / "current.pem")),
            "relative paths": {"client-certificate": f"{name}.crt", "client-key": f"{name}.key"},
            "inline": {field: b64encode(text.encode()).decode() for field, text in inline.items()},
            "from a plugin": {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "plugin"}},
        }

    for form, user in forms("stranger").items():
        cluster.write_kubeconfig(KUBEADM, where, **user)
        with pytest.raises(ClusterOutage):
            Api(bench.host, Settings()).node()
        assert not cluster.requests, form
    for form, user in forms("node").items():
        cluster.write_kubeconfig(KUBEADM, where, **user)
        assert Api(bench.host, Settings()).node().name == NODE, form


def test_a_token_or_a_password_is_sent_over_tls(secured):
    bench, cluster, folder, serve = secured
    where = serve(wants_a_certificate=False)
    (folder / "token").write_text("from a file\n")
    for user, expected in [
        ({"token": "inline"}, "inline"),
        ({"tokenFile": "token"}, "from a file"),
        ({"username": "ann", "password": "pw"}, "Basic YW5uOnB3"),
    ]:
        cluster.tokens = {expected}
        cluster.write_kubeconfig(KUBEADM, where, **user)
        assert Api(bench.host, Settings()).node().name == NODE, user


def test_the_proxy_of_the_kubeconfig_is_used(joined):
    bench, cluster = joined()
    cluster.write_kubeconfig(KUBEADM, {"server": cluster.url, "proxy-url": cluster.url})
    assert Api(bench.host, Settings()).node_name == NODE
    assert cluster.requests[0].startswith(f"POST {cluster.url}/apis/")  # only a proxy is given the whole URL


@pytest.mark.parametrize("version", ["v1beta1", "v1"])
def test_an_exec_plugin_is_asked_again_when_its_token_has_expired(joined, version):
    bench, cluster = joined()
    bench.program("aws", """echo "$* $REGION" >>asked; printf '{"status": {"token": "%s"}}' $(wc -l <asked)""")
    plugin = {"apiVersion": f"client.authentication.k8s.io/{version}", "command": "aws", "args": ["eks", "get-token"]}
    plugin |= {"env": [{"name": "REGION", "value": "north"}], "interactiveMode": "Never"}
    cluster.write_kubeconfig(KUBEADM, exec=plugin)
    api = Api(bench.host, Settings())
    for token in ("1", "1", "2"):
        cluster.tokens = {token}
        assert api.node().name == NODE
    assert bench.lines("/asked") == ["eks get-token north"] * 2


def test_credentials_that_are_turned_down_are_an_outage_which_may_pass(joined):
    bench, cluster = joined()
    cluster.tokens = {"rotated"}
    with pytest.raises(ClusterOutage, match="answers 401"):
        Api(bench.host, Settings()).node()


@pytest.mark.parametrize("token", ["\ufeffsecret", "secret\nmore"])
def test_a_token_with_a_stray_character_is_not_quoted(joined, token):
    bench, cluster = joined()
    cluster.write_kubeconfig(KUBEADM, token=token)
    with pytest.raises(ClusterOutage, match="its token has") as caught:
        Api(bench.host, Settings()).node()
    assert "secret" not in str(caught.value)


def test_an_exec_plugin_has_a_deadline(joined):
    bench, cluster = joined()
    bench.program("aws", "exec sleep 600")
    cluster.write_kubeconfig(KUBEADM, exec={"apiVersion": "v1", "command": "aws", "env": None})
    with pytest.raises(ClusterOutage, match="did not finish"):
        Api(bench.host, Settings(hook_timeout=0.1)).node()


def test_root_runs_no_plugin_from_a_file_that_others_can_write(joined, monkeypatch):
    bench, cluster = joined()
    bench.program("aws", "touch ran")
    cluster.write_kubeconfig(KUBEADM, exec={"apiVersion": "v1", "command": "aws"}).chmod(0o666)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(ClusterOutage, match="writable by users other than root"):
        Api(bench.host, Settings()).node()
    assert not bench.has("/ran")


@pytest.mark.parametrize("text", ["", "[]", "clusters: 3", "a: [secret", '{"clusters": [], "contexts": []}', "\0"])
def test_a_damaged_kubeconfig_is_named_and_not_quoted(joined, text):
    bench, _ = joined()
    bench.write(KUBEADM, text)
    with pytest.raises(ClusterOutage, match=KUBEADM) as caught:
        Api(bench.host, Settings()).node()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("setting", sampled(["", "yes"]))
def test_a_node_without_kubernetes_never_imports_its_libraries(tmp_path, setting):
    environment = {"XDG_STATE_HOME": tmp_path, "PYTHONPROFILEIMPORTTIME": "1", "MIGD_KUBERNETES": setting}
    migd, said = [sys.executable, "-m", "migd", "--simulate", "a100-40gb"], ""
    for command in ("switch all-1g.5gb", "plan -c all-7g.40gb", "status", "doctor"):
        said += subprocess.run([*migd, *command.split()], env=environment, capture_output=True, text=True).stderr
    with subprocess.Popen([*migd, "daemon"], env=environment, stderr=subprocess.PIPE, text=True) as daemon:
        said += "".join(iter(lambda: daemon.stderr.readline() or "all-1g.5gb: in place\n", "all-1g.5gb: in place\n"))
        daemon.terminate()
    imported = {line.split()[-1] for line in said.splitlines() if line.startswith("import time:")}
    assert "migd.daemon.passes" in imported and not imported & {"httpx", "h2"}
