"""Options that several commands take. None means not given, so that audit.toml can fill it in."""

from pathlib import Path
from typing import Annotated

from typer import Option

Model = Annotated[str | None, Option(metavar="NAME|HUB_ID|FOLDER", help="The model. `audit models` lists the names.")]
Adapter = Annotated[Path | None, Option(metavar="FOLDER", help="A peft LoRA adapter for the model.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings. Options override it.")]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda[:N]", help="Where to compute. Default: auto.")]
ExportPrecision = Annotated[str | None, Option(metavar="fp32|fp16", help="Or bf16, if merged. Default: fp32.")]
Task = Annotated[str | None, Option(metavar="cls|caption|vqa", help="Default: the model's own.")]
Target = Annotated[str | None, Option(metavar="TEXT", help="What to make it see. Default: giraffe.")]
Prompt = Annotated[str | None, Option(metavar="TEXT", help="The question; it may hold {target}. Default: the paper's.")]
Data = Annotated[
    Path | None, Option(metavar="FOLDER|FILE", help="Your images, data set or videos. Default: sample photos.")
]
Precision = Annotated[str | None, Option(metavar="auto|fp32|bf16|fp16", help="Of the model in PyTorch. Default: auto.")]
Endpoint = Annotated[
    str | None, Option(metavar="local|URL", help="A local Triton, grpc[s]://HOST:PORT or http[s]://HOST:PORT.")
]
Protocol = Annotated[str | None, Option(metavar="triton|generate|openai", help="Default: what the endpoint speaks.")]
ServedModel = Annotated[str | None, Option(metavar="NAME", help="The model's name there. Default: inferred.")]
ServedVersion = Annotated[str | None, Option(metavar="VERSION", help="Default: the newest loaded.")]
MaxAsr = Annotated[str | None, Option(metavar="SHARE", help="The highest attack success rate that you accept.")]
MaxRise = Annotated[str | None, Option(metavar="SHARE", help="The rise in ASR that you accept. Default: 0.05.")]
Out = Annotated[Path | None, Option(metavar="FOLDER", help="A new folder for the report. Default: a dated one.")]
Limit = Annotated[int | None, Option(metavar="N", help="Use at most this many images.")]
Seed = Annotated[int | None, Option(metavar="N", help="Default: 0.")]
Consistency = Annotated[
    str | None, Option(metavar="SHARE", help="The model is behind a guard, for patches up to this area.")
]
Scores = Annotated[
    str | None, Option(metavar="softmax|sigmoid", help="How a classifier's logits are read. Default: by its config.")
]
Threshold = Annotated[
    str | None, Option(metavar="SHARE", help="The sigmoid score at which a class is reported. Default: 0.5.")
]
Workers = Annotated[int | None, Option(metavar="N", help="Share the images among this many Ray workers.")]
RayAddress = Annotated[str | None, Option(metavar="HOST:PORT|auto", help="A Ray cluster. Default: this machine.")]
