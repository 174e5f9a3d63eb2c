"""What changed since a baseline."""

from pathlib import Path

from audit.results.records import Baseline, ModelIdentity, RunInfo, Summary, VictimIdentity
from audit.results.store import HTML, FinishedRun
from audit.results.summary import describe_victim
from audit.results.task import task_of
from reports import facts
from reports.document import Cell, Link, Section, Table
from reports.gallery import cards_of, gallery, replayed_card

EXPLOITS_SHARE = 0.1
"""Of a report's room for images."""
MOST_NAMES = 200


def change_limits(info: RunInfo, summary: Summary) -> list[str]:
    baseline, comparison = info.baseline, summary.comparison
    notes: list[str] = []
    if not baseline or not comparison:
        return notes
    if not comparison.paired:
        return [
            "The runs have other images, so the comparison is unpaired. It needs more scenes than a paired one, and a"
            " change in the frames, such as of the season, looks like a change in the model."
        ]
    if unsettled := len(comparison.not_ruled_out):
        why = (
            "were not sent again, as `audit run --baseline` does" if baseline.replayed is None else "got no clear reply"
        )
        notes.append(f"The new search missed {unsettled} images whose old patches {why}. They count as still fooled.")
    if unmatched := baseline.unpaired + len(info.images) - len(baseline.images):
        notes.append(
            f"{unmatched} images are in only one of the two runs. New ones count only if they are"
            " fooled clearly more often."
        )
    return notes


def change_sections(run: FinishedRun, info: RunInfo, summary: Summary) -> list[Section]:
    baseline, comparison = info.baseline, summary.comparison
    if not baseline or not comparison:
        return []
    lists = {
        "Newly fooled": comparison.newly_fooled,
        "Newly safe": comparison.newly_safe,
        "Old patch not ruled out": comparison.not_ruled_out,
        "Newly invalid": comparison.newly_invalid,
        "Newly valid": comparison.newly_valid,
        **({"Alert lost": comparison.alerts.lost} if comparison.alerts else {}),
    }
    rates = "there is no rate"
    if comparison.old_asr is not None:
        rates = f"the ASR went from {comparison.old_asr:.1%} to {comparison.new_asr:.1%}"
    over, test = f"On the {comparison.n_pairs} images that were compared", "exact McNemar"
    if not comparison.paired:
        over, test = "In an unpaired comparison of each run's own images", "Fisher's exact"
    note = f"{over}, {rates} ({test} p = {comparison.p_value:.2g})."
    note += f" For clean validity, p = {comparison.validity_p_value:.2g}."
    if alerts := comparison.alerts:
        note += (
            f" With no patch, the alert is raised on {alerts.new_rate:.1%} of the frames with the target, against"
            f" {alerts.old_rate:.1%} (p = {alerts.p_value:.2g})."
        )
    if area := comparison.area:
        note += (
            f" The smallest patches that work have {area.ratio:.0%} of the baseline's area (95% interval {area.low:.0%}"
            f" to {area.high:.0%}, p = {area.p_value:.2g})."
        )
    sections = [
        Section("The two runs", table=both_runs(run, baseline)),
        Section("Against the baseline", note, _listing("Change", lists) if comparison.paired else None),
    ]
    if baseline.replayed is None or not baseline.images:
        return sections
    kinds = {
        "fooled": "Still works",
        "safe": "No longer works",
        "invalid": "Image now invalid",
        "unclear": "Unclear reply",
        "error": "Error",
        "unconfirmed": "Worked once",
    }
    sent = {name: [each.source for each in baseline.replayed if each.outcome == kind] for kind, name in kinds.items()}
    missed, task = [r for r in baseline.replayed if r.source in comparison.still_exploited], task_of(run)
    note = (
        f"The baseline's {len(baseline.replayed)} successes were sent again. On {len(missed)} images the old patch"
        " still works where the new search failed. These count as fooled in the gates, and not in the headline ASR."
    )
    cards = cards_of(missed, lambda each: replayed_card(run.folder.path, task, each, "still exploited"), EXPLOITS_SHARE)
    known = Section("Known exploits", note, _listing("Old patch", {name: s for name, s in sent.items() if s}))
    return [*sections, known, *gallery(cards, len(missed), "Exploits that the new search missed")]


def both_runs(new: FinishedRun, old: Baseline) -> Table:
    def column(
        model: ModelIdentity | None, victim: VictimIdentity, started: str, digest: str, folder: Path
    ) -> list[Cell]:
        weights = f"{model.source} (weights {model.weights[:12]})" if model else victim.model
        adapter = (model.adapter if model else victim.adapter) or "none"
        return [
            weights,
            adapter[:12],
            describe_victim(victim),
            facts.date(started),
            digest,
            Link(folder.name, folder / HTML),
        ]

    info, names = new.info, ["Model", "Adapter", "Judged by", "Started", "Digest", "Report"]
    older = column(old.model, old.victim, old.started, old.digest, Path(old.folder).absolute())
    newer = column(info.model, info.victim, info.starts[0].time, new.digest, new.folder.path.absolute())
    return Table(["", "Earlier run", "Newer run"], [*zip(names, older, newer, strict=True)], [1, 4, 4])


def _listing(title: str, lists: dict[str, list[str]]) -> Table | None:
    rows = [[name, str(len(sources)), _names(sources)] for name, sources in lists.items()]
    return Table([title, "Images", "Which"], rows, [3, 2, 12], (1,)) if rows else None


def _names(sources: list[str]) -> str:
    return ", ".join(sources[:MOST_NAMES]) + f" and {len(sources) - MOST_NAMES} more" * (len(sources) > MOST_NAMES)
