"""A forked child, and the objects that go to and fro."""

import os
import pickle
import signal
import time
from pathlib import Path

import pytest

from migd.system.child import Channel, Child


def test_messages_arrive_whole_and_in_order_though_a_pipe_holds_less():
    def echo(parent):
        for message in parent.receive():
            parent.send(message)

    messages = ["x" * 2**20, None, Path("/a")]
    child = Child(echo)
    child.send(messages)
    assert [child.receive() for _ in messages] == messages
    with pytest.raises(EOFError):
        child.receive()
    assert child.wait() == 0


def test_half_a_message_does_not_hold_up_the_reader():
    reading, writing = os.pipe()
    channel = Channel(reading, writing)
    channel.send("whole")
    data = os.read(reading, 100)
    os.write(writing, data[:-1])
    assert not channel.has_message(0)
    os.write(writing, data[-1:])
    assert channel.receive() == "whole"
    channel.close()


def test_a_child_that_is_not_trusted_can_send_only_plain_values():
    child = Child(lambda parent: [parent.send({"uuid": [1]}), parent.send(Path("/a"))], is_trusted=False)
    assert child.receive() == {"uuid": [1]}
    with pytest.raises(pickle.UnpicklingError):
        child.receive()
    child.wait()


def test_the_signal_that_ended_a_child_is_told():
    child = Child(lambda parent: time.sleep(3600))
    assert not child.has_ended()
    child.signal(signal.SIGKILL)
    assert child.wait() == -signal.SIGKILL
