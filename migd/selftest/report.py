"""The report, in Markdown. It is made to be posted in public, so it tells nothing that identifies the node."""

import platform
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from statistics import median
from typing import NamedTuple

import migd
from migd.core import catalogue
from migd.core.errors import MigdError
from migd.core.model import DriverCall, Gpu, Profile

_UUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Contradicted(MigdError):
    """The driver did something else than migd assumes."""


class Inapplicable(MigdError):
    """The assumption cannot be tried on this GPU."""


class Answer(Enum):
    CONFIRMED = "confirmed"
    CONTRADICTED = "contradicted"
    NOT_CHECKED = "not checked"


class Observation(NamedTuple):
    assumption: str
    verdict: Answer
    seen: str


@dataclass
class HardwareReport:
    gpu: Gpu
    driver_version: str
    simulated: bool
    calls: Sequence[DriverCall]
    findings: list[Observation] = field(default_factory=list)
    profiles: Sequence[Profile] | None = None  # the driver's; None if they could not be read
    stopped: str = ""  # why the run ended early
    not_restored: str = ""  # why the GPU is not as it was
    read_only: bool = False

    @property
    def passed(self) -> bool:
        """A run that could check nothing has not passed."""
        verdicts = {finding.verdict for finding in self.findings} - {Answer.NOT_CHECKED}
        return verdicts == {Answer.CONFIRMED} and not (self.stopped or self.not_restored)


def count_answers(*reports: HardwareReport) -> str:
    counts = Counter(finding.verdict for report in reports for finding in report.findings)
    return ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Answer)


def render(*reports: HardwareReport) -> str:
    """One report for each GPU. They are of one run, and so have the same calls."""
    sections = ["# migd hardware report"]
    if reports[0].simulated:
        sections.append("This node is simulated, so nothing here was seen on a GPU.")
    for report in reports:
        findings = [(found.assumption, found.verdict.value, _anonymous(found.seen)) for found in report.findings]
        sections += [
            f"## GPU {report.gpu.index}",
            _table(("Fact", "Value"), _facts(report)),
            "### Assumptions about the driver",
            _table(("Assumption", "Result", "What was seen"), findings),
            "### Differences from the catalogue",
            _differences(report),
        ]
    calls = _table(("Call", "Answer", "Count", "Median (ms)", "Longest (ms)"), _times(reports[0].calls))
    return "\n\n".join([*sections, "## Calls", calls]) + "\n"


def _facts(report: HardwareReport) -> list[tuple[str, str]]:
    gpu = report.gpu
    model = catalogue.by_pci_id(gpu.pci_id, gpu.memory_mib)
    facts = [
        ("migd", migd.__version__),
        ("Test", "read-only" if report.read_only else "full"),
        ("GPU", f"{gpu.name}, simulated" if report.simulated else gpu.name),
        ("PCI id and subsystem", f"0x{gpu.pci_id:08X}:0x{gpu.subsystem:08X}"),
        ("Memory", f"{gpu.memory_mib} MiB"),
        ("Catalogue model", model.key if model else "none"),
        ("Driver", report.driver_version),
        ("Passed through to a VM", "yes" if gpu.passthrough else "no"),
        ("Processor and Python", f"{platform.machine()}, {platform.python_version()}"),
        ("Assumptions", count_answers(report)),
        ("Ran to the end", f"no: {_anonymous(report.stopped)}" if report.stopped else "yes"),
    ]
    if not report.read_only:
        facts.append(("Restored", f"no: {_anonymous(report.not_restored)}" if report.not_restored else "yes"))
    return facts


def _times(calls: Sequence[DriverCall]) -> list[tuple[object, ...]]:
    groups: dict[tuple[str, str], list[float]] = {}
    for call in calls:
        groups.setdefault((call.name, call.answer), []).append(1000 * call.seconds)
    return [(*key, len(times), f"{median(times):.2f}", f"{max(times):.2f}") for key, times in sorted(groups.items())]


def _differences(report: HardwareReport) -> str:
    if report.profiles is None:
        return "The profiles were not compared."
    model = catalogue.by_pci_id(report.gpu.pci_id, report.gpu.memory_mib)
    known = {profile.enum: profile for profile in model.profiles} if model else {}
    rows: list[tuple[str, str, object, object]] = []
    for live in report.profiles:
        listed = known.pop(live.enum, None)
        if listed and live.slices == 1:  # the catalogue does not say which 1c has all the SMs
            live = live._replace(computes=tuple(kind._replace(enum=0) for kind in live.computes))
        for name in Profile._fields:
            if not listed or getattr(live, name) != getattr(listed, name):
                rows.append((live.name, name, getattr(live, name), listed and getattr(listed, name)))
    rows += [(profile.name, "name", None, profile.name) for profile in known.values()]
    if not rows:
        return "The driver's profiles match the catalogue."
    return _table(("Profile", "Field", "Driver", "Catalogue"), rows)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        texts = (" ".join(str(cell).replace("|", "/").split()) for cell in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(headings), line("---" for _ in headings), *map(line, rows)])


def _anonymous(text: str) -> str:
    """An error may quote another program, such as nvidia-smi, which can name the GPU or the host."""
    text = _UUID.sub("(UUID)", text)
    for name in filter(None, (platform.node(), platform.node().partition(".")[0])):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "(host)", text)
    return text
