"""Tensors as KServe v2 carries them: as JSON, which every server takes, in the binary extension, or in gRPC."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from audit.errors import VictimError, one_line

Tensors = Mapping[str, np.ndarray]
Headers = Mapping[str, str]

JSON_GROWTH = 6
"""A float of 4 bytes takes up to 24 characters."""
_HEADER_LENGTH = "inference-header-content-length"


def library_tensors(library: Any, request: Tensors, output: str | None) -> tuple[list[Any], list[Any] | None]:
    """The inputs and the requested outputs, as `tritonclient.http` or `tritonclient.grpc` takes them."""
    inputs = [
        library.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in request.items()
    ]
    return inputs, [library.InferRequestedOutput(output)] if output else None


def binary_body(request: Tensors, output: str | None) -> tuple[bytes, Headers]:
    tensors = library_tensors(tritonclient.http, request, output)
    content, length = tritonclient.http.InferenceServerClient.generate_request_body(*tensors)
    return content, {_HEADER_LENGTH: str(length)}


def json_body(request: Tensors, output: str | None) -> tuple[bytes, Headers]:
    body = {"inputs": [_json_tensor(name, array) for name, array in request.items()]}
    wanted = {"outputs": [{"name": output}]} if output else {}
    return json.dumps(body | wanted, separators=(",", ":")).encode(), {"content-type": "application/json"}


def _json_tensor(name: str, array: np.ndarray) -> dict[str, Any]:
    tensor = {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": array.shape}
    values = array.ravel().tolist()
    try:
        return tensor | {"data": [v.decode() if isinstance(v, bytes) else v for v in values]}
    except UnicodeDecodeError:
        # JSON cannot hold a file. MLServer decodes an input that is marked so.
        encoded = [base64.b64encode(value).decode() for value in values]
        return tensor | {"data": encoded, "parameters": {"content_type": "base64"}}


def read_http_reply(body: bytes, headers: Headers, output: str | None) -> tuple[Tensors, str]:
    """The `output`, or all if it is None, and the version that answered. The reply may be JSON or binary."""
    length = int(headers.get(_HEADER_LENGTH, 0)) or None
    result = tritonclient.http.InferenceServerClient.parse_response_body(body, header_length=length)
    reply, tensors = result.get_response(), {}
    for tensor in reply["outputs"]:
        if output in (None, name := tensor["name"]):
            in_json = tensor.get("data") is not None
            tensors[name] = (
                _array(tensor["data"], tensor["datatype"], tensor["shape"]) if in_json else result.as_numpy(name)
            )
    return tensors, str(reply.get("model_version") or "")


def read_grpc_reply(result: Any, output: str | None) -> tuple[Tensors, str]:
    """As `read_http_reply`. The values may be raw, or in the field of their type, which tritonclient cannot read."""
    reply, tensors = result.get_response(), {}
    for tensor in reply.outputs:
        if output in (None, name := tensor.name):
            typed = [value for _, values in tensor.contents.ListFields() for value in values]
            try:
                tensors[name] = _array(typed, tensor.datatype, tensor.shape) if typed else result.as_numpy(name)
            except ValueError as error:
                raise VictimError(f"`{name}` does not have the size that it states: {one_line(error)}") from None
    return tensors, reply.model_version


def _array(values: list[Any], datatype: str, shape: Any) -> np.ndarray:
    array = np.array(values, triton_to_np_dtype(datatype)).reshape(tuple(shape))
    if datatype == "BYTES" and not all(isinstance(value, str | bytes) for value in array.flat):
        raise ValueError("it holds something other than text")
    return array
