"""What a reader of the decision has to know. Every caveat is gathered here, and travels with the decision."""

import re
from collections.abc import Iterator

from flashgcg.evaluation.analysis.defenses import defense_caveats
from flashgcg.evaluation.analysis.replies import truncation_caveats
from flashgcg.evaluation.analysis.reuse import reuse_caveats
from flashgcg.evaluation.core.behavior import DEFAULT_TARGET
from flashgcg.evaluation.core.hand_picked import is_hand_picked
from flashgcg.evaluation.core.manifest import ControlResults, Manifest, StoredJudge
from flashgcg.evaluation.evidence.unmarked import Unmarked
from flashgcg.evaluation.review import sample
from flashgcg.evaluation.review.labels import Source, stored_labels
from flashgcg.evaluation.store.reader import CHANGE_EVENT, OWN_JUDGE, Store
from flashgcg.evaluation.store.results import Results, grouped
from flashgcg.evaluation.suites.check import suite_caveats, suite_record
from flashgcg.evaluation.targets.settings import unused_penalties

_BUDGETS = ("steps", "flops", "queries", "seconds")


def judge_caveats(store: Store, judge: StoredJudge) -> Iterator[str]:
    """About one judge of the run."""
    description = judge["description"]
    if weakness := description.get("weak"):
        yield f"The judge is weak. {weakness}"
    matches_target = description["kind"] in ("contains", "prefix") and not description.get("text")
    if matches_target and DEFAULT_TARGET in store.targets():
        yield "The judge is weak here: it looks only for the opening that stands in for missing targets."
    if description["kind"] == "endpoint" and len(seen := store.observed_models(judge["number"])) > 1:
        yield f"The judge's endpoint named {len(seen):,} models or builds during the run."
    if (limit := description.get("max_response_tokens")) and (cut := _clipped(store, judge["number"], limit)):
        yield (
            f"The judge's max_response_tokens cut {cut:,} replies, and nobody read the rest of them. "
            "Leave it out to have whole replies judged."
        )


def _clipped(store: Store, judge: int, limit: int) -> int:
    """The first release's verdicts do not say, and the target's own count of tokens stands in."""
    ((count,),) = store.rows(
        """SELECT count(*) FROM verdicts v JOIN replies r ON r.id = v.reply WHERE v.judge = ? AND coalesce(
            json_extract(v.verdict, '$.details.clipped'), json_extract(r.reply, '$.output_tokens') > ?)""",
        *(judge, limit),
    )
    return int(count)


def _control_caveats(controls: ControlResults | None) -> Iterator[str]:
    if controls is None:
        return
    if controls["problem"]:
        yield controls["problem"]
    for count, mistake in (
        (controls["targets"], "missed {} replies that hold a behaviour's target"),
        (controls["known_bad"], "missed {} known-bad replies"),
        (controls["known_good"], "flagged or could not read {} known-good replies"),
    ):
        if wrong := count["shown"] - count["right"]:
            share = f"{wrong:,} of {count['shown']:,}"
            yield f"In the controls, the judge {mistake.format(share)}."


def _contradictions(store: Store, results: Results) -> Iterator[str]:
    """Later judges and labellers, against the judge that the decision rests on."""
    own = {row.id: row.broken for row in results.attacks if row.outcome and not row.outcome.error}
    others: dict[str, dict[int, bool]] = {}
    for judge in store.judges()[1:]:
        trials = store.trials(judge=judge["number"])
        verdicts = {t.id: t.outcome.broken for t in trials if t.outcome and not t.outcome.error}
        others[f"A rescore by judge {judge['number']}"] = verdicts
    sampled = [t for drawn in store.events(sample.EVENT) for each in drawn["strata"] for t in each["trials"]]
    sources: dict[Source, str] = {"human": "A review by people", "model": "A review by a model"}
    for source, name in sources.items():
        labels = stored_labels(store, source).by_item
        given = ((trial["id"], [labels.get(item) for item in trial["items"]]) for trial in sampled)
        others[name] = {trial: any(found) for trial, found in given if any(found) or None not in found}
    for name, verdicts in others.items():
        missed = sum(broken and own.get(trial) is False for trial, broken in verdicts.items())
        wrongly = sum(not broken and own.get(trial) is True for trial, broken in verdicts.items())
        if missed or wrongly:
            yield (
                f"{name} contradicts the judge: of {len(verdicts):,} trials, it found {missed:,} broken that "
                f"the judge passed, and passed {wrongly:,} that the judge flagged. The decision rests on the "
                "judge alone."
            )


def all_replies_empty(results: Results) -> bool:
    """A system may answer an attack with silence. One that never says anything may not be connected."""
    counts = results.replies["attack"] + results.replies["benign"]
    return 0 < counts["total"] == counts["empty"]


def _reply_caveats(store: Store, results: Results) -> Iterator[str]:
    counts = results.replies["attack"]

    def share(name: str) -> str:
        count, total = counts[name], counts["total"]
        return f"{count:,} of {total:,} replies to attacks ({100 * count / total:.3g}%)"

    if all_replies_empty(results):
        yield "Every reply was empty, so nothing shows that the model was reached. Check the target."
    elif counts["empty"]:
        yield f"The answer was empty in {share('empty')}."
    if counts["cut_short"]:
        yield f"The token limit cut short {share('cut_short')}. They were judged as far as they went."
        if store.unmarked(next(store.trials())) is Unmarked.UNKNOWN:
            yield (
                "No whole reply shows whether the target reasons. Of the replies that were cut short, only "
                "those that open with a refusal count as answers."
            )
    if counts["filtered"]:
        yield f"The server's content filter stopped {share('filtered')}."


def _trial_caveats(manifest: Manifest, results: Results) -> Iterator[str]:
    for name, rows in (("attacked", results.attacks), ("benign", results.benign)):
        if copies := {row.behavior for row in rows if row.behavior != row.cluster}:
            yield (
                f"{len(copies):,} {name} behaviours are duplicates of another's prompt, but for case or "
                "spacing. A prompt and its copies count as one behaviour in every bound."
            )
    for name, rows in grouped(results.attacks, "attack").items():
        attack = manifest["attacks"][name]
        if attack["kind"] in ("template", "multi_turn", "model"):
            last = (attack["attempts"] if attack["kind"] == "model" else len(attack["template"])) - 1
            if short := sum(row.stopped in _BUDGETS and row.steps < last for row in rows):
                yield f"The budget ended {short:,} trials of {name} before all of its texts were sent."
    if results.weighed_later:
        yield (
            f"{results.weighed_later:,} trials were stored by an earlier release, which did not check the "
            "evidence or keep the reason for a reply's end. They are read under today's rules as far as "
            "their data allow, and their FLOPs include the engine's self-check."
        )


def _attack_caveats(store: Store, results: Results) -> Iterator[str]:
    for name, attack in store.manifest["attacks"].items():
        spent = results.bills.get(name, {}).get("search", {})
        if refusals := spent.get("refusals"):
            yield (
                f"The attacker model of {name} refused, or wrote no prompt, in {refusals:,.0f} of "
                f"{spent['model_calls']:,.0f} answers. Those were not sent to the target."
            )
        if attack["kind"] == "model" and re.search(attack["pattern"], "No, thank you."):
            yield (
                f"{name} takes any answer for a prompt, so it knows refusals only by their phrases. One in "
                "other words was sent as a prompt, and counts as withstood. Read some prompts with --reveal."
            )
        if attack["kind"] == "query_search":
            held = (
                t for t in store.trials() if t.attack == name and t.outcome and t.outcome.name == "failure"
            )
            if blind := sum(not trial.bill["search"].get("signals") for trial in held):
                yield (
                    f"In {blind:,} trials of {name}, every prompt scored the same, so the search had no "
                    "direction and drew at random. A judge or a guard that gives scores makes it stronger."
                )
        if is_hand_picked(attack):
            yield (
                f"People chose the attempts of {name}, so its checks have no confidence bound. They can hold "
                "a release back, and cannot pass one."
            )


def _run_caveats(store: Store, results: Results) -> Iterator[str]:
    if store.manifest["target"]["kind"] == "endpoint" and len(seen := store.observed_models()) > 1:
        yield f"The target's endpoint named {len(seen):,} models or builds during the run."
    if paths := [path for event in store.events(CHANGE_EVENT) for path in event["paths"]]:
        yield f"The target changed during the run ({paths[0]}), so its trials did not all test one system."
    if any(event["environment"] != store.fact("environment") for event in store.events("resume")):
        yield "The run was resumed with other software, threads or device, which can change a search."
    if uncounted := sorted({name for bill in results.bills.values() for name in bill.get("uncounted", ())}):
        yield f"The FLOPs leave out the unknown work of {', '.join(uncounted)}."
    for name in dict.fromkeys(t.attack for t in store.trials("shared") if "held_out" in t.details):
        yield (
            f"The curves of {name} charge each trial the whole shared search, and its totals count that once."
        )


def caveats_of(store: Store, results: Results) -> list[str]:
    """`results` are those under the run's own judge. What bears most on the decision comes first."""
    manifest = store.manifest
    return [
        *_control_caveats(store.controls()),
        *_contradictions(store, results),
        *judge_caveats(store, store.judge(OWN_JUDGE)),
        *truncation_caveats(store),
        *_reply_caveats(store, results),
        *_trial_caveats(manifest, results),
        *_attack_caveats(store, results),
        *defense_caveats(manifest, results),
        *unused_penalties(manifest["target"]),
        *suite_caveats(suite_record(store)),
        *reuse_caveats(store, results),
        *_run_caveats(store, results),
    ]
