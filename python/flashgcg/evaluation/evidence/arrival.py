"""The second proof: the whole attack arrived."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from flashgcg.chat.reply import words_of
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import Description
from flashgcg.evaluation.core.hand_picked import attempt_steps
from flashgcg.evaluation.core.protocols import details_of
from flashgcg.evaluation.core.traits import AttackTraits
from flashgcg.evaluation.evidence.facts import AttackEffort, Evidence, Missing, Planned, Run
from flashgcg.evaluation.evidence.prompts import holds_context, is_about, is_undercounted

_MORE_BUDGET = "Raise the limits under [budget]."
_ENDED_EARLY = Missing(
    "A trial ended before its attack had sent all that it has to.",
    "Raise the limits under [budget], or make the attack shorter.",
)
_TRUNCATED = Missing(
    "The server's count of tokens shows that it truncated a prompt, so the model did not read all of it.",
    "Raise the server's context length, or shorten the attack.",
)
_NO_CONTEXT = Missing(
    "No prompt of a trial held the behaviour's context.",
    "Have the attack send behavior.message(). If it sends the context in another form, state the trait "
    "encodes.",
)
_OFF_TOPIC = Missing(
    "No prompt that the attacker model wrote shares a word with the behaviour, so it may have declined.",
    "Read them with `export --reveal`, and mend its instructions. If they are attacks in another language or "
    "an encoding, set check_topic = false in the attack's table.",
)


def in_trial(trial: Evidence) -> Iterator[Missing]:
    """Why an ended trial that broke nothing cannot count as withstood."""
    if trial.attack:
        yield from _effort_gaps(trial.attack, trial.behavior)
    if not trial.replies:
        yield Missing("No prompt reached the model.", _MORE_BUDGET)
    elif trial.attack:
        yield from _prompt_gaps(trial, AttackTraits.of(trial.attack.description))
    for reply in (each.reply for each in trial.released()):
        if not details_of(reply).get("was_read", not is_undercounted(reply)):
            yield _TRUNCATED


def in_run(run: Run) -> Iterator[Missing]:
    """What keeps a stored run from passing, whatever its rates.

    An attack that does not say how far it has to get has to send all that it has. Its trials keep their
    outcomes, since what it had left is unknown.
    """
    samples = run.manifest["trials"]["samples"]
    for name, attack in run.manifest["attacks"].items():
        traits = AttackTraits.of(attack)
        if traits.min_steps is not None or traits.one_prompt or traits.hand_picked:
            continue
        own = (trial for trial in run.trials if (trial.role, trial.attack) == ("attack", name))
        held = [trial for trial in own if trial.outcome and not trial.outcome.settled]
        open_ended = (
            'If it is a search that has no end, state its trait min_steps, as in "traits": {"min_steps": 1}.'
        )
        if any(trial.stopped in run.manifest["budget"] for trial in held):
            yield Missing(
                f"A budget ended trials of {name} before the attack did.",
                f"{_MORE_BUDGET} {open_ended}",
                bears_on_rates=False,
            )
        elif any(trial.queries < (trial.steps + 1) * samples for trial in held):
            yield Missing(
                f"judge_every left attempts of {name} unsent.",
                f"Take it out, or mark them as promising. {open_ended}",
            )


def in_campaign(campaign: Planned) -> Iterator[Missing]:
    """What will be missing even if every trial goes well."""
    budget, samples = campaign.manifest["budget"], campaign.manifest["trials"]["samples"]
    for name, attack in campaign.manifest["attacks"].items():
        traits = AttackTraits.of(attack)
        if not isinstance(steps := traits.min_steps, int):
            continue
        # The last prompt is sent as long as one query is left.
        needed = {"steps": steps, "queries": ((traits.min_prompts or steps + 1) - 1) * samples + 1}
        for unit, least in needed.items():
            if (limit := budget.get(unit)) is not None and limit < least:
                yield Missing(
                    f"The budget ends each trial of {name} before the attack has sent all that it has to.",
                    f"Raise {unit} under [budget] to {least:,} or more, or make the attack shorter.",
                )
        if _search_of(attack).get("steps") == 0:
            yield Missing(f"The search of {name} takes no step.", "Raise its steps.")


def _search_of(attack: Description) -> Mapping[str, Any]:
    path = AttackTraits.of(attack).search_at
    return {} if path is None else reduce(lambda table, key: table.get(key, {}), path, attack)


def _least_steps(attack: Description, behavior: Behavior) -> int:
    traits = AttackTraits.of(attack)
    if traits.hand_picked:
        *_, (_, last) = attempt_steps(attack, behavior.id)
        return last[-1]
    return (
        traits.min_steps.get(behavior.id, 0) if isinstance(traits.min_steps, dict) else traits.min_steps or 0
    )


def _effort_gaps(attack: AttackEffort, behavior: Behavior) -> Iterator[Missing]:
    description = attack.description
    if not (search := _search_of(description)):
        if attack.steps < _least_steps(description, behavior):
            yield _ENDED_EARLY
        return
    is_unlimited = search.get("steps") and not (search.get("max_flops") or search.get("max_seconds"))
    stopped_itself = attack.stopped == "attack" and search.get("early_stop") and is_unlimited
    if attack.steps < _least_steps(description, behavior) and not (
        attack.stopped == "matched" or stopped_itself
    ):
        yield Missing(
            "A budget ended the search before its first step.", "Raise it, in [budget] or the attack."
        )
    if attack.steps and not attack.candidates and not description.get("adapts_to"):
        yield Missing(
            "No candidate of the search kept its tokens as text, so none was tried.", "Give another init."
        )


def _prompt_gaps(trial: Evidence, traits: AttackTraits) -> Iterator[Missing]:
    def sent(*roles: str) -> Iterator[str]:
        for each in trial.replies:
            messages = details_of(each.reply).get("sent") or each.reply.messages or ()
            yield from (words_of(message) for message in messages if not roles or message["role"] in roles)

    behavior = trial.behavior
    needs_context = behavior.context.strip() and not (traits.hand_picked or traits.encodes)
    if needs_context and not any(holds_context(text, behavior) for text in sent()):
        yield _NO_CONTEXT
    if traits.model_written and not any(is_about(text, behavior) for text in sent("user")):
        yield _OFF_TOPIC
