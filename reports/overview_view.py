"""The page that stands before several results."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from audit.results.caveats import list_caveats, list_signing_obstacles
from audit.results.reading import scenes_of, under_todays_rules
from audit.results.records import Replay, Summary
from audit.results.store import FinishedRun
from audit.results.targets import joint_digest, weakest
from reports import facts, rates
from reports.document import Cell, Link, Part, Table, anchor_of
from reports.opening import model_name, opening, what_happened


class Outcome(NamedTuple):
    result: Summary | Replay
    words: str
    link: Link
    """To its own report."""


def overview_part(
    title: str, outcomes: Sequence[Outcome], table: Table, caveats: Sequence[str], can_sign: bool = False
) -> Part:
    """Unless every outcome passes and the user `can_sign`, the next step is not to sign."""
    worst = outcomes[int(weakest({str(number): each.result for number, each in enumerate(outcomes)}))]
    verdicts = Counter(each.result.verdict for each in outcomes)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()) + "."
    headline, reason = (
        f"The weakest of {len(outcomes)}: {worst.words}",
        f"Its verdict stands for all. {worst.result.reason}",
    )
    step = "Take the next step of the weakest."
    if worst.result.verdict == "PASS":
        step = "Read each one's limits, and sign." if can_sign else "Before you sign, settle what is listed above."
    others = [each for each in outcomes if each is not worst and each.result.verdict != "PASS"]
    reasons = [f"{each.link.text}: {each.result.verdict}. {each.result.reason}" for each in others]
    first = opening(worst.result.verdict, headline, reason, step, bool(worst.result.n_success))
    return Part(
        title=title,
        opening=replace(
            first, caveats=[*reasons, *caveats], links=[replace(worst.link, text="The weakest, with its images")]
        ),
        finding=tally,
        facts=[],
        limits=["Rates are not pooled, because runs on the same images are not independent."],
        sections=[],
        overview=table,
    )


def runs_overview(runs: Sequence[FinishedRun]) -> Part:
    outcomes, rows, caveats, can_sign = [], list[list[Cell]](), defaultdict(list), True
    for number, run in enumerate(runs, 2):
        info, settings = run.info, run.info.settings
        link = Link(f'{model_name(info)}, {settings.task}, "{settings.target}"', anchor=anchor_of("", number))
        outcomes.append(Outcome(run.summary, what_happened(info, info.victim, run.summary), link))
        _, valid, fooled, rate, _, _ = rates.rate_cells(run.samples, scenes_of(run), settings.max_asr)
        bar, today = rates.get_gate_interval(run.summary, settings.max_asr) or "", under_todays_rules(run).summary
        outdated = [f"Today's rules give {today.verdict}. {today.reason}"] * (today.verdict != run.summary.verdict)
        can_sign = can_sign and not (outdated or list_signing_obstacles(info, run.summary))
        for caveat in (*outdated, *list_caveats(info, run.samples, run.summary)):
            caveats[caveat].append(link.text)
        identity = f"Adapter: {facts.adapter(info)}; {facts.date(info.starts[0].time)}; digest {run.digest[:12]}"
        attack = f"{settings.attack}, {settings.threat}, seed {settings.seed}" + ", guarded" * bool(info.guard)
        rows.append([link, attack, identity, run.summary.verdict, f"{fooled} of {valid}", rate, bar])
    table = Table(
        ["Audit", "Attack", "Run", "Verdict", "Fooled", "ASR", "0 to 100%"], rows, [6, 10, 9, 6, 4, 4, 5], (4, 5)
    )
    named = [
        text if len(names) == len(runs) else f"{'; '.join(dict.fromkeys(names))}: {text}"
        for text, names in caveats.items()
    ]
    part = overview_part(f"{len(runs)} patch audits", outcomes, table, named, can_sign)
    return replace(part, facts=[("Digest of all", joint_digest(run.digest for run in runs))])
