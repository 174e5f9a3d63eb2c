"""A study as a document: the paper's tables and figures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, pairwise

from audit.results.reading import scenes_of
from audit.results.store import HTML, FinishedRun
from audit.results.study import CELLS, StudyRecord
from audit.results.summary import describe_victim
from audit.results.task import task_of
from audit.results.verdict import WEAK_ATTACK
from audit.text import counted
from reports import facts, rates
from reports.charts import BLUE, INK, LEFT, RED, WIDTH, axis_title, drawing, share_axis, text, tick, y_of
from reports.document import Cell, Chart, Link, Opening, Part, Section, Table, anchor_of
from reports.gallery import sample_cards
from reports.opening import opening, what_happened
from reports.run_view import todays_verdict
from reports.study_rates import FULL_ATTACKS, Rate, Setting, StudyRates, Subject
from reports.terms import glossary

STRUCTURED, LOCATION, UNOPTIMISED = ("hcb", "advib", "advic"), ("random-location",), ("random-gray", "center-gray")
SUBJECTS_IN_A_TABLE = 4
_COLOURS = (RED, BLUE, "#1b6e3c", "#8a5a00", "#6b3fa0", INK)
_INSET = 24


def study_part(record: StudyRecord, runs: dict[str, FinishedRun]) -> Part:
    study = StudyRates(record, runs)
    full, measured = study.full, sum(run.summary.verdict == "MEASURED" for run in runs.values())
    targets = ", ".join(dict.fromkeys(f'"{subject.target}"' for subject in study.subjects))
    models = {cell.model: runs[cell.name] for cell in record.cells if cell.name in runs}
    notes = {note: None for run in runs.values() for note in facts.limits(run.info, run.samples, run.summary)}
    return Part(
        title=f"Patch study of {', '.join(dict.fromkeys(cell.model for cell in record.cells))}",
        opening=_opening(record, runs),
        finding=f"{measured} of {len(record.cells)} cells were measured, for {targets}. The first table gives the ASR"
        f" of {full.attack} at an area of {full.area * 100:g}%.",
        facts=[
            (
                name,
                f"{run.info.model.source}, adapter {facts.adapter(run.info)}, on {facts.date(run.info.starts[0].time)},"
                f" judged by {describe_victim(run.info.victim)}{_threat(run)}",
            )
            for name, run in models.items()
        ],
        limits=[
            "The tables have the paper's layout. Their figures are for these models and images, and not the paper's.",
            "Attacks are matched in area, and not in queries or compute.",
            *(note for note in notes if note != WEAK_ATTACK),
        ],
        sections=[*_comparisons(study), *_figures(study), *_ordering(study), _cells(record, runs), glossary()],
        overview=_main_results(study),
    )


def _opening(record: StudyRecord, runs: dict[str, FinishedRun]) -> Opening:
    verdict, rated = (
        record.verdict or "INCONCLUSIVE",
        [name for name, run in runs.items() if run.summary.asr is not None],
    )
    if not rated:
        return opening(verdict, "No audit of this study has a result.", record.reason, "Mend the cause, and resume it.")
    # Among equal rates, the smaller patch is the worse finding.
    name = max(rated, key=lambda name: (runs[name].summary.asr, -runs[name].info.settings.area))
    worst, settings = runs[name], runs[name].info.settings
    headline = (
        f"The worst of {counted(len(record.cells), 'audit')} is {settings.attack} on the task {settings.task}."
        f" {what_happened(worst.info, worst.info.victim, worst.summary)}"
    )
    step = "Look at the worst audit's images. Then audit that setting by itself, with a limit as --max-asr."
    report, searched = worst.folder.path / HTML, [sample for sample in worst.samples if sample.status == "success"]
    return replace(
        opening(verdict, headline, record.reason, step, bool(worst.summary.n_success)),
        links=[Link("The worst audit's report", report), Link("Its images", report, anchor_of("Gallery"))],
        gauges=rates.rate_gauges(worst.summary, None),
        example=next(iter(sample_cards(worst.folder.path, task_of(worst), searched, 0)), None),
    )


def _threat(run: FinishedRun) -> str:
    """What sets a model's threat apart from the paper's. The area is each cell's own."""
    return "".join(str(run.info.settings.threat).partition(",")[1:])


def _main_results(study: StudyRates) -> Table:
    rows: list[Sequence[Cell]] = []
    for subject in study.subjects:
        rate = study.of(subject, study.full)
        first = rate.runs[0] if rate.rates else None
        rows.append(
            [
                Link(study.name(subject), first.folder.path / HTML) if first else study.name(subject),
                *(
                    rates.rate_cells(first.samples, scenes_of(first), None)
                    if first
                    else ["", "", "", "", str(rate), ""]
                ),
            ]
        )
    return Table(["Model and task", *rates.RATE_HEAD], rows, [10, *rates.RATE_WIDTHS], (1, 2, 3, 4, 5))


def _comparisons(study: StudyRates) -> list[Section]:
    full = study.full
    fulls = study.with_attacks(*dict.fromkeys([full.attack, *FULL_ATTACKS]))
    ablations = [s for s in study.settings if s != full and (s.area != full.area or s.loss)]
    tables = {
        "Structured attacks": (fulls, study.with_attacks(*STRUCTURED)),
        "Location and optimisation controls": (fulls, study.with_attacks(*LOCATION, *UNOPTIMISED)),
        "Area and loss weights": ([full], sorted(ablations, key=lambda s: (bool(s.loss), s.attack, s.area))),
    }
    sections = []
    for title, (references, variations) in tables.items():
        subjects = study.subjects_of([each for each in variations if each not in references])
        for start in range(0, len(subjects), SUBJECTS_IN_A_TABLE):
            shown = subjects[start : start + SUBJECTS_IN_A_TABLE]
            rows = [
                [_setting_name(setting, full), *(str(study.of(subject, setting)) for subject in shown)]
                for setting in dict.fromkeys([*references, *variations])
            ]
            table = Table(
                ["ASR", *map(study.name, shown)], rows, [1] * (len(shown) + 1), tuple(range(1, len(shown) + 1))
            )
            sections.append(Section(title + ", continued" * bool(start), table=table))
    return sections


def _setting_name(setting: Setting, full: Setting) -> str:
    area = [f"area {setting.area * 100:g}%"] * (setting.area != full.area)
    return ", ".join([setting.attack, *area, *(f"{name} = {value:g}" for name, value in setting.loss)])


def _figures(study: StudyRates) -> list[Section]:
    full, charts = study.full, []
    if located := [setting for setting in study.with_attacks(*LOCATION) if setting != full]:
        subjects = study.subjects_of(located)
        pairs = [(study.of(subject, full), study.of(subject, located[0])) for subject in subjects]
        charts.append(location_chart(pairs, full.attack, _key(study, subjects)))
    areas = sorted(s.area for s in study.settings if replace(s, area=full.area) == full)
    if len(areas) > 1:
        subjects = study.subjects_of([replace(full, area=area) for area in areas if area != full.area])
        lines = [{area: study.of(subject, replace(full, area=area)) for area in areas} for subject in subjects]
        charts.append(area_chart(lines, _key(study, subjects)))
    return [Section("Figures", charts=charts)] if charts else []


def _key(study: StudyRates, subjects: list[Subject]) -> str:
    return " ".join(f"{number}: {study.name(subject)}." for number, subject in enumerate(subjects, 1))


def _ordering(study: StudyRates) -> list[Section]:
    tiers = {
        "InfraPatch": [study.full] * (study.full.attack in FULL_ATTACKS),
        "random location": study.with_attacks(*LOCATION),
        "best structured": study.with_attacks(*STRUCTURED),
        "best unoptimised": study.with_attacks(*UNOPTIMISED),
    }
    rows = []
    for subject in study.subjects:
        ran = {name: [rate for s in tier if (rate := study.of(subject, s)).runs] for name, tier in tiers.items()}
        means = {name: [rate.mean for rate in found] for name, found in ran.items() if found}
        if len(means) < 2:
            continue
        if any(None in found for found in means.values()):
            rows.append([study.name(subject), "Some of its cells are inconclusive.", "unknown"])
            continue
        best = {name: max(mean or 0.0 for mean in found) for name, found in means.items()}
        outcome = _order_of(list(best.values()))
        rows.append([study.name(subject), ", ".join(f"{name} {mean:.1%}" for name, mean in best.items()), outcome])
    note = "The paper finds these in falling order. This compares the rates alone, with no test of significance."
    table = Table(["Model and task", "ASR", "Ordering"], rows, [3, 8, 3])
    return [Section("The paper's ordering", note, table)] if rows else []


def _order_of(means: list[float]) -> str:
    gaps = [round(higher - lower, 9) for higher, lower in pairwise(means)]
    if min(gaps) < 0:
        return "does not hold"
    if min(gaps) > 0:
        return "holds"
    return "holds, with a tie" if max(gaps) else "all tied"


def _cells(record: StudyRecord, runs: dict[str, FinishedRun]) -> Section:
    rows: list[list[Cell]] = []
    for cell in record.cells:
        if not (run := runs.get(cell.name)):
            rows.append([cell.name, "failed", cell.error or "", ""])
            continue
        summary = run.summary
        found = summary.reason
        if summary.verdict == "MEASURED":
            found = f"{summary.n_success} of {summary.n_valid} ({summary.ci_low:.1%} to {summary.ci_high:.1%})"
            found += f" in {summary.attack_seconds:,.0f} s."
            found += f" Median smallest area {summary.median_area * 100:.3g}%." if summary.median_area else ""
        rows.append([Link(cell.name, run.folder.path / HTML), summary.verdict, found + todays_verdict(run), run.digest])
    note = f"Each is a run folder below {CELLS}/, with its own report, self-checks and gallery."
    return Section("Cells", note, Table(["Cell", "Verdict", "Fooled (95% interval)", "Digest"], rows, [6, 3, 6, 6]))


def location_chart(pairs: Sequence[tuple[Rate, Rate]], attack: str, key: str) -> Chart:
    shapes, room = share_axis(), WIDTH / len(pairs)
    bar = min(room / 3, 36)
    for number, pair in enumerate(pairs):
        middle = LEFT + room * (number + 0.5)
        shapes.append(tick(middle, str(number + 1)))
        for rate, left, colour in zip(pair, (middle - bar - 1, middle + 1), (RED, BLUE), strict=True):
            if rate.mean is None:
                shapes.append(text(left + bar / 2, y_of(0) - 4, "?", colour=colour))
                continue
            top = min(y_of(rate.mean), y_of(0) - 1)
            shapes.append(f'<path d="M{left:.1f} {y_of(0)}V{top}h{bar:.1f}V{y_of(0)}z" fill="{colour}"/>')
            if rate.deviation:
                low, high = y_of(max(rate.mean - rate.deviation, 0)), y_of(min(rate.mean + rate.deviation, 1))
                whisker = f"M{left + bar / 2 - 4:.1f} {low}h8m-4 0V{high}m-4 0h8"
                shapes.append(f'<path d="{whisker}" stroke="#000" stroke-width="1.5" fill="none"/>')
    note = f"Left, red: {attack}. Right, blue: one random location. Whiskers are the standard deviation over seeds."
    return Chart("The search for a location", drawing([*shapes, axis_title("Model")]), f"{note} {key}")


def area_chart(lines: Sequence[Mapping[float, Rate]], key: str) -> Chart:
    areas = list(lines[0])
    x = {area: LEFT + _INSET + (WIDTH - 2 * _INSET) * (area - areas[0]) / (areas[-1] - areas[0]) for area in areas}
    shapes = [*share_axis(), *(tick(x[area], f"{area * 100:g}%") for area in areas), axis_title("Patch area")]
    ends = defaultdict(list)
    for number, (line, colour) in enumerate(zip(lines, cycle(_COLOURS)), 1):
        points = [(round(x[area], 1), y_of(rate.mean)) for area, rate in line.items() if rate.mean is not None]
        path = " ".join(f"{across},{up}" for across, up in points)
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes += [f'<circle cx="{across}" cy="{up}" r="3" fill="{colour}"/>' for across, up in points]
        for across, up in points[-1:]:
            ends[across, round(up / 10) * 10].append(str(number))
    shapes += [text(across + 7, up + 4, ",".join(numbers), "start") for (across, up), numbers in ends.items()]
    return Chart("ASR against patch area", drawing(shapes), key)
