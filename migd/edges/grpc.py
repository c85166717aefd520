"""One gRPC call with an empty request, over a Unix socket. grpcio is compiled, so the packages cannot bundle it."""

import socket
import time
from pathlib import Path

from h2 import events
from h2.connection import H2Connection
from h2.exceptions import H2Error

_STREAM = 1
_PREFIX = 5  # bytes before each message: whether it is compressed, and its size


def call(path: Path, method: str, timeout: float) -> bytes:
    """The reply's message. Raises OSError for every failure."""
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
    return body[_PREFIX:]


def _exchange(line: socket.socket, method: str, deadline: float) -> tuple[dict[bytes, bytes], bytes]:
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
