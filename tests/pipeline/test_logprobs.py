"""What log probabilities add to the checks on a victim's stability. A real server cannot be made to tie on cue."""

import pytest

from audit.pipeline.checks.probes import ProbeRound
from audit.pipeline.checks.stability import image_dependence, repeatability
from audit.victims.base import Completion, Token
from audit.victims.completions import read_completion


def reply(word, yes, no):
    listed = {"Yes": yes, "No": no}
    return Completion(word, [Token(word, listed[word], sorted(listed.items(), key=lambda pair: -pair[1]))])


@pytest.mark.parametrize(
    ("second", "passes"),
    [
        (reply("No", -0.72, -0.68), True),
        (reply("No", -0.68, -0.72), False),
        (reply("No", -1.1, -0.4), False),
        (reply("Yes", -0.01, -5), False),
    ],
    ids=["a tipped tie", "sampling", "another answer", "the same answer from another model"],
)
def test_only_a_tipped_tie_counts_as_repeated(second, passes):
    rounds = [ProbeRound(None, [each] * 4) for each in (reply("Yes", -0.68, -0.72), second)]
    assert repeatability(rounds, 4).failed != passes


@pytest.mark.parametrize(("step", "passes"), [(1.0, True), (0.01, False)])
def test_one_reply_to_every_probe_depends_on_the_image_if_its_sureness_does(step, passes):
    asked = ProbeRound(None, [reply("No", -3 - step * n, -0.05) for n in range(4)])
    assert image_dependence([asked, asked], 4).failed != passes


def test_log_probabilities_of_a_text_that_was_replaced_are_left_out():
    served = {"choices": [{"logprobs": {"content": [{"token": " Yes", "logprob": -0.1, "top_logprobs": None}]}}]}
    assert read_completion(served, "Yes").tokens and not read_completion(served, "No").tokens
