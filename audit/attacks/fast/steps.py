"""The twin's passes over a batch of patches, whole or local, and what each costs."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from audit.attacks.base import FORWARD_COST, gradient_of
from audit.attacks.fast.flops import flop_counter
from audit.attacks.fast.kernels import use_quick_kernels
from audit.attacks.fast.local import RecordingDecoder, SplicingDecoder, TokenCache, recording, splicing, touched
from audit.attacks.margins import Margin
from audit.attacks.moves import Aim, Step, StepResult, is_out_of_memory, render_steps, twin_errors
from audit.attacks.patches import as_8_bit
from audit.tasks.base import Task
from audit.threat import Processing
from audit.twins.base import Tower, Twin
from audit.twins.decoders import CausalDecoder
from audit.twins.generative import Decode, GenerativeTwin

SHARPNESS = 6.0
LOCAL_OVERHEAD = 0.03
"""Few tokens run below the hardware's rate, so a local step costs more than its share of the arithmetic."""
WORTHWHILE_BELOW = 0.5
_LAYOUT_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError, StopIteration)
"""What a tower raises when its tensors or blocks are not laid out as local steps need. It then gets whole steps."""


class _SmoothBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        typical = values.abs().mean(tuple(range(1, values.ndim)), keepdim=True).clamp(min=1e-6)
        context.save_for_backward((values * (SHARPNESS / typical)).sigmoid_())
        return values.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * context.saved_tensors[0]


class SmoothRelu(TorchFunctionMode):
    """The outputs stay exact."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.relu and args[0].requires_grad:
            return _SmoothBackward.apply(args[0])
        return func(*args, **kwargs or {})


@dataclass(frozen=True, eq=False)
class Activations:
    """What a whole pass stores, for local steps to attend to."""

    tower: list[TokenCache]
    """One for each view."""
    decoder: TokenCache | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(
            n for cache in (*self.tower, self.decoder) if cache for n in (int(cache.cells.sum()), len(cache.cells))
        )


class Stepper:
    def __init__(self, twin: Twin, task: Task, margin: Margin, processing: Processing | None = None) -> None:
        self._twin, self._task, self.margin = twin, task, margin
        self.tower, self.resizes = twin.tower(), bool(processing and processing.scale != 1)
        use_quick_kernels(twin)
        if not self.tower:
            # Convolutions are quicker so.
            for module in twin.model.modules():
                if isinstance(module, torch.nn.Conv2d):
                    module.to(memory_format=torch.channels_last)
        self._whole_flops: dict[torch.Size, int] = {}
        self._local_costs: dict[tuple[int, ...], float] = {}

    @twin_errors()
    def take(self, steps: Sequence[Step]) -> list[StepResult]:
        kind, aim = steps[0].kind, steps[0].aim
        patches = torch.stack([as_8_bit(step.patch) for step in steps]).requires_grad_(kind != "forward")
        views = render_steps(steps, patches)
        recorded: Sequence[Activations | None]
        if kind == "local":
            recorded = cast(list[Activations], [step.activations for step in steps])
            (odds, leads), cost = self._local(views, aim, recorded), self._local_costs[recorded[0].shape]
        else:
            with SmoothRelu() if kind == "smooth" and not self.tower else nullcontext():
                odds, leads, recorded = self._whole(views, aim, steps)
            cost = FORWARD_COST if kind == "forward" else 1.0
        gradients = [None] * len(steps) if kind == "forward" else gradient_of(odds, patches, self._twin.dtype)
        rows = zip(odds.tolist(), leads.tolist(), gradients, recorded, strict=True)
        return [StepResult(*row, cost) for row in rows]

    def _whole(
        self, views: Tensor, aim: Aim, steps: Sequence[Step]
    ) -> tuple[Tensor, Tensor, Sequence[Activations | None]]:
        """`views` is [views, batch, 3, height, width], here and below."""
        images, shape = views.flatten(0, 1), views[:, 0].shape
        if not self.tower:
            return *self.margin(images, aim), [None] * len(steps)
        recorded = [self._empty_activations(self.tower, step) for step in steps]
        decode: Decode | None = None
        if caches := [activations.decoder for activations in recorded if activations.decoder]:
            twin = cast(GenerativeTwin, self._twin)
            image_at = len(twin.prompter.prompt_tokens(self._task.query.prompt or "").before_image)
            decode = RecordingDecoder(cast(CausalDecoder, twin.decoder), caches, image_at)
        counter = None if shape in self._whole_flops else flop_counter()
        try:
            with counter or nullcontext(), recording(self.tower, _in_call_order(recorded)):
                odds, leads = self.margin(images, aim, decode)
        except _LAYOUT_ERRORS as error:
            # Only the first pass tests whether this tower can be recorded: windows and convolutions cannot.
            if self._whole_flops or is_out_of_memory(error):
                raise
            self.tower = None
            return self._whole(views, aim, steps)
        if counter:
            self._whole_flops[shape] = counter.get_total_flops() // len(steps)
        rows = zip(views.detach().unbind(1), recorded, odds.detach(), strict=True)
        return (
            odds,
            leads,
            [
                activations if self._local_steps_pay(own_views, aim, activations, exact) else None
                for own_views, activations, exact in rows
            ],
        )

    def _local(self, views: Tensor, aim: Aim, recorded: Sequence[Activations]) -> tuple[Tensor, Tensor]:
        assert self.tower
        decode: Decode | None = None
        if caches := [activations.decoder for activations in recorded if activations.decoder]:
            decode = SplicingDecoder(cast(CausalDecoder, cast(GenerativeTwin, self._twin).decoder), caches)
        with splicing(self.tower, _in_call_order(recorded)):
            return self.margin(views.flatten(0, 1), aim, decode)

    def _empty_activations(self, tower: Tower, step: Step) -> Activations:
        views, stride = self._twin.view_masks(step.renderer.get_footprint(step.box)), tower.feature_stride
        if (view_count := step.renderer.shape[0]) > 1:
            # Behind a guard the language model runs whole, because its cache has one row for each image.
            views, stride = [view for view in views for _ in range(view_count)], None
        features = TokenCache(torch.cat([touched(view, stride) for view in views])) if stride else None
        return Activations([TokenCache(touched(view, tower.stride)) for view in views], features)

    def _local_steps_pay(self, views: Tensor, aim: Aim, activations: Activations, exact: Tensor) -> bool:
        """Whether a local pass gives the `exact` odds for much less. It is measured once for each shape."""
        if activations.shape not in self._local_costs:
            tolerance = max(1e-3, 16 * torch.finfo(self._twin.dtype).eps)
            try:
                with flop_counter() as counter:
                    odds, _ = self._local(views[:, None], aim, [activations])
                repeats = bool(activations.tower[0].attention and torch.isclose(odds[0], exact, tolerance, tolerance))
            except _LAYOUT_ERRORS as error:  # Such as rotary positions, which are laid out for all the tokens.
                if is_out_of_memory(error):
                    raise
                repeats = False
            share = counter.get_total_flops() / self._whole_flops[views.shape] if repeats else 1.0
            self._local_costs[activations.shape] = share + LOCAL_OVERHEAD
        return self._local_costs[activations.shape] < WORTHWHILE_BELOW


def _in_call_order(recorded: Sequence[Activations]) -> list[TokenCache]:
    """A twin runs its tower on the first view of every image, then on the second, and so on."""
    return [cache for view in zip(*(activations.tower for activations in recorded), strict=True) for cache in view]
