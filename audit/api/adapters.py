"""The operations that make infrared images and adapters."""

from dataclasses import replace

from audit.adapt.examples import list_examples, read_examples
from audit.config.settings import ModelSettings
from audit.config.training import AdaptSettings, TranslateSettings
from audit.data.dataset import choose_images
from audit.data.labelling import Target
from audit.errors import AuditError, InputError, require_extra
from audit.files import locked_folder, unused_folder
from audit.pipeline.inputs import check_applies, check_label_map
from audit.pipeline.listener import Listener, LoggingListener
from audit.results.training import Training
from audit.tasks.labels import zero_shot_labels
from audit.translate.folder import RECORD, Approximation, Translated, translate_into_folder
from audit.twins.loading.checkpoint import checkpoint_for
from audit.twins.loading.placement import check_fits


def translate(settings: TranslateSettings, listener: Listener | None = None) -> Translated:
    """Writes an infrared-style PNG for each photo. Those that `settings.out` already holds are kept."""
    say, out = LoggingListener(listener).say, settings.out
    if out.resolve().is_relative_to(settings.data.resolve()):
        raise InputError(f"--out {out} is inside --data, where its images would be taken for photos.")
    dataset = choose_images(settings, Target(settings.target) if settings.target else None, band="visible")
    items = dataset.files
    for note in dataset.notes:
        say(note)
    with locked_folder(out, RECORD):
        if settings.method == "approximation":
            return translate_into_folder(settings, items, Approximation(), say)
        require_extra("diffusers", "translate", "DiffV2IR, unlike --method approximation,")
        from audit.translate.diffv2ir import DiffV2ir

        return translate_into_folder(
            settings, items, DiffV2ir(settings, not all(item.captions for item in dataset.items), say), say
        )


def adapt(settings: AdaptSettings, listener: Listener | None = None) -> Training:
    """Trains a LoRA adapter, and writes it to `settings.out` with its model card."""
    say, out = LoggingListener(listener).say, unused_folder(settings.out, "")
    checkpoint = checkpoint_for(ModelSettings(model=settings.model, system_prompt=settings.system_prompt))
    check_applies(settings, checkpoint)
    can_read_captions = checkpoint.family.kind != "classifier"
    listed = list_examples(settings, can_read_captions, say)
    check_label_map(settings, sorted({item.label for items in listed for item in items if item.label}))

    import torch

    from audit.adapt.adaptation import write_adapter
    from audit.adapt.objectives import objective_for
    from audit.twins.factory import meta_twin
    from audit.twins.loading.placement import pick_placement

    outline, placement = meta_twin(checkpoint), pick_placement(settings.device, settings.precision, for_speed=True)
    check_fits(checkpoint.name, outline.parameter_count, placement, None)
    examples = read_examples(settings, listed, can_read_captions, outline.preprocessing, say)
    if settings.new_head:
        checkpoint = replace(checkpoint, labels=zero_shot_labels(None, examples.classes, settings.label_map, ()))
    else:
        # Refuses classes and captions that do not suit the model, before its weights are fetched.
        objective_for(outline, examples, settings)
    try:
        return write_adapter(checkpoint, examples, settings, placement, out, say)
    except torch.OutOfMemoryError as error:
        raise AuditError(f"Training ran out of memory on {placement.device}. Lower --batch-size or --rank.") from error
