"""From a kubeconfig to a client of its API server. A file that is not one raises whatever its first misfit does."""

import json
import os
import ssl
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import yaml

from migd.consumers.kubernetes.objects import Json
from migd.core.errors import MigdError
from migd.system import files, process, trust
from migd.system.host import Host

_MFD_CLOEXEC = 1


def client(host: Host, path: Path, timeout: httpx.Timeout, exec_timeout: float) -> httpx.Client:
    document = yaml.safe_load(files.read(path))
    if not document.get("current-context"):
        raise MigdError("it has no current-context")
    context = _named(document, "context", document["current-context"])
    if not context.get("user"):
        raise MigdError("its context has no user")
    cluster, user = _named(document, "cluster", context["cluster"]), _named(document, "user", context["user"])
    if user.get("tokenFile"):
        user = user | {"token": files.read(path.parent / user["tokenFile"]).decode("utf-8-sig", "replace")}
    elif user.get("exec"):
        trust.require(path, "which names a program")
        user = user | _from_plugin(host, path.parent, user["exec"], exec_timeout)

    def name_the_server(request: httpx.Request) -> None:
        if name := cluster.get("tls-server-name"):
            request.extensions["sni_hostname"] = name

    return httpx.Client(
        base_url=cluster["server"],
        verify=_tls(cluster, user, path.parent),
        headers=_authorization(user),
        timeout=timeout,
        proxy=cluster.get("proxy-url") or None,
        trust_env=False,  # a proxy in an administrator's shell is not meant for this node's own API server
        event_hooks={"request": [name_the_server]},
    )


def _named(document: Json, kind: str, name: str) -> Json:
    for entry in document.get(f"{kind}s") or ():
        if entry["name"] == name:
            return dict(entry[kind] or {})
    raise MigdError(f"it has no {kind} called {name!r}")


def _authorization(user: Json) -> dict[str, str]:
    if token := str(user.get("token") or "").strip():
        if not (token.isascii() and token.isprintable()):  # httpx would refuse it too, in an error that quotes it
            raise MigdError("its token has a line break or a character that is not ASCII")
        return {"Authorization": f"Bearer {token}"}
    if user.get("username") and user.get("password"):
        pair = f"{user['username']}:{user['password']}"
        return {"Authorization": f"Basic {b64encode(pair.encode()).decode()}"}
    if user.get("auth-provider"):
        raise MigdError("auth-provider is not supported; use an exec plugin")
    return {}


def _tls(cluster: Json, user: Json, folder: Path) -> ssl.SSLContext:
    """It checks the server as kubelet does: the chain, the dates and the name."""
    with _as_file(cluster, "certificate-authority", folder) as authority:
        if authority:
            context = ssl.create_default_context(cafile=authority)
        else:
            context = httpx.create_ssl_context(verify=not cluster.get("insecure-skip-tls-verify"), trust_env=False)
    # Python 3.13 also wants a key usage and key identifiers, which MicroK8s and older EKS clusters lack.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the cluster's authority need not be a root
    with _as_file(user, "client-certificate", folder) as certificate, _as_file(user, "client-key", folder) as key:
        if certificate:
            context.load_cert_chain(certificate, key)
    return context


@contextmanager
def _as_file(part: Json, field: str, folder: Path) -> Iterator[Path | None]:
    """OpenSSL takes a key only from a file. One that the kubeconfig holds itself gets a file that is on no disk."""
    if not (data := part.get(f"{field}-data")):
        yield folder / part[field] if part.get(field) else None
        return
    descriptor = process.descriptor_from_libc("memfd_create", field.encode(), _MFD_CLOEXEC)
    with open(descriptor, "wb") as file:
        file.write(b64decode(data))
        file.flush()
        yield Path(f"/proc/self/fd/{file.fileno()}")


def _from_plugin(host: Host, folder: Path, plugin: Json, timeout: float) -> Json:
    """Its credentials, as the fields of a user."""
    command = str(folder / plugin["command"]) if "/" in plugin["command"] else plugin["command"]
    question = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": {"interactive": False}}
    environment = {key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}
    environment |= {variable["name"]: variable["value"] for variable in plugin.get("env") or ()}
    environment["KUBERNETES_EXEC_INFO"] = json.dumps(question)
    answer = json.loads(host.ask([command, *(plugin.get("args") or ())], timeout, environment))["status"]
    if "clientCertificateData" not in answer:
        return {"token": answer["token"]}
    return {
        "token": answer.get("token"),
        "client-certificate-data": b64encode(answer["clientCertificateData"].encode()),
        "client-key-data": b64encode(answer["clientKeyData"].encode()),
    }
