"""What migd needs of Slurm's files and of what scontrol prints."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from migd.consumers.slurm import gres

ConfLine = dict[str, str]  # the Key=value pairs of one line of a conf, with the keys in lower case

SILENT = "Not responding"  # with ReturnToService=1, Slurm lets a node in again only if it has this very reason

_PAIR = re.compile(r"""\b([A-Za-z]\w*)\s*=\s*("[^"]*"|\S*)""")
_RANGES = re.compile(r"\[([0-9,-]+)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_IN_USE = re.compile(r"(?:gres[:/])?(?:gpu|shard|mps)(?::[^:]*)?:([0-9]+)")
_GRES_REASON = re.compile(
    r"Invalid GRES|gres/\S+ (count (too low|reported lower|changed)|GRES (core|autodetected)"
    r"|type (changed and jobs|\(\S*\) reported but not configured))"
)


class Topology(NamedTuple):
    sockets: int
    cores_per_socket: int


class SlurmNode(NamedTuple):
    """A node as the controller has it."""

    flags: frozenset[str]  # such as IDLE and DRAIN
    reason: str
    gpus: gres.Counts
    gpus_in_use: int  # shards and MPS shares count too
    slurmd_started: int  # as of its last registration; 0 if there has been none
    topology: Topology

    @property
    def out_of_service(self) -> bool:
        return not self.flags.isdisjoint(("DRAIN", "DOWN", "FAIL"))

    @property
    def drained(self) -> bool:
        """Only this tells. From 23.11 on, a node that has been resumed keeps its reason."""
        return "DRAIN" in self.flags

    @property
    def awaits_reboot(self) -> bool:
        """`scontrol reboot` is not through. A node that has come back and been rejected keeps the flag for a while."""
        return "REBOOT_REQUESTED" in self.flags or ("REBOOT_ISSUED" in self.flags and not self.rejected)

    @property
    def rejected(self) -> bool:
        return "INVALID_REG" in self.flags

    @property
    def has_slurms_own_reason(self) -> bool:
        """From 23.02.7 on, a registration with other GPUs than configured puts this over any reason."""
        return _GRES_REASON.match(self.reason) is not None

    @property
    def is_only_away(self) -> bool:
        """Slurm takes a silent or rebooting node out of service, and mostly lets it in again when it registers."""
        return "REBOOT_ISSUED" in self.flags or (not self.drained and self.reason == SILENT)

    @property
    def is_dynamic(self) -> bool:
        return "DYNAMIC_NORM" in self.flags


def parse_node(shown: str) -> SlurmNode:
    """From `scontrol -d show node`, with times in seconds since the epoch."""

    def rest_of_line(key: str) -> str:
        found = re.search(rf"(?m)^ +{key}=(.*)", shown)
        return found[1].strip() if found else ""

    def number(key: str) -> int:
        found = re.search(rf"\b{key}=([0-9]{{1,18}})(?!\S)", shown)
        return int(found[1]) if found else 0

    in_use = (_IN_USE.fullmatch(entry) for entry in gres.entries(rest_of_line("GresUsed")))
    return SlurmNode(
        flags=frozenset(re.findall(r"[A-Z_]+", rest_of_line("State").partition(" ")[0])),
        reason=re.sub(r" ?\[[^\[\]@]*@[^\[\]]*\]$", "", rest_of_line("Reason")),  # who set it, and when
        gpus=gres.parse(rest_of_line("Gres")),
        gpus_in_use=sum(int(match[1][:18]) for match in in_use if match),
        slurmd_started=number("SlurmdStartTime"),
        topology=Topology(number("Sockets"), number("CoresPerSocket")),
    )


def nodes_on(hostname: str, shown: str) -> list[str]:
    """The nodes that the controller has on this host, from `scontrol --oneliner show node`."""
    nodes = re.findall(r"(?m)^NodeName=(\S+) .*? NodeHostName=(\S+)", shown)
    return [name for name, its_host in nodes if its_host == hostname]


def parse_conf(text: str) -> list[ConfLine]:
    """`Include FILE` comes as the pair include=FILE."""
    found = []
    for line in re.sub(r"(?m)(?<!\\)#.*", "", text).replace("\\\n", " ").split("\n"):
        if include := re.fullmatch(r"(?i)\s*include\s+(\S+)\s*", line):
            found.append({"include": include[1]})
        elif pairs := _PAIR.findall(line):
            found.append({key.lower(): value.strip('"') for key, value in pairs})
    return found


def conf_setting(conf: Iterable[ConfLine], key: str, name: str) -> str:
    """The last value of a key among the lines for this node, or else among those for every node."""
    own = general = ""
    for line in conf:
        if key in line and "nodename" not in line:
            general = line[key]
        elif key in line and is_listed(name, line["nodename"]):
            own = line[key]
    return own or general


def node_line(conf: Iterable[ConfLine], name: str) -> ConfLine | None:
    """What slurm.conf declares for this node, with the defaults that precede its line."""
    values: ConfLine = {}
    for line in conf:
        if line.get("nodename", "").upper() == "DEFAULT":
            values |= line
        elif "nodename" in line and is_listed(name, line["nodename"]):
            return values | line
    return None


def declared_topology(conf: Iterable[ConfLine], name: str) -> Topology | None:
    """None if slurm.conf has no line for this node, or one whose numbers Slurm would not take."""
    line = node_line(conf, name)
    try:
        return _topology(line) if line else None
    except (ValueError, ZeroDivisionError):
        return None


def _topology(line: ConfLine) -> Topology:
    cores, threads = int(line.get("corespersocket", 1)), int(line.get("threadspercore", 1))
    if "socketsperboard" in line:
        return Topology(int(line.get("boards", 1)) * int(line["socketsperboard"]), cores)
    cpus = int(line.get("cpus", line.get("procs", cores * threads)))
    return Topology(int(line.get("sockets", cpus // (cores * threads))), cores)


def is_listed(name: str, hostlist: str) -> bool:
    """Whether a list such as `login,gpu[01-04,07]` has this name. A range may be huge, so it is not written out."""
    return any(_matches(name, _RANGES.split(hosts)) for hosts in re.findall(r"(?:[^,\[]|\[[^\[\]]*\])+", hostlist))


def _matches(name: str, parts: Sequence[str]) -> bool:
    """`parts` has plain text and ranges in turn."""
    ends = {0}  # of the starts of the name that the parts so far can make; two ranges may follow each other
    for number, part in enumerate(parts):
        if number % 2:
            spans = [(start, end) for start in ends for end in range(start + 1, min(start + 18, len(name)) + 1)]
            ends = {end for start, end in spans if name[start:end].isdecimal() and _in_ranges(name[start:end], part)}
        else:
            ends = {start + len(part) for start in ends if name.startswith(part, start)}
    return len(name) in ends


def _in_ranges(digits: str, ranges: str) -> bool:
    """A range that Slurm would refuse has no name in it."""
    for span in filter(None, map(_RANGE.fullmatch, ranges.split(","))):
        low, high = span[1], span[2] or span[1]
        if digits == str(int(digits)).zfill(len(low)) and int(low) <= int(digits) <= int(high):
            return True
    return False
