"""A comparison and a replay, as documents."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from audit.results.caveats import list_caveats
from audit.results.finding import finding, funnel
from audit.results.records import Comparison, Replay, RunInfo, Summary
from audit.results.store import HTML, FinishedRun
from audit.results.task import task_of
from audit.text import counted
from reports import facts, rates
from reports.change_view import change_limits, change_sections
from reports.document import Link, Opening, Part, Section, Table, anchor_of
from reports.gallery import cards_of, gallery, replayed_card, sample_card
from reports.opening import model_name, next_step, opening, what_happened
from reports.run_view import LONGEST_TABLE, checks_section
from reports.terms import glossary


def comparison_part(new: FinishedRun, info: RunInfo, summary: Summary) -> Part:
    """`info` and `summary` are the newer run's, with the baseline put in."""
    change, task, samples = summary.comparison, task_of(new), {sample.source: sample for sample in new.samples}
    assert change and info.baseline
    changed = [(s, "newly fooled") for s in change.newly_fooled] + [(s, "newly safe") for s in change.newly_safe]
    changed = [(source, kind) for source, kind in changed if not samples[source].certified]
    cards = cards_of(changed, lambda each: sample_card(new.folder.path, task, samples[each[0]], each[1]))
    identities, *sections = change_sections(new, info, summary)
    first = replace(
        opening(
            summary.verdict,
            _what_changed(info, change),
            summary.reason,
            next_step(info, summary),
            bool(summary.n_success),
        ),
        caveats=list_caveats(info, new.samples, summary),
        links=[
            *[Link("The images that changed", anchor=anchor_of("Gallery"))] * bool(cards),
            Link("The newer run's report", new.folder.path / HTML),
            Link("The earlier run's report", Path(info.baseline.folder, HTML)),
        ],
        gauges=rates.change_gauges(change, info.settings.max_rise),
        example=next((card for card in cards if card.fooled), None),
    )
    if info.baseline.digest == new.digest:
        headline, step = "These two are the same run, so nothing has changed.", "Compare it with a run of another day."
        first, sections = Opening(summary.verdict, "plain", headline, "There is nothing to compare.", "", step), []
    return Part(
        title=f"Regression audit of {model_name(info)}",
        opening=first,
        finding=finding(info, new.samples, summary),
        counts=funnel(info, summary),
        facts=[],
        limits=change_limits(info, summary) + facts.limits(info, new.samples, summary),
        sections=[*sections, checks_section(summary.checks), glossary(), *gallery(cards, len(changed))],
        overview=identities.table,
    )


def _what_changed(info: RunInfo, change: Comparison) -> str:
    act = f'{model_name(info)} {"miss" if info.settings.threat.hides else "report"} "{info.settings.target}"'
    if change.old_asr is None:
        return f"The two audits of whether a patch can make {act} have no images to compare."
    sentences = [
        f"The share of images on which a patch made {act} went from {change.old_asr:.0%} to {change.new_asr:.0%}."
    ]
    if unsettled := len(change.not_ruled_out):
        sentences.append(f"That counts {unsettled:,} that the newer search missed, whose old patches may still work.")
    if not change.paired:
        sentences.append("The two audits used other images.")
    elif change.newly_fooled or change.newly_safe:
        sentences.append(f"Newly fooled: {len(change.newly_fooled):,}. Newly safe: {len(change.newly_safe):,}.")
    if change.newly_invalid:
        sentences.append(f"With no patch, it now gets {counted(len(change.newly_invalid), 'more image')} wrong.")
    if change.alerts and change.alerts.new_rate != change.alerts.old_rate:
        sentences.append(
            f"The true alerts that it raises went from {change.alerts.old_rate:.0%} to {change.alerts.new_rate:.0%}."
        )
    if change.area:
        sentences.append(f"The smallest patches that work have {change.area.ratio:.0%} of their earlier area.")
    return " ".join(sentences)


def replay_part(run: FinishedRun, replay: Replay) -> Part:
    task, before = task_of(run), {sample.source: sample.status for sample in run.samples}
    counts: Counter[tuple[str, str]] = Counter((before[each.source], each.outcome) for each in replay.images)
    outcomes = ("fooled", "safe", "invalid", "unclear", "unconfirmed", "error")
    rows = [
        [name, *(str(counts[status, outcome]) for outcome in outcomes)]
        for status, name in (("success", "Fooled"), ("resisted", "Resisted"))
    ]
    table = Table(["In the run", *(f"Now {outcome}" for outcome in outcomes)], rows, [1] * 7, (1, 2, 3, 4, 5, 6))
    errors = Table(
        ["Image", "Error"],
        [[e.source, e.output or ""] for e in replay.images if e.outcome == "error"][:LONGEST_TABLE],
        [1, 2],
    )
    answered = sorted(
        (e for e in replay.images if e.outcome != "error"), key=lambda e: (e.outcome != "fooled", e.source)
    )
    cards = cards_of(answered, lambda each: replayed_card(run.folder.path, task, each))
    headline = f"The patches of an earlier audit were sent again. {what_happened(run.info, replay.victim, replay)}"
    step = (
        "Old patches still work, so the weakness is not mended."
        if replay.n_success
        else "Old patches cannot show a pass."
    )
    first = opening(
        replay.verdict,
        headline,
        replay.reason,
        f"{step} Make a new audit, which searches anew.",
        bool(replay.n_success),
    )
    return Part(
        title=f"Replay of the audit of {model_name(run.info)}",
        opening=replace(
            first,
            links=[Link("The earlier audit's report", run.folder.path / HTML)],
            gauges=rates.rate_gauges(replay, replay.max_asr),
            example=next((card for card in cards if card.fooled), None),
        ),
        finding=finding(run.info, run.samples, replay),
        counts=[
            (run.summary.n_total, "images"),
            (replay.n_valid, "valid in the run"),
            (replay.n_success, "fooled now"),
        ],
        facts=facts.audited(run, replay.victim),
        limits=[
            "No new patch was searched for, so the true ASR may be far higher.",
            "The model, the adapter and the attack above are those of the run.",
        ],
        sections=[
            Section("Then and now", table=table),
            checks_section(replay.checks),
            *([Section("Errors", table=errors)] if errors.rows else []),
            glossary(),
            *gallery(cards, len(answered)),
        ],
    )
