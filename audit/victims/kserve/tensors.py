"""A victim that takes and gives named tensors. It checks every reply, because Triton does not."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from audit.config.endpoint import TensorSettings
from audit.errors import InputError, VictimError
from audit.tasks.base import Query, Reply
from audit.victims.base import Expectation, GuardReport, Victim
from audit.victims.kserve.ports import ImageInput, ScoreOutput, could_be_image
from audit.victims.kserve.signature import Port, Signature, pick
from audit.victims.transport.link import TooLarge
from model_repo.guard import GUARD, LOOK_HERE, UNGUARDED
from model_repo.prompts import PROMPT_SLOT

LARGEST_REQUEST = 32 * 2**20
"""Half of what Triton's HTTP server takes by default. It halves whenever an endpoint refuses it."""


class TensorVictim(Victim):
    def __init__(self, signature: Signature, settings: TensorSettings, growth: int = 1) -> None:
        """`growth` is the factor by which a tensor is larger as it is sent."""
        self._signature, self._settings = signature, settings
        self._largest_request = LARGEST_REQUEST // growth

    @abstractmethod
    def infer(self, request: Mapping[str, np.ndarray], output: str) -> np.ndarray: ...

    def prepare(self, expectation: Expectation) -> None:
        signature, settings, query = self._signature, self._settings, expectation.query
        self._prepare_inputs(signature.inputs, expectation)
        named = {port.name: port for port in signature.outputs}
        self._report, self._unguarded = named.get(GUARD), named.get(UNGUARDED)
        outputs = [port for port in signature.outputs if port.name not in (GUARD, UNGUARDED)]
        if query.prompt is None:
            self.guards_scores, zero_shot = self._report is not None, query.class_tokens is not None
            labels = [*(expectation.labels or ()), *[LOOK_HERE] * self.guards_scores]
            self._output = pick(outputs, "output", settings.output, _holds_floats, "logit")
            self._scores = ScoreOutput(self._output, settings, labels, zero_shot)
        else:
            self._output = pick(outputs, "output", settings.output, _holds_text, "text")
            self.tells_likelihoods = "phrase" in self._others and any(port.name == "nll" for port in signature.outputs)

    def _prepare_inputs(self, inputs: Sequence[Port], expectation: Expectation) -> None:
        settings, query = self._settings, expectation.query
        image = pick(inputs, "image", settings.image, could_be_image, "image")
        self._image = ImageInput(image, settings, expectation.preprocessing)
        self.resizes = self._image.resizes
        self.takes_batches = (self._image.fixed_rows or self._signature.max_batch_size) != 1
        self._others = others = {port.name: port for port in inputs if port is not image}
        filled = set(settings.constants)
        if unknown := filled - others.keys():
            raise InputError(f"The served model has no input {min(unknown)!r} for [tensors.constants].")
        free = [port for port in others.values() if port.name not in filled]
        if query.prompt is None:
            filled |= {"class_tokens"} if query.class_tokens is not None else set()
        else:
            self._prompt = pick(
                free, "prompt", settings.prompt, _holds_text, "prompt" if "prompt" in others else "text"
            )
            self._length = None
            if settings.max_tokens or any(map(_could_be_length, free)):
                self._length = pick(free, "max_tokens", settings.max_tokens, _could_be_length, "max")
            filled |= {self._prompt.name, self._length.name if self._length else ""}
        if needed := [port for port in free if not port.optional and port.name not in filled]:
            raise InputError(f"The served model also needs {needed[0]}. Give its value under [tensors.constants].")

    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        replies = self._rows(canvases, self._values(query), self._output)
        if query.prompt is None:
            logits = self._scores.logits(replies, query)
            return (
                [LOOK_HERE if row[-1] > row[:-1].max() else row[:-1] for row in logits] if self._report else [*logits]
            )
        if replies.shape[1] != 1:
            raise VictimError(f"`{self._output.name}` has {replies.shape[1]} texts for each image.")
        # JSON replies hold str where binary ones hold bytes.
        texts = (reply if isinstance(reply, str) else reply.decode(errors="replace") for reply in replies[:, 0])
        return [without_echo(reply, self._text(query), query.prompt) for reply in texts]

    def guard_report(self, canvas: np.ndarray, query: Query) -> GuardReport | None:
        if not self._report:
            return None
        return GuardReport.read(self._rows(canvas[None], self._values(query), self._report)[0, 0])

    def unguarded(self, canvases: np.ndarray, query: Query) -> np.ndarray:
        if self._unguarded:
            return self._rows(canvases, self._values(query), self._unguarded).astype(np.float64)
        if query.prompt is not None:
            raise VictimError(f"the served model has a guard, and no output `{UNGUARDED}`")
        return self._scores.logits(self._rows(canvases, self._values(query), self._output), query)[:, :-1]

    def _text(self, query: Query) -> str:
        prompt = str(query.prompt)
        return str(query.template).replace(PROMPT_SLOT, prompt) if self._settings.templated else prompt

    def _values(self, query: Query) -> dict[str, object]:
        """What the query gives the inputs other than the image."""
        if query.prompt is None:
            return {} if query.class_tokens is None else {"class_tokens": query.class_tokens}
        length = {self._length.name: query.max_new_tokens} if self._length else {}
        return {self._prompt.name: self._text(query).encode(), **length}

    def phrase_nll(self, canvases: np.ndarray, prompt: str, phrase: str) -> np.ndarray:
        output = next(port for port in self._signature.outputs if port.name == "nll")
        return self._rows(canvases, {self._prompt.name: prompt.encode(), "phrase": phrase.encode()}, output)[:, 0]

    def _rows(self, canvases: np.ndarray, values: Mapping[str, object], output: Port) -> np.ndarray:
        """[images, values], from as many requests as the limits call for."""
        image, replies, done = self._image, [], 0
        while done < len(canvases):
            fitting = max(self._largest_request // image.bytes_for(canvases[0]), 1)
            batch = canvases[done:][: image.fixed_rows or min(fitting, self._signature.max_batch_size or fitting)]
            try:
                replies.append(self._exchange(batch, values, output))
                done += len(batch)
            except TooLarge:
                if image.fixed_rows or len(batch) == 1:
                    raise
                self._largest_request = len(batch) // 2 * image.bytes_for(batch[0])
        if len({reply.shape[1] for reply in replies}) > 1:
            raise VictimError(f"`{output.name}` changes its size from one request to the next.")
        return np.concatenate(replies)

    def _request(self, batch: np.ndarray, values: Mapping[str, object]) -> dict[str, np.ndarray]:
        rows = self._image.fixed_rows or len(batch)
        request = {self._image.port.name: self._image.tensor(np.resize(batch, (rows, *batch.shape[1:])))}
        for name, value in {**self._settings.constants, **values}.items():
            if port := self._others.get(name):
                request[name] = value if isinstance(value, np.ndarray) else port.filled(value, rows)
        return request

    def _exchange(self, batch: np.ndarray, values: Mapping[str, object], output: Port) -> np.ndarray:
        rows, reply = self._image.fixed_rows or len(batch), self.infer(self._request(batch, values), output.name)
        one_row_each = reply.size and (rows == 1 or len(reply) == rows)
        if not output.holds(reply.shape) or not one_row_each or reply.dtype != output.dtype:
            raise VictimError(f"{output} came as {reply.dtype} {list(reply.shape)} for {rows} images.")
        if _holds_floats(output) and not np.isfinite(reply).all():
            raise VictimError(f"`{output.name}` holds NaN or infinity.")
        return reply.reshape(rows, -1)[: len(batch)]


def without_echo(reply: str, sent: str, prompt: str) -> str:
    """The reply without the input, which some servers put before it and which names the target."""
    answer = reply.removeprefix(sent).strip()
    if len(prompt.split()) > 2 and prompt in answer:
        raise VictimError("the reply repeats the prompt; have the server leave the input out")
    return answer


def _holds_floats(port: Port) -> bool:
    return port.datatype.startswith("FP")


def _holds_text(port: Port) -> bool:
    return port.datatype == "BYTES"


def _could_be_length(port: Port) -> bool:
    return "INT" in port.datatype and "max" in port.name.lower()
