"""The folder of an audit of several targets. Each has a run folder of its own within it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from audit.errors import InputError
from audit.files import json_digest, readable_name, write_atomically
from audit.results.records import Replay, Summary, Versioned
from audit.results.verdict import WEAKEST_FIRST
from audit.tasks.labels import plain

TARGETS = "targets.json"


class TargetsRecord(Versioned):
    """targets.json."""

    folders: dict[str, Annotated[str, Field(pattern=r"^targets/[a-z0-9][a-z0-9.-]*$")]]
    """By target."""

    @classmethod
    def of(cls, targets: Sequence[str]) -> TargetsRecord:
        return cls(folders={each: f"targets/{readable_name(each)}-{json_digest(plain(each))[:6]}" for each in targets})

    def write(self, folder: Path) -> None:
        write_atomically(folder / TARGETS, self.model_dump_json(indent=2).encode())


def target_runs(folder: Path | str) -> dict[str, Path]:
    """Each target's run folder. Empty unless this is the folder of several targets."""
    if not (path := Path(folder, TARGETS)).is_file():
        return {}
    return {target: Path(folder, name) for target, name in TargetsRecord.read(path).folders.items()}


def run_for(target: str, folder: Path | str) -> Path:
    """The folder itself, or if it holds several targets, this one's run."""
    if not (runs := {plain(name): path for name, path in target_runs(folder).items()}):
        return Path(folder)
    if plain(target) not in runs:
        raise InputError(f"{folder} has no audit of {target!r}. Its targets are: {', '.join(runs)}.")
    return runs[plain(target)]


def weakest(outcomes: Mapping[str, Summary | Replay]) -> str:
    """The target whose verdict stands for all: of those with the weakest one, that with the highest ASR."""
    return min(outcomes, key=lambda name: (WEAKEST_FIRST.index(outcomes[name].verdict), -(outcomes[name].asr or 0)))


def joint_summary(summaries: Mapping[str, Summary]) -> bytes:
    """summary.json: that of the weakest target, with its name, and with every target's under `targets`."""
    each = {target: summary.model_dump(mode="json") for target, summary in summaries.items()}
    return json.dumps(each[(name := weakest(summaries))] | {"target": name, "targets": each}, indent=2).encode()


def joint_digest(digests: Iterable[str]) -> str:
    """Of several run folders, from their own."""
    return json_digest(sorted(digests))
