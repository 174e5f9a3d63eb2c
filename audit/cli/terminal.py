"""Messages and progress on the terminal. Results go to stdout, everything else to stderr."""

import sys
import time
from collections import Counter
from collections.abc import Collection
from typing import Any, NoReturn, Self

import typer
from rich import progress
from rich.console import Console

from audit.api import Result
from audit.cli.heartbeat import heartbeat
from audit.pipeline.listener import Listener
from audit.results.records import Sample
from audit.text import counted, duration, printable


def show(text: str) -> None:
    print(printable(text), flush=True)


class Terminal(Listener):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._statuses: Counter[str] = Counter()
        self._status_of: dict[str, str] = {}
        self._total = 0
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeElapsedColumn(),
            progress.TextColumn("left"),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            # One image can take longer than the default window of half a minute.
            speed_estimate_period=sys.maxsize,
            disable=not self._console.is_terminal,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def say(self, message: str) -> None:
        self._console.print(printable(message))
        heartbeat.stage(message)

    def begin(self, total: int, finished: Collection[Sample]) -> None:
        self._total = total
        self._status_of = {sample.source: sample.status for sample in finished}
        self._statuses = Counter(self._status_of.values())
        self._began, self._done_before = time.monotonic(), len(finished)
        self.say(stage := f"Searching for patches on {counted(total - len(finished), 'image')}.")
        # On a terminal, the bar shows as much.
        heartbeat.stage(
            stage,
            lambda: (
                None if self._console.is_terminal else f"{len(self._status_of)} of {total} done. {self._progress()}"
            ),
        )
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        self._task = self._bar.add_task(self._rate(), total=total, completed=len(finished))
        # Gives the estimate of the time left a starting point.
        self._bar.advance(self._task, 0)
        self._bar.start()

    def recorded(self, sample: Sample) -> None:
        if voided := self._status_of.get(sample.source):
            self._statuses[voided] -= 1
        self._status_of[sample.source] = sample.status
        self._statuses[sample.status] += 1
        self._bar.update(self._task, completed=len(self._status_of), description=self._rate())
        detail = sample.reason or f"{sample.updates} updates, {sample.seconds:.1f} s"
        count = f"{self._statuses.total()}/{self._total}"
        status = "near miss" if sample.status == "resisted" and sample.near_miss else sample.status
        outcome = "certified" if sample.certified else f"{status} ({detail})"
        self._console.print(printable(f"[{count}] {sample.source}: {outcome}. {self._progress()}"))
        heartbeat.heard()

    def _progress(self) -> str:
        done, left = len(self._status_of) - self._done_before, self._total - len(self._status_of)
        # Invalid images end at once, and say nothing of how long a search takes.
        if done <= 0 or left <= 0 or not self._statuses["success"] + self._statuses["resisted"]:
            return self._rate()
        return f"{self._rate()}, about {duration((time.monotonic() - self._began) / done * left)} left"

    def _rate(self) -> str:
        fooled = self._statuses["success"]
        valid = fooled + self._statuses["resisted"]
        return f"ASR {fooled / valid:.0%} ({fooled} of {valid})" if valid else "No rate yet"


def conclude(result: Result[Any]) -> NoReturn:
    for target, each in result.targets.items():
        show(f'"{target}": {each.verdict_line} {each.summary.reason}')
    show(result.verdict_line)
    show(result.summary.reason)
    for caveat in result.caveats if result.summary.verdict in ("PASS", "NO_REGRESSION") else ():
        show(caveat)
    if result.advice:
        for line in (result.advice.text, *(f"  {command}" for command in result.advice.commands)):
            show(line)
    show(f"Report: {result.report}")
    raise typer.Exit(result.exit_code)
