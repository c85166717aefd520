"""One request to an API server, with no code of migd's. It also runs as a program, inside a guest."""

import json
import ssl
import sys
from urllib import error, request


def send(server, method, path, body, kind, token=None, folder=None):
    """The status, and the first object of the answer. Without a token it uses kubelet's certificate in that folder."""
    context = ssl.create_default_context(cafile=folder and f"{folder}/ca.crt")
    if not token:
        context.load_cert_chain(f"{folder}/kubelet.pem")
    headers = {"Content-Type": kind} | ({"Authorization": f"Bearer {token}"} if token else {})
    question = request.Request(server + path, body and json.dumps(body).encode(), headers, method=method)
    opener = request.build_opener(request.ProxyHandler({}), request.HTTPSHandler(context=context))
    try:
        answer = opener.open(question, timeout=60)
    except error.HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.status, json.loads(answer.readline() if "watch=1" in path else answer.read())


if __name__ == "__main__":
    print(json.dumps(send(*json.loads(sys.argv[1]))))
