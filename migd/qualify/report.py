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
from migd.core.model import DriverCall, Gpu

_UUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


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
    differences: list[tuple[str, str, object, object]] | None = None  # None: the run did not get that far
    stopped: str = ""  # why the run ended early
    not_restored: str = ""  # why the GPU is not as it was

    @property
    def tally(self) -> str:
        counts = Counter(finding.verdict for finding in self.findings)
        return ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Answer)

    @property
    def passed(self) -> bool:
        """A run that could check nothing has not passed."""
        verdicts = {finding.verdict for finding in self.findings} - {Answer.NOT_CHECKED}
        return verdicts == {Answer.CONFIRMED} and not (self.stopped or self.not_restored)


def render(report: HardwareReport) -> str:
    findings = [(finding.assumption, finding.verdict.value, _anonymous(finding.seen)) for finding in report.findings]
    sections = [
        "# migd hardware report",
        _table(("Fact", "Value"), _facts(report)),
        "## Assumptions about the driver",
        _table(("Assumption", "Result", "What was seen"), findings),
        "## Calls",
        _table(("Call", "Answer", "Count", "Median (ms)", "Longest (ms)"), _times(report.calls)),
        "## Differences from the catalogue",
        _differences(report),
    ]
    return "\n\n".join(sections) + "\n"


def _facts(report: HardwareReport) -> list[tuple[str, str]]:
    gpu, model = report.gpu, catalogue.by_pci_id(report.gpu.pci_id)
    return [
        ("migd", migd.__version__),
        ("GPU", f"{gpu.name}, simulated" if report.simulated else gpu.name),
        ("PCI id and subsystem", f"0x{gpu.pci_id:08X}:0x{gpu.subsystem:08X}"),
        ("Memory", f"{gpu.memory_mib} MiB"),
        ("Catalogue model", model.key if model else "none"),
        ("Driver", report.driver_version),
        ("Passed through to a VM", "yes" if gpu.passthrough else "no"),
        ("Processor and Python", f"{platform.machine()}, {platform.python_version()}"),
        ("Assumptions", report.tally),
        ("Ran to the end", f"no: {_anonymous(report.stopped)}" if report.stopped else "yes"),
        ("Restored", f"no: {_anonymous(report.not_restored)}" if report.not_restored else "yes"),
    ]


def _times(calls: Sequence[DriverCall]) -> list[tuple[object, ...]]:
    groups: dict[tuple[str, str], list[float]] = {}
    for call in calls:
        groups.setdefault((call.name, call.answer), []).append(1000 * call.seconds)
    return [(*key, len(times), f"{median(times):.2f}", f"{max(times):.2f}") for key, times in sorted(groups.items())]


def _differences(report: HardwareReport) -> str:
    if report.differences is None:
        return "The profiles were not compared."
    if not report.differences:
        return "The driver's profiles match the catalogue."
    return _table(("Profile", "Field", "Driver", "Catalogue"), report.differences)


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
