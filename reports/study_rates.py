"""A study's cells, arranged for its tables: by what was attacked, and how."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from audit.results.store import FinishedRun
from audit.results.study import StudyRecord

FULL_ATTACKS = ("infrapatch", "infrapatch-fast")
PAPERS_AREA = 0.05


class Subject(NamedTuple):
    model: str
    task: str
    target: str


@dataclass(frozen=True)
class Setting:
    attack: str
    area: float
    loss: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class Rate:
    """The rates of one subject and setting, over its seeds."""

    runs: list[FinishedRun | None]
    """None for a cell that failed."""

    @property
    def rates(self) -> list[float]:
        """One rate for each seed, or none unless every seed has one: a broken cell must not read as a low rate."""
        sound = [run.summary.asr or 0.0 for run in self.runs if run and run.summary.verdict == "MEASURED"]
        return sound if len(sound) == len(self.runs) else []

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.rates) if self.rates else None

    @property
    def deviation(self) -> float:
        return statistics.stdev(self.rates) if len(self.rates) > 1 else 0.0

    def __str__(self) -> str:
        if self.mean is None or not (first := self.runs[0]):
            return "inconclusive" if self.runs else "not run"
        if len(self.runs) > 1:
            return f"{self.mean:.1%} ± {100 * self.deviation:.1f} ({len(self.runs)} seeds)"
        return f"{self.mean:.1%} ({first.summary.n_success}/{first.summary.n_valid})"


class StudyRates:
    def __init__(self, record: StudyRecord, runs: dict[str, FinishedRun]) -> None:
        self._runs: dict[tuple[Subject, Setting], list[FinishedRun | None]] = defaultdict(list)
        for cell in record.cells:
            setting = Setting(cell.attack, cell.area, tuple(cell.loss.items()))
            self._runs[Subject(cell.model, cell.task, cell.target), setting].append(runs.get(cell.name))
        self.subjects = list(dict.fromkeys(subject for subject, _ in self._runs))
        self.settings = list(dict.fromkeys(setting for _, setting in self._runs))
        used = Counter(setting for _, setting in self._runs)
        self.full = min(
            used,
            key=lambda s: (bool(s.loss), s.attack not in FULL_ATTACKS, -used[s], abs(s.area - PAPERS_AREA), s.attack),
        )
        """The setting that the others are variations of."""

    def of(self, subject: Subject, setting: Setting) -> Rate:
        return Rate(self._runs.get((subject, setting), []))

    def with_attacks(self, *attacks: str) -> list[Setting]:
        """Those that the study has, where nothing but the attack differs from the full setting."""
        return [setting for attack in attacks if (setting := replace(self.full, attack=attack)) in self.settings]

    def subjects_of(self, settings: list[Setting]) -> list[Subject]:
        return [subject for subject in self.subjects if any(self.of(subject, each).runs for each in settings)]

    def name(self, subject: Subject) -> str:
        has_targets = len({each.target for each in self.subjects}) > 1
        return f"{subject.model}, {subject.task}" + f', "{subject.target}"' * has_targets
