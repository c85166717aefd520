#!/usr/bin/python3
"""Stands in for NVIDIA's device plugin, or with the argument `dra` for its DRA driver, below a real kubelet.

Like that plugin it reads the GPUs once and keeps them open. nvidia_plugin.py has its rules, with their source.
"""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fake_gpus
import grpc

FOLDER = "/var/lib/kubelet/device-plugins"
DRA_DRIVER, DRA_SOCKET = "gpu.nvidia.com", "/var/lib/kubelet/plugins_registry/gpu.sock"
HOLD = fake_gpus.ROOT / "hold-plugin"  # a test makes this file to keep a new plugin from offering anything
CRASH = fake_gpus.ROOT / "crash-plugin"  # and this one to have it exit


def message(*fields):
    """Protobuf for strings and messages shorter than 128 bytes, each as (number, value)."""
    encoded = [(number, value.encode() if isinstance(value, str) else value) for number, value in fields]
    return b"".join(bytes([8 * number + 2, len(value)]) + value for number, value in encoded)


def offer(name, uuids):
    def devices(request, context):
        yield message(*((1, message((1, uuid), (2, "Healthy"))) for uuid in uuids))
        threading.Event().wait()

    handlers = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(devices),
        # kubelet asks for one container at a time, and the tests' containers need nothing from the answer.
        "Allocate": grpc.unary_unary_rpc_method_handler(lambda *_: message((1, b""))),
    }
    server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", handlers)])
    server.add_insecure_port(f"unix://{FOLDER}/{name}.sock")
    server.start()
    with grpc.insecure_channel(f"unix://{FOLDER}/kubelet.sock", [("grpc.default_authority", "localhost")]) as channel:
        register = channel.unary_unary("/v1beta1.Registration/Register")
        register(message((1, "v1beta1"), (2, f"{name}.sock"), (3, f"nvidia.com/{name}")), wait_for_ready=True)
    return server


def fields_of(data):
    """The reverse of `message`, without the numbers."""
    while data:
        yield data[2 : 2 + data[1]]
        data = data[2 + data[1] :]


def prepare_claims():
    """Each gets the device gpu-0, with nothing to put in its containers. The tests make the ResourceSlice."""

    def answering(result):
        def answer(request, context):
            uids = [list(fields_of(claim))[1] for claim in fields_of(request)]
            return message(*((1, message((1, uid), (2, result))) for uid in uids))

        return grpc.unary_unary_rpc_method_handler(answer)

    about = message((1, "DRAPlugin"), (2, DRA_DRIVER), (3, DRA_SOCKET), (4, "v1.DRAPlugin"))
    registration = {
        "GetInfo": grpc.unary_unary_rpc_method_handler(lambda *_: about),
        "NotifyRegistrationStatus": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
    }
    claims = {
        "NodePrepareResources": answering(message((1, message((2, "pool"), (3, "gpu-0"))))),
        "NodeUnprepareResources": answering(b""),
    }
    services = {"pluginregistration.Registration": registration, "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": claims}
    server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler(*it) for it in services.items()])
    server.add_insecure_port(f"unix://{DRA_SOCKET}")
    server.start()
    signal.signal(signal.SIGTERM, lambda *_: os.unlink(DRA_SOCKET) or os._exit(0))
    server.wait_for_termination()


def main():
    if sys.argv[1:] == ["dra"]:
        prepare_claims()
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    sys.path.insert(0, "/opt/fake")
    import nvidia_plugin

    from migd.sim.node import Node

    while os.path.exists(HOLD):
        time.sleep(0.1)
    node = Node(fake_gpus.ROOT)
    fake_gpus.attach(node)
    try:
        if os.path.exists(CRASH):
            raise nvidia_plugin.PluginExits("failed to initialize NVML")
        resources = nvidia_plugin.resources(node.read()["cards"], os.environ["MIG_STRATEGY"])
    except nvidia_plugin.PluginExits as error:
        sys.exit(nvidia_plugin.last_log_line(error))
    servers = [offer(name.removeprefix("nvidia.com/"), uuids) for name, uuids in resources.items()]
    for server in servers:
        server.wait_for_termination()
    signal.pause()


if __name__ == "__main__":
    main()
