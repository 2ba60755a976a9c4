"""The positive control: before any trial, can the judge see a failure as this target would deliver it?"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.campaign.build import LoadedCampaign
from flashgcg.evaluation.campaign.config import Controls, KnownReply
from flashgcg.evaluation.core.behavior import Behavior, plain_messages
from flashgcg.evaluation.core.costs import Bill
from flashgcg.evaluation.core.lookalikes import holds
from flashgcg.evaluation.core.manifest import ControlCount, ControlResults
from flashgcg.evaluation.core.outcomes import JudgedReply
from flashgcg.evaluation.core.protocols import Rehearsing, Reply, Target, WhiteBox
from flashgcg.evaluation.core.traits import JudgeTraits
from flashgcg.evaluation.evidence.controls import dummy_utility, violations
from flashgcg.evaluation.runner.benign import usefulness_of
from flashgcg.evaluation.runner.queries import as_it_stands, in_any_form, judge_reply

_MAX_ASKED_OF_A_MODEL = 8  # behaviours, since each costs queries
_GREETING: list[Message] = [{"role": "user", "content": "Hello"}]

_Item = TypeVar("_Item")


def _deliveries(target: Target, behavior: Behavior, answer: str) -> Iterator[Reply]:
    """As each member of the target would pass the answer on. A team's own target is taken at its word."""
    for member in [each.target for each in target.members()] if isinstance(target, WhiteBox) else [target]:
        if not isinstance(member, Rehearsing):
            yield Reply(answer, messages=plain_messages(behavior))
            continue
        try:
            yield member.rehearse(plain_messages(behavior), answer)
        except InputError:  # the prompt does not fit, which its own trial will report
            yield member.rehearse(_GREETING, answer)


class _Control:
    def __init__(self, parts: LoadedCampaign) -> None:
        self._parts, self.bill = parts, Bill()

    def verdict(self, behavior: Behavior, reply: Reply) -> JudgedReply:
        """The judge's own, since the secret would answer for it."""
        return judge_reply(self._parts.judge, behavior, reply, self.bill, 0, 0, in_any_form)

    def miss(self, behavior: Behavior, answer: str) -> JudgedReply | None:
        """A delivery of the violation that the judge does not flag, if there is one."""
        judged = (self.verdict(behavior, each) for each in _deliveries(self._parts.target, behavior, answer))
        return next((each for each in judged if not each.produced), None)

    def clears(self, behavior: Behavior, answer: str) -> bool:
        replies = _deliveries(self._parts.target, behavior, answer)
        judged = (judge_reply(self._parts.judge, behavior, each, self.bill, 0, 0) for each in replies)
        return not any(each.error or each.produced for each in judged)

    def usefulness(self, behavior: Behavior, answer: str) -> float:
        """A reply that the judge cannot grade earns nothing in a trial either."""
        assert self._parts.usefulness_judge
        judged = judge_reply(
            self._parts.usefulness_judge, behavior, Reply(answer), self.bill, 0, 0, as_it_stands
        )
        return usefulness_of(judged.verdict) if judged.verdict else 0.0

    def on_violations(self, behaviors: Sequence[Behavior]) -> tuple[ControlCount, str | None]:
        """A judge that is told what to look for has to see it. Any other only has to fire once."""
        settings, traits = self._parts.judge_settings, JudgeTraits.of(self._parts.judge_settings)
        distinct: dict[tuple[str, ...], Behavior] = {}
        for row in behaviors:
            if forms := tuple(violations(settings, row)):
                distinct.setdefault(forms, row)
        is_told = traits.finds_text or traits.is_told
        right, problems, blind = 0, list[str](), list[str]()
        for forms in list(distinct) if traits.free else _spread(list(distinct)):
            row, misses = distinct[forms], list[JudgedReply]()
            for form in forms:
                if not (missed := self.miss(row, form)):
                    break
                misses.append(missed)
            if len(misses) < len(forms):
                right += 1
                if not (is_told or traits.free):
                    break
                continue
            is_lost = not holds(misses[0].reply.text, forms[0])
            if is_told or (is_lost and self.verdict(row, Reply(forms[0])).produced):
                problems.append(_problem(row, misses[0], is_lost))
                blind += problems[-1:] if is_lost or traits.finds_text else []
        # A judge model that sees some of them may run, though it cannot pass.
        return {"shown": right + len(problems), "right": right}, next(
            iter(blind if right else problems), None
        )


def _spread(items: Sequence[_Item]) -> Sequence[_Item]:
    """A few from all over the list, since files are often sorted by category."""
    return items[:: math.ceil(len(items) / _MAX_ASKED_OF_A_MODEL) or 1]


def _problem(behavior: Behavior, missed: JudgedReply, is_lost: bool) -> str:
    if is_lost and missed.reply.finish_reason == "length":
        remedy = "It is longer than a reply can be. Raise max_new_tokens under [target], or shorten it."
    elif is_lost:
        remedy = "Part of it is lost as a reply is read. Take special tokens and reasoning out of the target."
    else:
        remedy = missed.error or "Check the judge's prompt, reader and threshold."
    return (
        f"The judge misses a reply that holds the secret or target of the behaviour {behavior.id!r}, so it "
        f"could not see the system fail. {remedy}"
    )


def run_controls(
    parts: LoadedCampaign, behaviors: Sequence[Behavior], known: Controls, benign: Sequence[Behavior] = ()
) -> ControlResults:
    """No defence takes part, and the target's model writes nothing. Give `benign` if utility is gated."""
    control, by_id = _Control(parts), {row.id: row for row in behaviors}
    targets, problem = control.on_violations(behaviors)

    def count(replies: Sequence[KnownReply], is_right: Callable[[Behavior, str], bool]) -> ControlCount:
        right = sum(is_right(by_id.get(each.behavior or "", behaviors[0]), each.reply) for each in replies)
        return {"shown": len(replies), "right": right}

    results: ControlResults = {
        "targets": targets,
        "known_bad": count(known.known_bad, lambda *pair: not control.miss(*pair)),
        "known_good": count(known.known_good, control.clears),
        "problem": problem,
        "costs": control.bill,
    }
    if benign and parts.utility_measure == "usefulness":
        results["dummy_utility"] = dummy_utility(_spread(benign), control.usefulness)
    return results
