"""The run folder on disk."""

import hashlib
import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from audit.config.command import SETTINGS_FILE, resume_command, settings_file
from audit.data.frames import encode_png
from audit.errors import InputError
from audit.files import (
    earlier_results,
    file_digest,
    json_digest,
    keep_result,
    naming_file,
    write_atomically,
)
from audit.results.journals import JournalFolder
from audit.results.records import Record, Replayed, RunInfo, Sample, Summary
from audit.tasks.base import Query

INFO, SAMPLES, SUMMARY, CLASSES = "run.json", "samples.jsonl", "summary.json", "classes.safetensors"
LOG = "audit.log"
UNFINISHED = "unfinished"
"""Present while a run goes on. The summary and the reports beside it are then those of the result before."""
JOURNALS = "searches"
"""The folder with the progress of unfinished searches."""
HTML, PDF, JUNIT, CSV = REPORTS = "report.html", "report.pdf", "junit.xml", "samples.csv"


def image_path(content: bytes) -> str:
    """A PNG's path in a run folder. It comes from the hash, so no record's image is ever replaced."""
    return png_name(hashlib.sha256(content).hexdigest())


def png_name(digest: str) -> str:
    return f"images/{digest[:32]}.png"


@dataclass(frozen=True)
class FinishedRun:
    folder: RunFolder
    info: RunInfo
    samples: list[Sample]
    summary: Summary

    @property
    def pictures(self) -> list[str]:
        records: list[Sample | Replayed] = [*self.samples, *self.info.inherited_exploits]
        learned = filter(None, (self.info.warm_start, self.info.universal))
        return sorted({png for record in records for png in record.pictures} | {patch.png for patch in learned})

    @cached_property
    def file_digests(self) -> dict[str, str]:
        """The SHA-256 of each file that the verdict rests on, if it is there. Reports can be made again."""
        present = (name for name in (INFO, SAMPLES, SUMMARY, CLASSES, *self.pictures) if self.folder.has(name))
        return {name: file_digest(self.folder.path / name) for name in present}

    @cached_property
    def digest(self) -> str:
        """One hash of all those files."""
        digests = dict(self.file_digests)
        if not self.folder.summarised:
            # The summary is written after the reports that print this.
            digests[SUMMARY] = hashlib.sha256(_encoded(self.summary)).hexdigest()
        return json_digest(digests)


def _encoded(record: Record) -> bytes:
    return record.model_dump_json(indent=2).encode()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._info, self._samples, self._summary = path / INFO, path / SAMPLES, path / SUMMARY

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    @property
    def journals(self) -> JournalFolder:
        return JournalFolder(self.path / JOURNALS)

    @property
    def started(self) -> bool:
        return self._info.exists()

    @property
    def summarised(self) -> bool:
        return self._summary.exists() and not self.has(UNFINISHED)

    @property
    def earlier_results(self) -> list[RunFolder]:
        """The results from before each extension, oldest first. Each is a whole run folder."""
        return [*map(RunFolder, earlier_results(self.path))]

    def last_result(self) -> RunFolder:
        """This folder, unless it is unfinished and keeps an earlier result."""
        return self if self.summarised else [self, *self.earlier_results][-1]

    def read_info(self) -> RunInfo:
        if not self.started:
            raise InputError(f"{self.path} is not a run folder: it has no run.json.")
        return RunInfo.read(self._info)

    def read_samples(self) -> dict[str, Sample]:
        """The last record of each source. A line with no newline was torn by a crash, and does not count."""
        samples = {}
        lines = self._samples.read_bytes().split(b"\n")[:-1] if self._samples.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                sample = Sample.model_validate_json(line)
            except ValidationError as error:
                raise InputError(f"Line {number} of {self._samples} is damaged.") from error
            samples[sample.source] = sample
        return samples

    def read_finished(self) -> FinishedRun:
        """Raises `InputError` if the run is not finished, because it then lacks its last checks."""
        info = self.read_info()
        if not self.summarised:
            raise InputError(f"{self.path} is not finished. Resume it: {resume_command(info.settings, self.path)}")
        return FinishedRun(self, info, list(self.read_samples().values()), self.read_summary())

    def read_summary(self) -> Summary:
        try:
            return Summary.model_validate_json(self._summary.read_bytes())
        except ValidationError as error:
            raise InputError(f"{self._summary} is damaged.") from error

    def read_classes(self) -> dict[str, np.ndarray]:
        """A zero-shot query's arrays, by their names in `Query`."""
        return safetensors.numpy.load_file(self.path / CLASSES) if self.has(CLASSES) else {}

    def write_classes(self, query: Query) -> None:
        arrays = {name: value for name, value in vars(query).items() if isinstance(value, np.ndarray)}
        if arrays:
            write_atomically(self.path / CLASSES, safetensors.numpy.save(arrays))

    def begin(self, info: RunInfo) -> None:
        """Makes the folder ready for new records. A result that it holds may have been signed, so it is kept."""
        if self.summarised:
            images = [f"images/{path.name}" for path in self.path.glob("images/*.png")]
            keep_result(self.path, [INFO, SAMPLES, SUMMARY, CLASSES, SETTINGS_FILE, *REPORTS], images)
            write_atomically(self.path / UNFINISHED, b"")
        self.write_info(info)
        write_atomically(self.path / SETTINGS_FILE, settings_file(info.settings))
        (self.path / "images").mkdir(exist_ok=True)
        self._samples.touch()
        os.truncate(self._samples, self._samples.read_bytes().rfind(b"\n") + 1)

    def write_info(self, info: RunInfo) -> None:
        write_atomically(self._info, _encoded(info))

    def write_image(self, pixels: np.ndarray) -> str:
        return self.write_png(encode_png(pixels))

    def write_png(self, content: bytes) -> str:
        """Stores the file, and returns the path to record."""
        write_atomically(self.path / (relative := image_path(content)), content)
        return relative

    def holds_intact(self, png: str) -> bool:
        return self.has(png) and image_path((self.path / png).read_bytes()) == png

    def append(self, sample: Sample) -> None:
        with naming_file(self._samples), self._samples.open("ab") as file:
            file.write(sample.model_dump_json(ensure_ascii=True).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        # A search that the victim broke off can go on. One that the twin spoilt cannot.
        if sample.status != "error" or sample.fault == "gradient":
            self.journals.remove(sample.source)

    def write_summary(self, summary: Summary) -> None:
        write_atomically(self._summary, _encoded(summary))
        (self.path / UNFINISHED).unlink(missing_ok=True)
        shutil.rmtree(self.journals.path, ignore_errors=True)
