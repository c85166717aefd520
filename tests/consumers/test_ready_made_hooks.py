"""The ready-made hooks in hooks/, as a run calls them."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from migd.formats import hooks as hooks_format
from tests.support.harness import SEVEN, entry

HOOKS = Path(__file__).parents[2] / "hooks"


class Chat(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(self.server.answer)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def chat():
    with HTTPServer(("127.0.0.1", 0), Chat) as server:
        server.heard, server.answer = [], 200
        server.url = f"http://127.0.0.1:{server.server_port}/secret-token"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def turn_on(bench, point, *command, **envs):
    hook = {"command": str(command[0]), "args": list(map(str, command[1:])), "envs": envs}
    bench.write("/etc/migd/hooks.yaml", json.dumps({"version": "v1", "hooks": {point: [hook]}}))


def with_webhook(node, url):
    bench = node()
    turn_on(bench, "apply-exit", sys.executable, HOOKS / "webhook", WEBHOOK_URL=url)
    return bench


def test_the_file_that_turns_them_on_names_programs_that_are_shipped():
    listed = hooks_format.parse("hooks.yaml", (HOOKS / "hooks.yaml").read_bytes())
    names = {Path(hook.command).name for hooks in listed.values() for hook in hooks}
    assert names == {path.name for path in HOOKS.iterdir() if path.is_file() and os.access(path, os.X_OK)}


@pytest.mark.parametrize("status", [0, 1])
def test_wall_warns_of_the_gpus_and_the_label_and_never_stops_a_change(node, status):
    bench, label = node("t4,a100-40gb"), "100%s $(id)"
    bench.program("wall", f"cat >said; exit {status}")
    path = f"{bench.host.path('/usr/bin')}:{os.defpath}"
    turn_on(bench, "pre-apply-config", HOOKS / "wall", PATH=path, ROOT=str(bench.host.root))
    bench.labels(**{label: [entry([1], SEVEN)]})
    assert ("could not warn" in bench.ok("switch", label).err) == bool(status)
    assert f'changing GPU 1 to the layout "{label}"' in bench.lines("/said")[0]


def test_the_webhook_reports_a_change_and_a_failure_and_is_quiet_otherwise(node, chat):
    bench = with_webhook(node, chat.url)
    bench.ok("switch", "all-1g")
    bench.ok("switch", "all-1g")
    bench.job(0, 0)
    bench.migd("switch", "all-2g")
    reports = [(each["label"], each["gpus"], each["changed"], each["succeeded"]) for each in chat.heard]
    assert reports == [("all-1g", [0], True, True), ("all-2g", [], False, False)]
    assert chat.heard[1]["text"].endswith("the MIG layout all-2g is not in place")


@pytest.mark.parametrize("slip", ["", " two"], ids=["server-in-trouble", "space-in-the-address"])
def test_an_undelivered_report_fails_no_run_and_the_address_stays_out_of_the_log(node, chat, slip):
    chat.answer = 503
    said = with_webhook(node, chat.url + slip).ok("switch", "all-1g").err
    assert ("was not delivered" in said, "secret-token" in said) == (True, False)


def test_the_webhook_says_what_it_lacks(node):
    result = with_webhook(node, "").migd("switch", "all-1g")
    assert (result.code, "set WEBHOOK_URL" in result.err) == (1, True)
