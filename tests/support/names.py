"""What the tests of named slices share."""

from contextlib import suppress

from tests.support.harness import SEVEN, entry

SLICE, CHAT = "migd-slice@chat.service", "chat.service"
MIXED = {"3g.20gb": 1, "1g.5gb": 3}


def named(layout, devices=(0,), **names):
    return entry(list(devices), layout) | {"names": names}


LABELS = {
    "lab": [named(MIXED, chat="1g.5gb", training="3g.20gb")],
    "small": [named(SEVEN, chat="1g.5gb")],
    "large": [named({"3g.20gb": 2}, chat="3g.20gb")],
    "swapped": [named(MIXED, chat="3g.20gb")],
    "plain": [entry([0], MIXED)],
}


def published(bench):
    files = bench.host.path("/run/migd/names").glob("*")
    found = {}
    for path in files:
        with suppress(FileNotFoundError):  # a daemon may be removing it just now
            found[path.stem] = path.read_text().removeprefix("CUDA_VISIBLE_DEVICES=").rstrip("\n")
    return found


def slices(bench):
    return {each["name"]: each for gpu in bench.status()["gpus"] for each in gpu["slices"] if each["name"]}


def places(bench):
    return {name: (each["profile"], each["start"]) for name, each in slices(bench).items()}


def bind_chat(bench, *processes, **settings):
    bench.unit(SLICE)
    bench.unit(CHAT, *processes, Requires=SLICE, PartOf=SLICE, After=SLICE, **settings)


def job_on(bench, name, **how):
    return bench.job(0, slices(bench)[name]["start"], **how)
