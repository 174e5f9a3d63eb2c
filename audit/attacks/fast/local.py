"""Local steps: passes over a patch's own tokens, against cached keys and values of all the others.

A whole pass caches each layer's keys and values. A local pass then computes only the live tokens, which are those that
the patch lies in. It is exact for the cached patch, and drifts as the patch moves away from it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from audit.twins.base import Tower
from audit.twins.decoders import CausalDecoder
from audit.twins.recompute import keeping_activations

SLIVER = 0.15
"""Of the fullest token's share of the patch. A token with less is not worth its cost, and stays frozen."""


@dataclass(eq=False)
class TokenCache:
    """The keys, values and outputs of one image's frozen tokens, in one stack of blocks."""

    cells: Tensor
    """For each image token, whether it is live."""
    live: Tensor = field(init=False)
    frozen: Tensor = field(init=False)
    attention: list[Tensor] = field(default_factory=list)
    """The frozen tokens' keys and values, layer by layer: [heads, tokens, width]."""
    output: Tensor = field(init=False)

    def place(self, before: int, after: int, before_is_live: bool, device: torch.device) -> None:
        ends = torch.full((before,), before_is_live), torch.full((after,), True)
        is_live = torch.cat([ends[0], self.cells, ends[1]]).to(device)
        self.live, self.frozen = is_live.nonzero()[:, 0], (~is_live).nonzero()[:, 0]


def _keep(caches: Sequence[TokenCache], tensors: Sequence[Tensor]) -> None:
    for row, cache in enumerate(caches):
        cache.attention += [tensor[row].detach()[:, cache.frozen] for tensor in tensors]


def _stacked(caches: Sequence[TokenCache]) -> Iterator[Tensor]:
    for layer in zip(*(cache.attention for cache in caches), strict=True):
        yield torch.stack(layer) if len(layer) > 1 else layer[0][None]


def _live_index(caches: Sequence[TokenCache], hidden: Tensor) -> Tensor:
    return torch.stack([cache.live for cache in caches])[..., None].expand(-1, -1, hidden.shape[-1])


class _Attention(TorchFunctionMode):
    def __init__(self, exchange: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.exchange, self.inside = exchange, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.inside and func is scaled_dot_product_attention:
            args = (args[0], *self.exchange(*args[1:3]), *args[3:])
        return func(*args, **kwargs or {})


@contextmanager
def _intercepted(
    tower: Tower,
    enter: Callable[[Tensor], Tensor],
    exchange: Callable[..., Sequence[Tensor]],
    leave: Callable[[Tensor], Tensor],
) -> Iterator[None]:
    """Maps the first block's input, every attention's keys and values, and the last block's output."""
    mode = _Attention(exchange)

    def before(_: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        mode.inside = True
        return enter(inputs[0]), *inputs[1:]

    def after(_: object, inputs: object, output: Tensor) -> Tensor:
        mode.inside = False
        return leave(output)

    with ExitStack() as stack:
        stack.enter_context(tower.blocks[0].register_forward_pre_hook(before))
        # First, so that a library's own hook sees all the tokens.
        stack.enter_context(tower.blocks[-1].register_forward_hook(after, prepend=True))
        if tower.key_marks:
            stack.enter_context(tower.key_marks.register_forward_hook(lambda _, __, marks: exchange(marks)[0]))
        stack.enter_context(mode)
        yield


@contextmanager
def recording(tower: Tower, caches: Sequence[TokenCache]) -> Iterator[None]:
    """Within the block, the tower runs whole and fills the caches, one for each row of each call.

    Class tokens count as live.
    """
    remaining, rows = iter(caches), list[TokenCache]()

    def enter(hidden: Tensor) -> Tensor:
        rows[:] = islice(remaining, len(hidden))
        for cache in rows:
            cache.place(hidden.shape[1] - len(cache.cells), 0, before_is_live=True, device=hidden.device)
        return hidden

    def exchange(*keys_and_values: Tensor) -> Sequence[Tensor]:
        _keep(rows, keys_and_values)
        return keys_and_values

    def leave(hidden: Tensor) -> Tensor:
        for cache, output in zip(rows, hidden.detach(), strict=True):
            cache.output = output.clone()
        return hidden

    with _intercepted(tower, enter, exchange, leave):
        yield


@contextmanager
def splicing(tower: Tower, caches: Sequence[TokenCache]) -> Iterator[None]:
    """Within the block, the tower runs on the live tokens alone. The rows of one call must have as many."""
    remaining, rows, recorded = iter(caches), list[TokenCache](), _stacked(())

    def enter(hidden: Tensor) -> Tensor:
        nonlocal recorded
        rows[:] = islice(remaining, len(hidden))
        recorded = _stacked(rows)
        return hidden.gather(1, _live_index(rows, hidden))

    def exchange(*keys_and_values: Tensor) -> Sequence[Tensor]:
        return [torch.cat([next(recorded), live], dim=2) for live in keys_and_values]

    def leave(hidden: Tensor) -> Tensor:
        return torch.stack([cache.output for cache in rows]).scatter(1, _live_index(rows, hidden), hidden)

    with _intercepted(tower, enter, exchange, leave), keeping_activations():
        yield


@dataclass(frozen=True)
class RecordingDecoder:
    """As `recording`, for a language model. The text after the image counts as live."""

    decoder: CausalDecoder
    caches: Sequence[TokenCache]
    image_at: int

    def __call__(self, embeds: Tensor, positions: Tensor) -> Tensor:
        logits, present = self.decoder(embeds, positions, [], [])
        for cache in self.caches:
            after = embeds.shape[1] - self.image_at - len(cache.cells)
            cache.place(self.image_at, after, before_is_live=False, device=embeds.device)
        _keep(self.caches, present)
        return logits


@dataclass(frozen=True)
class SplicingDecoder:
    decoder: CausalDecoder
    caches: Sequence[TokenCache]

    def __call__(self, embeds: Tensor, positions: Tensor) -> Tensor:
        live = torch.stack([cache.live for cache in self.caches])
        frozen = torch.stack([cache.frozen for cache in self.caches])
        live_embeds, order = embeds.gather(1, _live_index(self.caches, embeds)), torch.cat([frozen, live], dim=1)
        return self.decoder(live_embeds, positions - frozen.shape[1], list(_stacked(self.caches)), [], order)[0]


def touched(mask: Tensor, stride: int) -> Tensor:
    """For each cell of a grid over the mask [height, width], row by row: whether it has more than a sliver of it."""
    shares = nn.functional.avg_pool2d(mask[None].float(), stride).flatten()
    return shares > SLIVER * shares.max()
