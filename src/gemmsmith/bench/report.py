"""A report as tables for the terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gemmsmith.bench.results import Comparison, Measurement, Report, Section


def print_report(report: Report, console: Console) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    console.print(Text(f"{report.hardware}; {versions}" if versions else report.hardware))
    for section in report.sections:
        console.print(Text(f"\n{section.title}, {section.setting}", style="bold"))
        if section.comparisons:
            console.print(_fitting_table(section, console.width))
        for line in _summary(section):
            console.print(line)
    if len(raced := [section for section in report.sections if section.worst()]) > 1:
        console.print(Text("\nSpeed over that of the fastest right peer", style="bold"))
        console.print(_overview(raced))


def _new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)


def _overview(sections: list[Section]) -> Table:
    table = _new_table()
    for header in ("workload", "on", "mean", "worst", "at", "answers"):
        table.add_column(header, justify="right" if header in ("mean", "worst") else "left")
    for section in sections:
        worst = section.worst()
        assert worst is not None
        ratios = _ratio(section.geometric_mean), _ratio(worst.ratio)
        answers = Text("right") if section.right else Text("wrong", style="red")
        table.add_row(Text(section.workload), Text(section.setting), *ratios, Text(worst.shape), answers)
    return table


def _ratio(ratio: float | None) -> Text:
    return Text(f"{ratio:.2f}×", style="green" if ratio >= 1 else "yellow") if ratio else Text()


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1.0, "s")
    return f"{_digits(seconds * scale)} {unit}"


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _fitting_table(section: Section, width: int) -> Table:
    """Narrow terminals lose the details on the right, so that no figure is cut short."""
    peers = list(dict.fromkeys(peer.contender for row in section.comparisons for peer in row.peers))
    headers = ["shape", "gemmsmith", *peers, "ratio", "of ceiling", "call", "pack", "first call", "kernel"]
    headers += ["error", "peers' error", "memory", "peers' memory"]
    listed = section.comparisons
    if section.listed:
        listed = tuple(sorted(listed, key=lambda row: row.ratio or 0)[: section.listed])
    rows = [_cells(row, peers) for row in listed]
    table = _new_table()
    shown, used = [], 0
    for index, header in enumerate(headers):
        longest = max(len(row[index]) for row in rows)
        used += max(longest, *(len(word) for word in header.split())) + 2
        if index <= 2 + len(peers) or (longest and used <= width):
            shown.append(index)
            unit = "\nGOP/s" if 1 <= index <= 1 + len(peers) and section.comparisons[0].operations else ""
            justify = "left" if header in ("shape", "kernel") else "right"
            table.add_column(header.replace(" ", "\n") + unit, justify=justify)  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(row[index] for index in shown))
    return table


def _cells(row: Comparison, peers: list[str]) -> list[Text]:
    by_name = {peer.contender: peer for peer in row.peers}
    sides = [row.ours], row.peers
    return [
        Text(row.shape),
        _speed(row, row.ours),
        *(_speed(row, by_name[name]) if name in by_name else Text() for name in peers),
        _ratio(row.ratio),
        Text("" if row.ceiling_share is None else f"{row.ceiling_share:.0%} {row.ceiling}"),
        Text(duration(row.ours.seconds) if row.operations else ""),
        Text(duration(row.ours.pack_seconds)),
        Text(duration(row.ours.first_call_seconds)),
        Text(row.ours.kernel or ""),
        *(_least([each.error for each in side], "{:.0e}") for side in sides),
        *(
            _least([each.resident_bytes and each.resident_bytes >> 20 for each in side], "{} MiB")
            for side in sides
        ),
    ]


def _least(values: list[Any], form: str) -> Text:
    known = [value for value in values if value is not None]
    return Text(form.format(min(known)) if known else "")


def _speed(row: Comparison, measurement: Measurement) -> Text:
    rate = row.rate(measurement)
    if rate is None:
        return Text("failed", style="red")
    speed = _digits(rate / 1e9) if row.operations else duration(measurement.seconds)
    return Text(speed) if measurement.right else Text(f"wrong {speed}", "red")


def _summary(section: Section) -> list[Text]:
    lines = []
    if worst := section.worst():
        mean = f"Geometric mean {section.geometric_mean:.2f}× the fastest right peer"
        lines.append(Text(f"{mean}; worst {worst.ratio:.2f}× at {worst.shape}"))
    if section.comparisons and section.right:
        lines.append(Text("Every answer of gemmsmith was checked and is right"))
    lines += [Text(f"{figure.name}: {figure.value:.4g} {figure.unit}") for figure in section.figures]
    explained = set()
    for row in section.comparisons:
        for entry in (row.ours, *row.peers):
            if entry.problem and (entry is row.ours or entry.contender not in explained):
                explained.add(entry.contender)
                lines.append(Text(f"{entry.contender} at {row.shape}: {entry.problem}", style="red"))
    return lines
