"""The tensors of a model whose metadata leaves them out, found by sending it one gray image in each usual form.

A form that the model takes need not be the one that it was made for. The agreement check settles that.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tritonclient.utils import np_to_triton_dtype

from audit.config.endpoint import TensorSettings
from audit.errors import InputError, VictimDown, VictimError
from audit.victims.base import Expectation
from audit.victims.kserve.encoding import Tensors
from audit.victims.kserve.signature import Port, Signature
from audit.victims.transport.link import Refused

_CONSTANT_TYPES = {bool: "BOOL", int: "INT32", float: "FP32", str: "BYTES"}
_DECLARE = (
    "Declare them under [tensors] in the settings file, with the model's own names, types and shapes:"
    ' inputs = [{ name = "pixel_values", datatype = "FP32", shape = [-1, 3, 224, 224] }]'
)


def completed(
    stated: Signature,
    settings: TensorSettings,
    expectation: Expectation,
    ask_for_all: Callable[[Sequence[Port]], Tensors],
) -> Signature:
    """`stated`, with its missing side filled in. Raises `InputError`, which says what to declare, if nothing works.

    `ask_for_all` sends one image to a model with the given inputs, and returns all its outputs.
    """
    if not stated.inputs and expectation.query.prompt is not None and not (settings.image and settings.prompt):
        raise InputError(
            "The served model does not state its inputs. Name them under [tensors] in the settings file:"
            ' image = "...", prompt = "...", and max_tokens = "..." if it takes a limit.'
        )
    refusals = []
    for inputs in [stated.inputs] if stated.inputs else _usual_inputs(settings, expectation):
        try:
            reply = ask_for_all(inputs)
        except VictimDown, Refused:
            raise
        except VictimError as error:
            refusals.append((inputs[0], error))
            continue
        return replace(stated, inputs=inputs, outputs=stated.outputs or _ports_of(reply))
    forms, cause = ", ".join(str(port) for port, _ in refusals), str(refusals[0][1]).rstrip(".")
    if stated.inputs:
        raise InputError(
            f"The served model failed on a gray image as {forms}: {cause}. Check `inputs` under [tensors]."
        )
    raise InputError(
        f"The served model does not state its inputs, and took none of {forms}. To the first, {cause}. {_DECLARE}"
    )


def _usual_inputs(settings: TensorSettings, expectation: Expectation) -> Iterator[list[Port]]:
    """Each takes one image, since nothing says that the model takes more."""
    others = [Port(name, _CONSTANT_TYPES[type(value)], (1,)) for name, value in settings.constants.items()]
    for name, datatype in ((settings.prompt, "BYTES"), (settings.max_tokens, "INT32")):
        others += [Port(name, datatype, (1,))] if name else []
    preprocessing, is_float = expectation.preprocessing, settings.scale or settings.mean or settings.std
    size = (-1, -1) if preprocessing.keeps_source else preprocessing.size
    forms = [("FP32", "NCHW", 3), ("UINT8", "NHWC", 3), ("FP32", "NHWC", 3)]
    # One channel cannot be normalised in three ways.
    if len({*(settings.mean or preprocessing.mean)}) == len({*(settings.std or preprocessing.std)}) == 1:
        forms.append(("FP32", "NCHW", 1))
    for datatype, layout, channels in [] if settings.base64 else forms:
        if settings.layout in (None, layout) and (datatype == "FP32" or not is_float):
            name = settings.image or ("pixel_values" if datatype == "FP32" else "image")
            shape = (1, channels, *size) if layout == "NCHW" else (1, *size, channels)
            yield [Port(name, datatype, shape), *others]
    if settings.base64 or not (is_float or settings.layout):
        yield [Port(settings.image or "image", "BYTES", (1,)), *others]


def _ports_of(reply: Tensors) -> list[Port]:
    """A row of any length for each image. Every reply is checked against the twin's labels."""
    return [Port(name, np_to_triton_dtype(array.dtype), (-1, -1)) for name, array in reply.items()]
