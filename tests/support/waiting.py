"""Waiting for another process."""

import time


def eventually(condition, seconds=30):
    """The pauses grow, so that a short wait ends promptly and a long one leaves the CPU to others."""
    deadline, pause = time.monotonic() + seconds, 0.002
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(pause)
        pause = min(1.5 * pause, 0.04)
    return result
