"""From kubelet's kubeconfig to a connection. The one importer of lightkube, which takes a third of a second."""

import json
import os
from base64 import b64encode
from dataclasses import replace
from pathlib import Path

import httpx
import yaml
from lightkube import ConfigError, KubeConfig, SingleConfig
from lightkube.config import client_adapter
from lightkube.config.models import User, UserExec

from migd.core import outage
from migd.core.errors import MigdError
from migd.core.outage import Outage
from migd.core.settings import Settings
from migd.edges import files, kubelet, trust
from migd.edges.host import Host

TIMEOUT = httpx.Timeout(10.0, connect=5.0)
EXEC_TIMEOUT = 20.0  # `aws eks get-token` takes a few seconds on a busy node


def connect(host: Host, settings: Settings) -> httpx.Client:
    """Everything is read anew, so a rotated certificate or an expired token costs one more connection."""
    path = _path(host, settings)
    try:
        config = KubeConfig.from_dict(yaml.safe_load(files.read(path)), fname=path).get()
        if not config or not config.user:
            raise ConfigError("its context has no user")
        user = config.user
        if user.token_file:  # lightkube would read it only at a request, and not from the kubeconfig's folder
            token = files.read(Path(config.abs_file(user.token_file))).decode().strip()
            user = replace(user, token_file=None, token=token)
        elif user.exec:
            trust.require(path, "which names a program")
            user = _with_exec_credentials(host, config, user, user.exec, settings.hook_timeout)
        # A proxy in an administrator's shell is not meant for this node's own API server.
        direct = client_adapter.ConnectionParams(TIMEOUT, trust_env=False)
        return client_adapter.Client(config._replace(user=user), direct)
    except yaml.YAMLError:  # its text would quote the file, which may hold a key
        raise Outage(f"{outage.API}: {path} is not valid YAML") from None
    except (MigdError, ConfigError, OSError, httpx.InvalidURL) as error:
        raise Outage(f"{outage.API}: cannot use {path}: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Outage(f"{outage.API}: cannot understand {path} or its credentials: {error!r}") from None


def _path(host: Host, settings: Settings) -> Path:
    path = host.path(settings.kubeconfig) if settings.kubeconfig else kubelet.find(host).kubeconfig()
    if not path:
        raise Outage(f"{outage.API}: kubelet's kubeconfig is in none of the usual places; set MIGD_KUBECONFIG")
    return path


def _with_exec_credentials(host: Host, config: SingleConfig, user: User, plugin: UserExec, timeout: float) -> User:
    """lightkube would run the plugin with no deadline, and refuses one that speaks `v1`."""
    command = str(config.abs_file(plugin.command)) if "/" in plugin.command else plugin.command
    question = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": {"interactive": False}}
    environment = {key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}
    environment |= {each.name: each.value for each in plugin.env or ()}
    environment["KUBERNETES_EXEC_INFO"] = json.dumps(question)
    answer = json.loads(host.ask([command, *(plugin.args or ())], min(timeout, EXEC_TIMEOUT), environment))["status"]
    if "clientCertificateData" not in answer:
        return replace(user, exec=None, token=answer["token"])
    certificate, key = (b64encode(answer[key].encode()).decode() for key in ("clientCertificateData", "clientKeyData"))
    return User(token=answer.get("token"), client_cert_data=certificate, client_key_data=key)
