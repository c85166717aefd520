#!/usr/bin/python3
"""Stands in for NVIDIA's device plugin, in a real pod below a real kubelet.

Like that plugin it reads the GPUs once, keeps them open, and names its resources by MIG_STRATEGY.
"""

import os
import signal
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import fake_gpus
import grpc

FOLDER = "/var/lib/kubelet/device-plugins"
HOLD = fake_gpus.ROOT / "hold-plugin"  # a test makes this file to keep a new plugin from offering anything


def resources(node):
    from migd.sim.rules import profile_of

    found = defaultdict(list)
    for card in node.read()["cards"]:
        if not card["mode"]:
            found["gpu"].append(card["uuid"])
        for instance in card["instances"]:
            mixed = f"mig-{profile_of(card, instance['profile']).name}"
            name = mixed if os.environ["MIG_STRATEGY"] == "mixed" else "gpu"
            found[name] += [each["uuid"] for each in instance["computes"]]
    return found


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


def main():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    sys.path.insert(0, "/opt/fake")
    from migd.sim.node import Node

    while os.path.exists(HOLD):
        time.sleep(0.1)
    node = Node(fake_gpus.ROOT)
    fake_gpus.attach(node)
    servers = [offer(name, uuids) for name, uuids in resources(node).items()]
    for server in servers:
        server.wait_for_termination()
    signal.pause()


if __name__ == "__main__":
    main()
