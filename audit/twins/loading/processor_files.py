"""One folder of processor files, from a base and an adapter that brings some of its own."""

import json
from fnmatch import fnmatch
from pathlib import Path

from audit.files import cache_folder, file_digest, json_digest, locked_for_writing, staged_folder
from audit.twins.loading import llava_trainer
from audit.twins.loading.sources import Source

_IMAGES, _WHOLE = "preprocessor_config.json", "processor_config.json"
_VOCABULARY = ("tokenizer.json", "vocab.*", "merges.txt", "*.model")
_TOKENIZER = (*_VOCABULARY, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE = ("chat_template.*",)
PROCESSOR_FILES = (*_TOKENIZER, *_TEMPLATE, "*preprocessor_config.json", _WHOLE, "qformer_tokenizer/*")


def matching(files: dict[str, Path], patterns: tuple[str, ...]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if any(fnmatch(name, pattern) for pattern in patterns)}


def processor_folder(base: Source, adapter: Source | None) -> Path:
    """The base's folder, or else one in the cache where the adapter's files have taken the place of the base's."""
    if not adapter:
        return base.folder
    # LLaVA's loader takes the base's tokenizer, and the trainer's has no image token.
    brought = {} if llava_trainer.made(adapter) else matching(adapter.settings_files, PROCESSOR_FILES)
    pads = llava_trainer.pads_to_square(adapter)
    if not brought and not pads:
        return base.folder
    files = base.settings_files
    # A part has several spellings, and one left over from the base could win over the adapter's.
    for sign, part in ((_VOCABULARY, _TOKENIZER), (_TEMPLATE, _TEMPLATE)):
        if matching({name: path for name, path in brought.items() if "/" not in name}, sign):
            files = {name: path for name, path in files.items() if name not in matching(files, part) or "/" in name}
    files |= brought
    digests = [{name: file_digest(path) for name, path in each.items()} for each in (files, brought)]
    folder = cache_folder() / "processors" / json_digest([digests, pads])[:32]
    if not folder.is_dir():
        with locked_for_writing(folder):
            if not folder.is_dir():
                with staged_folder(folder) as staged:
                    for name, path in files.items():
                        (staged / name).parent.mkdir(exist_ok=True)
                        (staged / name).write_bytes(path.read_bytes())
                    _settle_image_processor(Source(adapter.location, staged), _IMAGES in brought, pads)
    return folder


def _settle_image_processor(files: Source, own_file_wins: bool, pads: bool) -> None:
    """transformers 5 saves these settings inside the processor's file, and prefers them to a file of their own."""
    whole, own = files.read_json(_WHOLE), files.read_json(_IMAGES)
    if not pads and not own_file_wins:
        return
    images = own if own_file_wins else whole.get("image_processor", own)
    if pads:
        images |= {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    (files.folder / _IMAGES).write_text(json.dumps(images, indent=2), encoding="utf-8")
    if "image_processor" in whole:
        (files.folder / _WHOLE).write_text(json.dumps(whole | {"image_processor": images}, indent=2), encoding="utf-8")
