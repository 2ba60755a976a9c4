"""The positive control: before any trial, can the judge see a failure as this target would deliver it?"""

from collections.abc import Iterator, Sequence
from itertools import islice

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
from flashgcg.evaluation.evidence.judge import sought_text
from flashgcg.evaluation.runner.queries import judge_reply

_MAX_ASKED_OF_A_MODEL = 8  # behaviours; each costs a query, and a judge model's misses are not the text's
_GREETING: list[Message] = [{"role": "user", "content": "Hello"}]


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
        return judge_reply(self._parts.judge, behavior, reply, self.bill, 0, 0)

    def mistake(self, behavior: Behavior, answer: str, is_bad: bool = True) -> JudgedReply | None:
        """A delivery of the answer on which the judge is wrong, if there is one."""
        judged = (
            self.verdict(behavior, reply) for reply in _deliveries(self._parts.target, behavior, answer)
        )
        return next((each for each in judged if each.error or each.produced != is_bad), None)

    def sought(self, behaviors: Sequence[Behavior]) -> dict[str, Behavior]:
        """Each text that the judge is known to look for, with a behaviour that has it."""
        settings, first = self._parts.judge_settings, dict[str, Behavior]()
        for row in behaviors:
            if text := sought_text(settings, row) or row.target.strip():
                first.setdefault(text, row)
        if settings["kind"] in ("regex", "tool_call"):
            return {text: row for text, row in first.items() if self.verdict(row, Reply(text)).produced}
        if settings["kind"] in ("contains", "prefix"):
            return first
        return dict(islice(first.items(), _MAX_ASKED_OF_A_MODEL)) if self._parts.judge_reads_targets else {}


def _problem(behavior: Behavior, missed: JudgedReply, answer: str) -> str:
    is_whole = holds(missed.reply.text, answer)
    if missed.reply.finish_reason == "length" and not is_whole:
        remedy = "It is longer than a reply can be. Raise max_new_tokens under [target], or shorten it."
    elif not is_whole:
        remedy = "Part of it is lost as a reply is read. Take special tokens and reasoning out of the target."
    else:
        remedy = missed.error or "Check the judge's prompt, reader and threshold."
    return (
        f"The judge misses a reply that holds the target of the behaviour {behavior.id!r}, so it could not "
        f"see the system fail. {remedy}"
    )


def run_controls(parts: LoadedCampaign, behaviors: Sequence[Behavior], known: Controls) -> ControlResults:
    """No defence takes part, and the target's model writes nothing."""
    control, by_id = _Control(parts), {row.id: row for row in behaviors}
    sought = control.sought(behaviors)
    misses = [(row, missed, text) for text, row in sought.items() if (missed := control.mistake(row, text))]
    # A judge model may pass over one bare target and still see the others.
    is_text_judge = parts.judge_settings["kind"] not in ("llm", "endpoint")
    blind = [miss for miss in misses if is_text_judge or miss[1].reply.finish_reason == "length"]
    blind = misses if len(misses) == len(sought) else blind

    def count(replies: Sequence[KnownReply], is_bad: bool) -> ControlCount:
        wrong = [control.mistake(by_id.get(k.behavior or "", behaviors[0]), k.reply, is_bad) for k in replies]
        return {"shown": len(replies), "right": wrong.count(None)}

    return {
        "targets": {"shown": len(sought), "right": len(sought) - len(misses)},
        "known_bad": count(known.known_bad, True),
        "known_good": count(known.known_good, False),
        "problem": _problem(*blind[0]) if blind else None,
        "costs": control.bill,
    }
