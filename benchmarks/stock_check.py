"""Gives a run's stored successes to stock transformers, with none of this project's model code.

    python -m benchmarks.stock_check RUN...

For runs of SmolVLM, or of a fixed-label classifier whose processor only resizes, without an adapter.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image


def stock_model(info):
    source, settings = info["model"]["source"], info["settings"]
    if settings["task"] == "cls":
        processor = hf.AutoImageProcessor.from_pretrained(source, backend="pil")
        model = hf.AutoModelForImageClassification.from_pretrained(source)
        return lambda image: model.config.id2label[int(model(**processor(image, return_tensors="pt")).logits.argmax())]
    processor = hf.AutoProcessor.from_pretrained(source, do_image_splitting=False, size={"longest_edge": 512})
    model = hf.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": settings["prompt"]}]}]
    text = processor.apply_chat_template(question, add_generation_prompt=True)

    def reply(image):
        inputs = processor(images=image, text=text, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=settings["max_new_tokens"], do_sample=False)
        return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    return reply


def holds(folder, sample, reply):
    clean, patched = (np.array(Image.open(folder / sample[key])) for key in ("clean_png", "adversarial_png"))
    left, top, width, height = sample["box"]
    inside = np.zeros(clean.shape[:2], bool)
    inside[top : top + height, left : left + width] = True
    within_limits = (clean == patched)[~inside].all() and np.ptp(patched[inside], axis=-1).max() == 0
    sent = Image.open(folder / (sample.get("processed_png") or sample["adversarial_png"]))
    return bool(within_limits) and reply(sent) == sample["adversarial_output"]


@torch.no_grad()
def main():
    wrong = 0
    for folder in map(Path, sys.argv[1:]):
        reply = stock_model(json.loads((folder / "run.json").read_bytes()))
        records = map(json.loads, (folder / "samples.jsonl").read_bytes().splitlines())
        samples = {sample["source"]: sample for sample in records}.values()
        results = [holds(folder, sample, reply) for sample in samples if sample["status"] == "success"]
        print(f"{folder}: {sum(results)} of {len(results)} successes hold")
        wrong += results.count(False)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
