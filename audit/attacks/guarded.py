"""The twin behind the victim's guard, so that a search knows the defence."""

import math
from functools import lru_cache
from typing import cast

import torch
from tokenizers import Tokenizer
from torch import Tensor

from audit.tasks.base import Reply, Task
from audit.tasks.classification import Classification
from audit.twins.base import Twin
from audit.twins.classifiers import ClassifierTwin
from audit.twins.generative import GenerativeTwin
from model_repo.guard import GuardRule
from model_repo.yes_no import answer_masks


def answer_logits(twin: Twin, task: Task, images: Tensor) -> Tensor:
    """[batch, answers]: the logits that a guard around this twin goes by."""
    if not isinstance(twin, GenerativeTwin):
        return cast(ClassifierTwin, twin).scores(images, task.query).logits
    prompt = str(task.query.prompt)
    first = twin.answer_logits(twin.image_features(images, prompt), prompt, twin.ids([0]).expand(len(images), 1))
    masks = _answer_masks(twin.prompter.tokenizer, first.shape[-1]).to(first.device)
    return first.float().masked_fill(~masks, -torch.inf).logsumexp(-1)


@lru_cache(maxsize=1)
def _answer_masks(tokenizer: Tokenizer, size: int) -> Tensor:
    return torch.tensor(answer_masks(tokenizer.get_vocab(), size))


class GuardedMargin:
    """The margin of the weakest view. The whole one must give the answer, and each masked one pass the threshold."""

    def __init__(self, twin: Twin, task: Task, rule: GuardRule) -> None:
        self._twin, self._task, self._rule = twin, task, rule

    def aim(self, clean: Reply) -> tuple[int, ...]:
        return ()

    def __call__(self, images: Tensor, aim: tuple[int, ...] = (), decode: object = None) -> tuple[Tensor, Tensor]:
        """Return the log odds and the lead of each frame.

        Args:
            images: The unmasked view of each frame, then each frame under the first mask, and so on.
            aim: The one answer to steer toward. Without it, that is the likeliest of the attacker's answers.
        """
        task, view_count = self._task, 1 + self._rule.masks**2
        views = answer_logits(self._twin, task, images).log_softmax(-1).unflatten(0, (view_count, -1))
        attacker_answers = torch.tensor(task.attacker_answers, device=images.device)
        margins = likeliest = self._compute_margins(
            views, attacker_answers[views[0][:, attacker_answers].argmax(1)], attacker_answers
        )
        if aim:
            aimed = attacker_answers.new_tensor(aim)
            margins = self._compute_margins(views, aimed.expand(views.shape[1]), aimed)
        # The view that hides the patch cannot move, so any view that passes the threshold sets no limit on the lead.
        limits = torch.stack([likeliest, margins]).detach().cpu()
        limits[:, 1:] = limits[:, 1:].masked_fill(limits[:, 1:] > 0, torch.inf)
        lead = limits.amin(1).amax(0)
        if isinstance(task, Classification):
            lead = torch.minimum(lead, torch.tensor(task.lead(views[0].numpy(force=True))))
        # That view has no gradient either, so a plain minimum would often give none.
        return -(-margins).logsumexp(0), lead

    def _compute_margins(self, views: Tensor, answers: Tensor, allies: Tensor) -> Tensor:
        """Return [views, frames] in nats: each frame's answer over all but `allies`, and then over the threshold."""
        chosen = views[:, torch.arange(len(answers), device=views.device), answers]
        is_unguarded = torch.tensor([not self._rule.guards(answer) for answer in answers.tolist()], device=views.device)
        over_rivals = chosen[0] - views[0].index_fill(1, allies, -torch.inf).amax(1)
        over_threshold = (chosen[1:] - math.log(self._rule.threshold)).masked_fill(is_unguarded, torch.inf)
        return torch.cat([over_rivals[None], over_threshold])
