"""What run.json says of a run as it starts."""

from datetime import UTC, datetime
from importlib.metadata import version

from audit.pipeline.plan import Plan
from audit.results.records import ModelIdentity, RunInfo, Start, VictimIdentity
from audit.results.task import task_fields
from audit.twins.loading.placement import Placement

_MODEL_LIBRARIES = ("open_clip_torch", "peft", "timm", "torch", "transformers")
LIBRARIES = sorted(("infrapatch-audit", "numpy", "pillow", "pymoo", "tritonclient", *_MODEL_LIBRARIES))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def describe_start(plan: Plan, twin: Placement) -> Start:
    import onnxruntime  # Its distribution has two names.

    return Start(
        time=now(),
        images=len(plan.dataset.files),
        device=twin.device,
        precision=twin.precision,
        libraries={name: version(name) for name in LIBRARIES} | {"onnxruntime": onnxruntime.__version__},
    )


def describe_model(plan: Plan) -> ModelIdentity:
    checkpoint = plan.checkpoint
    return ModelIdentity(
        source=checkpoint.source.location,
        family=checkpoint.family_name,
        weights=checkpoint.digest,
        adapter=checkpoint.adapter_digest,
        preprocessing=plan.expectation.preprocessing,
    )


def describe_run(plan: Plan, victim: VictimIdentity) -> RunInfo:
    """The run.json of a new run, with no starts yet."""
    labels, dataset = plan.expectation.labels, plan.dataset
    classes = sorted({*dataset.classes, *(item.label for item in dataset.unsupported if item.label)})
    return RunInfo(
        settings=plan.settings,
        **task_fields(plan.task, classes),
        uses_gradients=plan.attack.uses_gradients,
        labels=list(labels) if labels else None,
        template=plan.task.query.template,
        model=describe_model(plan),
        victim=victim,
        images=plan.images,
        duplicates=dataset.duplicates,
        data_notes=dataset.notes,
        scenes=dataset.scan.scenes,
        views=dataset.scan.views,
        audit_targets=plan.audit_settings.targets if plan.audit_settings else [],
        audit_prompt=plan.audit_settings.prompt if plan.audit_settings else None,
        starts=[],
    )
