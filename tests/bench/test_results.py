import io
import json

import pytest
from rich.console import Console

from gemmsmith.bench.report import print_report
from gemmsmith.bench.results import Comparison, Figure, Measurement, Report, Section, Target, with_ceiling


def comparison(shape, operations, ours, right=True):
    peers = (
        Measurement("slow", 8.0, right=True),
        Measurement("fast", 4.0, right=True),
        Measurement("saturating", 0.1, right=False, problem="3 values are wrong"),
        Measurement("broken", None, right=False, problem="it crashed"),
    )
    return Comparison(shape, operations, Measurement("gemmsmith", ours, right, kernel="some_kernel"), peers)


ROWS = comparison("small", 10, ours=8.0), comparison("large", 8 * 10**9, ours=0.5)


def test_only_the_fastest_right_peer_counts():
    section = Section("w", "Work", "1 thread", ROWS)
    assert [row.ratio for row in ROWS] == [0.5, 8.0]
    assert section.geometric_mean == pytest.approx(2.0)
    assert section.worst() is ROWS[0]


@pytest.mark.parametrize(
    ("target", "met"),
    [(Target(1.9), True), (Target(2.1), False), (Target(1.9, 0.6), False), (Target(1.9, 0.6, 100), True)],
)
def test_targets(target, met):
    [outcome] = Section("w", "Work", "1 thread", ROWS, (target,)).outcomes
    assert outcome.met is met


def test_a_wrong_answer_of_ours_earns_no_ratio_and_meets_no_target():
    rows = (*ROWS, comparison("wrong", 10, ours=0.001, right=False))
    section = Section("w", "Work", "1 thread", rows, (Target(1.0),))
    assert rows[-1].ratio is None
    assert not section.outcomes[0].met
    assert not Report("CPU", (section,)).right


@pytest.mark.parametrize("width", [80, 160])
def test_the_report_shows_wrong_peers_and_keeps_targets_to_its_json(width):
    figures = Figure("Start", 0.5, "s", at_most=0.4), Figure("Stream", 80, "%", at_least=70)
    report = Report("CPU", (Section("w", "Work", "1 thread", ROWS, (Target(1.0, 0.85),), figures),))
    printed = io.StringIO()
    print_report(report, Console(file=printed, width=width))
    for expected in ("wrong 80", "failed", "it crashed", "Start: 0.5 s"):
        assert expected in printed.getvalue()
    assert not any(word in printed.getvalue().lower() for word in ("…", "target", "missed"))
    [section] = report.to_json()["sections"]
    assert [each["met"] for each in (*section["targets"], *section["figures"])] == [False, False, True]
    assert json.loads(json.dumps(report.to_json()))["sections"][0]["worst"] == {
        "shape": "small",
        "ratio": 0.5,
    }


def test_several_sections_end_on_one_table():
    sections = tuple(Section("w", "Work", setting, ROWS) for setting in ("1 thread", "2 threads"))
    printed = io.StringIO()
    print_report(Report("CPU", sections), Console(file=printed, width=80))
    assert " ".join(printed.getvalue().splitlines()[-1].split()) == "w 2 threads 2.00× 0.50× small right"


def test_a_ceiling_that_is_clearly_passed_is_not_shown():
    assert with_ceiling(ROWS[0], {"peak": 0.2, "bandwidth": 0.9}).ceiling == "bandwidth"
    assert with_ceiling(ROWS[0], {"peak": 0.2, "bandwidth": 1.6}).ceiling_share == 0.2
    assert with_ceiling(ROWS[0], {"peak": 1.6}).ceiling is None
