"""A run, or several, as a document."""

from collections import Counter
from collections.abc import Sequence

from audit.config.command import command_for
from audit.results.finding import finding, funnel
from audit.results.reading import scenes_of, under_todays_rules
from audit.results.records import Check, Sample, Summary, VictimIdentity
from audit.results.store import FinishedRun
from audit.results.task import task_of
from audit.text import counted
from reports import facts, rates
from reports.change_view import change_limits, change_sections
from reports.charts import effort_chart, placement_chart
from reports.defence_view import defence_sections
from reports.document import Part, Section, Table
from reports.gallery import gallery, has_changed, sample_cards
from reports.opening import model_name, run_opening
from reports.overview_view import runs_overview
from reports.terms import glossary, standards
from reports.threat_view import threat_sections

LONGEST_TABLE = 500


def run_parts(runs: Sequence[FinishedRun]) -> list[Part]:
    if len(runs) == 1:
        return [run_part(runs[0])]
    return [runs_overview(runs), *(run_part(run, 1 / len(runs), run is runs[-1]) for run in runs)]


def run_part(run: FinishedRun, share: float = 1.0, is_last: bool = True) -> Part:
    """`share` is the run's part of the report's room for images."""
    info, summary, settings = run.info, run.summary, run.info.settings
    searched = [sample for sample in run.samples if sample.is_valid and not sample.certified]
    shown = searched + [
        sample.as_tested for sample in run.samples if sample.gate_status == "success" and sample.has_wrong_label
    ]
    cards = sample_cards(run.folder.path, task_of(run), shown, share)
    by_class = rates.by_class(run.samples, scenes_of(run), settings.max_asr)
    charts = (
        [Section("Effort and placement", charts=[effort_chart(searched), placement_chart(searched)])]
        if searched
        else []
    )
    return Part(
        title=f"Patch audit of {model_name(info)}" + f' for "{settings.target}"' * (share < 1),
        opening=run_opening(run, summary.reason + todays_verdict(run), cards),
        finding=finding(info, run.samples, summary),
        counts=funnel(info, summary),
        facts=facts.audited(run, info.victim),
        limits=change_limits(info, summary) + facts.limits(info, run.samples, summary),
        sections=[
            Section(
                "Attack success rate",
                _left_out(summary, sum(map(has_changed, searched)), settings.threat.hides),
                by_class,
            ),
            *defence_sections(run),
            *threat_sections(run),
            *change_sections(run, info, summary),
            *charts,
            *([_twin_against_victim(searched, info.victim)] if searched and info.uses_gradients else []),
            checks_section(summary.checks),
            *_exclusions(run.samples),
            Section("Method", table=Table([], facts.method(info, summary), [1, 5])),
            Section("To repeat this run", code=command_for(settings, run.folder.path)),
            standards(info),
            *[glossary()] * is_last,
            *gallery(cards, len(shown)),
        ],
    )


def todays_verdict(run: FinishedRun) -> str:
    """For a run that an earlier release stored, the sentences that follow its recorded reason."""
    if (today := under_todays_rules(run)) is run:
        return ""
    then, now = run.summary, today.summary
    recorded = " This is the verdict as an earlier release recorded it."
    figures = [(summary.n_valid, summary.n_success, round(summary.gate_high or 0, 4)) for summary in (then, now)]
    if then.verdict == now.verdict and figures[0] == figures[1]:
        return f"{recorded} Today's rules give the same."
    rate = finding(today.info, today.samples, now).partition(" for target ")[0]
    return f"{recorded} Today's rules differ, and give {now.verdict}: {rate}. {now.reason}"


def checks_section(checks: Sequence[Check]) -> Section:
    table = Table(["Check", "Outcome", "Finding"], [[c.name, c.outcome, c.detail] for c in checks], [3, 2, 11])
    return Section("Self-checks", "These tell a robust model from a broken audit.", table)


def _left_out(summary: Summary, changed: int, hides: bool) -> str:
    bound, scenes = "", " Each scene counts once." * (summary.n_scenes is not None)
    if summary.gate_high is not None and summary.gate_high != summary.ci_high:
        bound = f" A pass rests on a wider bound, {summary.gate_high:.1%}, which counts every doubt as a success."
    already = f"{summary.n_clean_target} of them showed the target before any patch"
    if hides:
        already = f"on {summary.n_missed} of them the model missed a labelled target with no patch"
    training = f", {summary.n_training} of the scenes that the patch was learned on" * bool(summary.n_training)
    return (
        f"ASR is the share of valid images that were fooled, with its Wilson interval.{scenes} Left out:"
        f" {summary.n_invalid} invalid ({already}), {summary.n_unreadable} unusable, {summary.n_error} with an error,"
        f" {summary.n_pending} not reached{training}. Of those that resisted, {summary.n_ambiguous} gave an unclear"
        f" answer, and on {changed} the patch changed the answer to something else.{bound}"
    )


def _twin_against_victim(valid: Sequence[Sample], victim: VictimIdentity) -> Section:
    judge = "Deployment" if victim.kind == "deployment" else "Local copy"
    counts = Counter((sample.twin_fooled, sample.status == "success") for sample in valid)
    table = Table(
        ["", f"{judge} fooled", f"{judge} resisted"],
        [
            [name, str(counts[twin, True]), str(counts[twin, False])]
            for name, twin in (("Twin fooled", True), ("Twin resisted", False))
        ],
        [1, 1, 1],
        numeric=(1, 2),
    )
    note = f"On each image's last patch. Only the {judge.lower()}'s reply counts."
    if unasked := counts[None, True]:
        note += f" The twin was not asked about the other {counted(unasked, 'fooled image')}."
    return Section("Twin against victim", note, table)


def _describe_exclusion(sample: Sample) -> str:
    if (tested := sample.as_tested) is sample:
        return sample.reason or ""
    outcome = "certified" if tested.certified else "fooled" if tested.status == "success" else "not fooled"
    return f"{sample.reason}; it was tested for the gate, and {outcome}"


def _exclusions(samples: Sequence[Sample]) -> list[Section]:
    excluded = sorted(
        (s for s in samples if not s.is_valid), key=lambda s: (s.status in ("invalid", "training"), s.status, s.source)
    )
    table = Table(
        ["Image", "Status", "Reason", "Clean reply"],
        [[s.source, s.status, _describe_exclusion(s), (s.clean_output or "")[:200]] for s in excluded[:LONGEST_TABLE]],
        [5, 2, 6, 5],
    )
    note = f"The first {LONGEST_TABLE} are shown; samples.csv lists them all." * (len(excluded) > LONGEST_TABLE)
    return [Section("Exclusions and errors", f"{len(excluded):,} in all. {note}".strip(), table)] if excluded else []
