"""A report as a chart: per shape, each contender's speed relative to the fastest right peer."""

from typing import BinaryIO

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from gemmsmith.bench.report import duration
from gemmsmith.bench.results import Comparison, Report, Section

FORMATS = frozenset(FigureCanvasBase.get_supported_filetypes())

_OUR_COLOUR = "#d9480f"
_PEER_COLOURS = ("#1c7ed6", "#2f9e44", "#7048e8", "#495057")
_PEER_MARKERS = "osD^"


def draw(report: Report, file: BinaryIO, image_format: str) -> None:
    sections = [section for section in report.sections if section.comparisons]
    heights = [1.6 + 0.26 * len(section.comparisons) for section in sections]
    figure = Figure(figsize=(9, 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(report.hardware, fontsize="medium")
    if sections:
        panels = figure.subplots(len(sections), squeeze=False, height_ratios=heights)[:, 0]
        for axes, section in zip(panels, sections, strict=True):
            _draw_section(axes, section)
    figure.savefig(file, format=image_format, dpi=130)


def _draw_section(axes: Axes, section: Section) -> None:
    rows = section.comparisons
    has_peers = section.geometric_mean is not None
    if has_peers:
        lengths = [row.ratio or 0.0 for row in rows]
    else:
        lengths = [(row.rate(row.ours) or 0.0) / 1e9 if row.ours.right else 0.0 for row in rows]
    axes.barh(range(len(rows)), lengths, height=0.62, color=_OUR_COLOUR, alpha=0.8, label="gemmsmith")
    labels = [_label(row) if row.ours.right else "no right answer" for row in rows]
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(rows)), labels, fontsize="small")
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    title = f"{section.title}, {section.setting}"
    if has_peers:
        _mark_peers(axes, section)
        title += f": geometric mean {section.geometric_mean:.2f}×"
    axes.set_title(title, loc="left", fontsize="medium", pad=26)
    axes.set_xlabel("speed relative to the fastest right peer" if has_peers else "GOP/s")
    axes.set_yticks(range(len(rows)), [row.shape for row in rows], fontsize="small")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False, fontsize="small")


def _label(row: Comparison) -> str:
    rate = row.rate(row.ours)
    return f"{rate / 1e9:,.1f} GOP/s" if rate else duration(row.ours.seconds)


def _mark_peers(axes: Axes, section: Section) -> None:
    points: dict[str, list[tuple[float, int]]] = {}
    for index, row in enumerate(section.comparisons):
        times = {peer.contender: peer.seconds for peer in row.peers if peer.right and peer.seconds}
        for name, seconds in times.items():
            points.setdefault(name, []).append((min(times.values()) / seconds, index))
    axes.axvline(1, color="#868e96", linewidth=0.8)
    for (name, marks), colour, marker in zip(points.items(), _PEER_COLOURS, _PEER_MARKERS, strict=False):
        speeds, indices = zip(*marks, strict=True)
        axes.scatter(speeds, indices, s=22, color=colour, marker=marker, edgecolors="white", label=name)
