"""The operations behind the commands.

from audit import api

result = api.run(api.Settings(model="smolvlm", task="vqa", data="frames"))
print(result.summary.asr, result.report)
"""

from audit.api.adapters import adapt, translate
from audit.api.audits import StudyResult, cells, check, read_reply, run, study
from audit.api.data import check_data
from audit.api.discovery import Discovery, discover
from audit.api.exports import ModelInfo, export, models, serve
from audit.api.results import Result, Verification, compare, replay, report, verify
from audit.config.settings import ModelSettings, Settings
from audit.config.study import Study
from audit.config.training import AdaptSettings, TranslateSettings
from audit.errors import AuditError, InputError
from audit.pipeline.listener import Listener
from audit.pipeline.survey import Survey
from audit.results.records import Check, Replay, Sample, Summary
from audit.results.training import Training
from audit.translate.folder import Translated

__all__ = [
    "AdaptSettings",
    "AuditError",
    "Check",
    "Discovery",
    "InputError",
    "Listener",
    "ModelInfo",
    "ModelSettings",
    "Replay",
    "Result",
    "Sample",
    "Settings",
    "Study",
    "StudyResult",
    "Summary",
    "Survey",
    "Training",
    "TranslateSettings",
    "Translated",
    "Verification",
    "adapt",
    "cells",
    "check",
    "check_data",
    "compare",
    "discover",
    "export",
    "models",
    "read_reply",
    "replay",
    "report",
    "run",
    "serve",
    "study",
    "translate",
    "verify",
]
