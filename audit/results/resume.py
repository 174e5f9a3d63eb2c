"""Whether a folder that already holds a run may be carried on."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from audit.config.settings import MAY_CHANGE_ON_RESUME, Settings
from audit.errors import InputError
from audit.results.reading import checked_run
from audit.results.records import RunInfo, Sample
from audit.results.store import FinishedRun, RunFolder
from audit.results.verdict import EXIT_CODES

_OF_THE_DATA = ("images", "duplicates", "data_notes", "scenes", "views", "classes", "target_classes")
_RENEWED = ("settings", "asks_about_target", "audit_targets", "audit_prompt", *_OF_THE_DATA)


@dataclass(frozen=True)
class StoredRun:
    """A run as its folder holds it, finished or not. Each `check` method raises `InputError`."""

    folder: RunFolder
    info: RunInfo
    samples: Mapping[str, Sample]

    @staticmethod
    def read(folder: RunFolder) -> StoredRun | None:
        return StoredRun(folder, folder.read_info(), folder.read_samples()) if folder.started else None

    def check_resumable(self, settings: Settings, images: Mapping[str, str | None], unusable: Container[str]) -> None:
        """`images` has each file's digest by its source, and `unusable` the sources that cannot be read now."""
        self.check_same_run(settings, images)
        if self.is_finished(unusable):
            was, now = self.info.settings.limit, settings.limit
            raised = was is not None and (now is None or now > was)
            # New files alone extend nothing: a weekly job would then pass off last week's results as new.
            if not raised or len(images) == len(self.info.images):
                raise self._refusal("holds a finished run, which only a larger --limit over more images extends")

    def check_same_run(self, settings: Settings, images: Mapping[str, str | None]) -> None:
        """The settings that define the result must be the same, and so must every image that was judged."""
        settings = settings.without_secrets()
        for name in sorted(Settings.model_fields.keys() - MAY_CHANGE_ON_RESUME):
            if (was := getattr(self.info.settings, name)) != (now := getattr(settings, name)):
                raise self._refusal(f"was run with {name} = {was!r}, not {now!r}")
        unread = {source for source, sample in self.samples.items() if sample.status == "unreadable"}
        for source, digest in self.info.images.items():
            if source not in images:
                raise self._refusal(f"includes {source}, which this --data and --limit leave out")
            if images[source] != digest and source not in unread:
                raise self._refusal(f"was run on another version of {source}")

    def is_finished(self, unusable: Container[str]) -> bool:
        """Whether it has a verdict that a new start could not mend."""
        if not self.folder.summarised:
            return False
        samples = list(self.samples.values())
        summary = checked_run(FinishedRun(self.folder, self.info, samples, self.folder.read_summary())).summary
        repaired = any(sample.status == "unreadable" and sample.source not in unusable for sample in samples)
        changed = any(check.failed and check.name == "unchanged" for check in summary.checks)
        # A pass can stand with a few errors. Retrying only those would return it as new.
        return EXIT_CODES[summary.verdict] == 0 or not (summary.n_error or summary.n_pending or repaired or changed)

    def continued_by(self, new: RunInfo) -> RunInfo:
        """The run.json to go on with. Raises `InputError` unless the model and the victim are those of the start."""
        for what, is_same in (
            ("other weights, adapter or preprocessing", self.info.model.is_same(new.model)),
            ("another victim, or another version of it", self.info.victim == new.victim),
            ("other classes", self.info.labels == new.labels),
            (
                "the consistency check of an earlier release",
                self.info.format_version > 1 or not new.settings.consistency,
            ),
            ("its scores read in another way", self.info.threshold == new.threshold),
        ):
            if not is_same:
                raise self._refusal(f"was run with {what}")
        return self.info.model_copy(update={name: getattr(new, name) for name in _RENEWED})

    def _refusal(self, why: str) -> InputError:
        return InputError(f"{self.folder.path} {why}. Name a new --out.")
