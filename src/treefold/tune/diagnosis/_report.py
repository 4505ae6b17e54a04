"""The native analysis and users' tools, as plain data."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypedDict

from treefold import _tune
from treefold._errors import UserError
from treefold.tune.diagnosis._plugins import Plugin, described, load_plugins
from treefold.tune.diagnosis._profile import Profile


class KernelReport(TypedDict):
    name: str
    seconds: float | None
    launches: int
    share: float | None
    bound: str
    roofline: str


class Place(TypedDict):
    file: str
    line: int
    code: str | None


class Finding(TypedDict):
    tool: str
    kernel: str | None
    title: str
    evidence: list[str]
    source: list[Place]
    advice: str
    gain: float | None
    estimated: bool


class Report(TypedDict):
    roofline: str
    kernels: list[KernelReport]
    findings: list[Finding]
    notes: list[str]


class Tool(TypedDict):
    name: str
    summary: str
    needs: list[str]
    bounds: list[str]


def _describe(plugins: Iterable[Plugin]) -> list[Tool]:
    return [
        Tool(name=t.name, summary=t.summary, needs=t.needs, bounds=[b.name for b in t.bounds])
        for t in _tune.built_in_tools()
    ] + [Tool(name=p.name, summary=p.summary, needs=[], bounds=p.bounds) for p in plugins]


def list_tools() -> list[Tool]:
    """A tool with no `bounds` fits every class; any one of its `needs` will do."""
    return _describe(load_plugins([]))


def _figure(gain: float) -> float | None:
    return round(gain, 2) if math.isfinite(gain) else None


class _Analysis:
    def __init__(self, profile: Profile, tools: Sequence[str] | None, kernel: str) -> None:
        self.notes = list(profile.notes)
        self._sources = {name: text.split("\n") for name, text in profile.sources.items()}
        self._tools = None if tools is None else list(tools)
        self._whole = not kernel
        parsed = profile.parsed()
        self.diagnosis = _tune.Diagnosis(parsed)
        self._rooflines = self.diagnosis.rooflines
        self._kernels = {n: each for n, each in enumerate(parsed.kernels) if kernel in each.name}
        if kernel and not self._kernels:
            raise UserError(f"No kernel's name contains {kernel}.")

    def _places(self, lines: Iterable[tuple[str, int]]) -> list[Place]:
        places = []
        for file, line in lines:
            text = self._sources.get(file, [])
            code = text[line - 1].strip() if 0 < line <= len(text) else None
            places.append(Place(file=file, line=line, code=code))
        return places

    def kernels(self) -> Iterator[KernelReport]:
        whole = self.diagnosis.seconds
        for number, kernel in self._kernels.items():
            yield KernelReport(
                name=kernel.short_name,
                seconds=kernel.seconds or None,
                launches=kernel.launches,
                share=round(min(1.0, kernel.seconds / whole), 4) if whole > 0 else None,
                bound=self._rooflines[number].bound.name,
                roofline=self._rooflines[number].summary,
            )

    def built_in_findings(self) -> Iterator[Finding]:
        for report in self.diagnosis.run(self._tools, None if self._whole else list(self._kernels)):
            found = report.finding
            yield Finding(
                tool=report.tool,
                kernel=None if report.kernel is None else self._kernels[report.kernel].short_name,
                title=found.title,
                evidence=found.evidence,
                source=self._places((at.file, at.line) for at in found.source),
                advice=found.advice,
                gain=_figure(found.gain),
                estimated=found.estimated,
            )

    def findings_of(self, plugin: Plugin) -> Iterator[Finding]:
        for number, kernel in self._kernels.items():
            roofline = self._rooflines[number]
            bound = roofline.bound.name
            fits = not plugin.bounds or bound in [*plugin.bounds, "unknown"]
            if not (fits if self._tools is None else plugin.name in self._tools):
                continue
            try:
                findings = plugin.examine(kernel, bound)
            except Exception as error:
                self.notes.append(f"The tool {plugin.name} failed: {described(error)}")
                return
            for found in findings:
                yield Finding(
                    tool=plugin.name,
                    kernel=kernel.short_name,
                    title=found["title"],
                    evidence=found["evidence"],
                    source=self._places(found["source"]),
                    advice=found["advice"],
                    gain=_figure(self.diagnosis.whole_gain(number, found["gain"])),
                    estimated=not roofline.measured,
                )

    def note_what_is_missing(self) -> None:
        kernels = self._kernels.values()
        if not kernels:
            return
        if not any(roofline.measured for roofline in self._rooflines):
            self.notes.append(
                "Without ncu's counters, gains are estimates. Stalls, idle lanes and addresses "
                "that depend on data are not checked."
            )
        elif not any(kernel.counted for kernel in kernels):
            self.notes.append(
                "Counts for each instruction are missing, and so are some findings. Give a report "
                "made with ncu --set full."
            )
        elif not any(at.source.line for kernel in kernels for at in kernel.code[:1]):
            self.notes.append("For source lines, compile with -lineinfo.")


def diagnose(profile: Profile, tools: Sequence[str] | None = None, *, kernel: str = "") -> Report:
    """Findings, largest gain first. Tools that are named run on any class of kernel.

    `kernel` keeps only the kernels whose names contain it.
    """
    analysis = _Analysis(profile, tools, kernel)
    plugins = load_plugins(analysis.notes)
    known = [tool["name"] for tool in _describe(plugins)]
    for name in tools or ():
        if name not in known:
            raise UserError(f"There is no tool named {name}. The tools are {', '.join(known)}.")
    findings = list(analysis.built_in_findings())
    for plugin in plugins:
        findings += analysis.findings_of(plugin)
    analysis.note_what_is_missing()
    return Report(
        roofline=analysis.diagnosis.summary,
        kernels=list(analysis.kernels()),
        findings=sorted(findings, key=lambda finding: -(finding["gain"] or 0)),
        notes=analysis.notes,
    )


def call_tool(name: str, profile: Profile) -> Report:
    return diagnose(profile, [name])
