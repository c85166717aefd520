"""What kubelet says of devices, through its PodResourcesLister service and its checkpoint files.

grpcio is compiled, so the packages cannot bundle it. Every field that migd needs is a string or a message, so a few
lines replace the generated code. The numbers are those of k8s.io/kubelet/pkg/apis/podresources/v1/api.proto. Each
parser raises ValueError for bad data.
"""

import json
import socket
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from migd.consumers.kubernetes.offers import Offers

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

_STREAM = 1
_PREFIX = 5  # bytes before each message: whether it is compressed, and its size


class Grant(NamedTuple):
    """Devices of one resource that a container was given."""

    pod: str  # namespace/name from the service, a UID from the checkpoint
    container: str
    resource: str
    ids: frozenset[str]


class Listing(NamedTuple):
    containers: dict[str, set[str]]  # of each pod, with devices or without
    grants: list[Grant]
    claims: list[tuple[str, str]]  # each pod with a DRA claim, and the name of the claim's driver or CDI device


def parse_list(message: bytes) -> Listing:
    found = Listing({}, [], [])
    for pod in map(_fields, _fields(message)[1]):
        name = f"{_text(pod[2])}/{_text(pod[1])}"
        for container in map(_fields, pod[3]):
            found.containers.setdefault(name, set()).add(_text(container[1]))
            found.grants.extend(Grant(name, _text(container[1]), *_devices(devices)) for devices in container[2])
            for claim in map(_fields, container[5]):
                for resource in map(_fields, claim[4]):
                    cdi_devices = [_text(_fields(device)[1]) for device in resource[1]]
                    found.claims.extend((name, owner) for owner in (_text(resource[2]), *cdi_devices))
    return found


def parse_allocatable(message: bytes) -> Offers:
    """A resource comes in several entries, and a device once for each of its NUMA nodes."""
    found: dict[str, frozenset[str]] = {}
    for resource, ids in map(_devices, _fields(message)[1]):
        found[resource] = found.get(resource, frozenset()) | ids
    return found


def parse_checkpoint(data: bytes) -> list[Grant]:
    try:
        return [
            Grant(entry["PodUID"], entry["ContainerName"], entry["ResourceName"], _checkpoint_ids(entry["DeviceIDs"]))
            for entry in json.loads(data)["Data"]["PodDeviceEntries"] or ()
        ]
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"unexpected content ({error!r})") from None


def parse_dra_checkpoint(data: bytes) -> list[tuple[str, str]]:
    """The UID of each pod whose claim kubelet has prepared, with the claim's driver."""
    try:
        saved = json.loads(data)
        claims = json.loads(saved["Data"])["ClaimInfoStateList"] if "Data" in saved else saved.get("entries")  # 1.31
        return [
            (uid, driver)
            for claim in claims or ()
            for uid in claim["PodUIDs"] or ()
            for driver in claim.get("DriverState") or [claim.get("DriverName", "")]
        ]
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"unexpected content ({error!r})") from None


def _checkpoint_ids(ids: dict[str, list[str]] | list[str]) -> frozenset[str]:
    """By NUMA node, or before Kubernetes 1.20 as one list."""
    return (
        frozenset(device_id for group in ids.values() for device_id in group)
        if isinstance(ids, dict)
        else frozenset(ids)
    )


def _devices(message: bytes) -> tuple[str, frozenset[str]]:
    fields = _fields(message)
    return _text(fields[1]), frozenset(device_id.decode() for device_id in fields[2])


def _text(values: list[bytes]) -> str:
    return values[-1].decode() if values else ""


def _fields(message: bytes) -> defaultdict[int, list[bytes]]:
    """The strings and messages in a message, by field number. Numbers are skipped."""
    found: defaultdict[int, list[bytes]] = defaultdict(list)
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        number, kind = key >> 3, key & 7
        if kind == _VARINT:
            _, at = _varint(message, at)
        elif kind == _SIZED:
            size, at = _varint(message, at)
            found[number].append(message[at : at + size])
            at += size
        elif kind in _FIXED_SIZES:
            at += _FIXED_SIZES[kind]
        else:
            raise ValueError(f"unknown wire type {kind}")
    if at > len(message):
        raise ValueError("the message is cut short")
    return found


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    value = 0
    for place, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("the message is cut short")


def call(path: Path, method: str, timeout: float) -> bytes:
    """The reply's message. Raises OSError for every failure."""
    from h2.exceptions import H2Error

    deadline = time.monotonic() + timeout
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(timeout)
        line.connect(str(path))
        try:
            headers, body = _exchange(line, method, deadline)
        except H2Error as error:
            raise ConnectionError(f"it does not speak HTTP/2: {error!r}") from None
    if headers.get(b"grpc-status") != b"0":
        raise ConnectionError(f"the call was refused: {headers.get(b'grpc-message', b'').decode(errors='replace')}")
    if body[:_PREFIX] != (len(body[_PREFIX:])).to_bytes(_PREFIX, "big"):
        raise ConnectionError("its reply is cut short")
    return body[_PREFIX:]


def _exchange(line: socket.socket, method: str, deadline: float) -> tuple[dict[bytes, bytes], bytes]:
    from h2 import events
    from h2.connection import H2Connection

    connection = H2Connection()
    connection.initiate_connection()
    request = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    connection.send_headers(_STREAM, [*request.items(), ("content-type", "application/grpc"), ("te", "trailers")])
    connection.send_data(_STREAM, bytes(_PREFIX), end_stream=True)

    headers: dict[bytes, bytes] = {}
    body = b""
    while (left := deadline - time.monotonic()) > 0:
        line.settimeout(left)
        line.sendall(connection.data_to_send())
        if not (data := line.recv(2**16)):
            raise ConnectionError("the connection was closed")
        for event in connection.receive_data(data):
            if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                headers.update(event.headers)
            elif isinstance(event, events.DataReceived):
                body += event.data
                connection.acknowledge_received_data(event.flow_controlled_length, _STREAM)
            elif isinstance(event, events.StreamEnded | events.StreamReset):
                return headers, body
    raise TimeoutError("timed out")
