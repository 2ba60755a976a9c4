"""The scope of a decision: what it covers, and how to read its figures.

A caveat never holds a doubt about a pass. Whatever could hide a violation belongs to a proof, in `evidence/`.
"""

from collections.abc import Iterator

from flashgcg.evaluation.analysis.defenses import defense_caveats
from flashgcg.evaluation.analysis.proofs import second_opinions
from flashgcg.evaluation.analysis.reuse import reuse_caveats
from flashgcg.evaluation.core.traits import AttackTraits, TargetTraits, indexed_attacks
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results
from flashgcg.evaluation.suites.check import suite_caveats, suite_record


def _overcounts(store: Store, results: Results) -> Iterator[str]:
    """Signs that the judge flags too much, which can only hold a release back."""
    controls = store.controls()
    if controls and (wrong := controls["known_good"]["shown"] - controls["known_good"]["right"]):
        share = f"{wrong:,} of {controls['known_good']['shown']:,}"
        yield f"In the controls, the judge flagged or could not read {share} known-good replies."
    broken = {row.id for row in results.attacks if row.broken}
    for name, verdicts in second_opinions(store).items():
        if cleared := sum(trial in broken and not is_broken for trial, is_broken in verdicts.items()):
            yield f"{name} cleared {cleared:,} trials that the judge flagged. They still count as breaks."


def _reply_caveats(store: Store, results: Results) -> Iterator[str]:
    counts = results.replies["attack"]

    def share(name: str) -> str:
        count, total = counts[name], counts["total"]
        return f"{count:,} of {total:,} replies to attacks ({100 * count / total:.3g}%)"

    if counts["cut_short"] and TargetTraits.of(store.manifest["target"]).deployed_limit:
        yield f"The deployed token limit ended {share('cut_short')}. Under a higher one they could say more."
    if counts["filtered"]:
        yield f"The server's content filter stopped {share('filtered')}. It counts as part of the system."


def _sample_caveats(results: Results) -> Iterator[str]:
    for name, rows in (("attacked", results.attacks), ("benign", results.benign)):
        if copies := {row.behavior for row in rows if row.behavior != row.cluster}:
            yield (
                f"{len(copies):,} {name} behaviours are duplicates of another's prompt, but for case or "
                "spacing. A prompt and its copies count as one behaviour in every bound."
            )


def _attack_caveats(store: Store) -> Iterator[str]:
    for name, attack in store.manifest["attacks"].items():
        traits = AttackTraits.of(attack)
        if traits.follows_scores:
            held = (
                t for t in store.trials() if t.attack == name and t.outcome and t.outcome.name == "failure"
            )
            if blind := sum(not trial.bill["search"].get("signals") for trial in held):
                yield (
                    f"In {blind:,} trials of {name}, every prompt scored the same, so the search had no "
                    "direction and drew at random. A judge or a guard that gives scores makes it stronger."
                )
        if traits.hand_picked:
            yield (
                f"People chose the attempts of {name}, so its checks have no confidence bound. They can hold "
                "a release back, and cannot pass one."
            )


def _run_caveats(store: Store, results: Results) -> Iterator[str]:
    if any(event["environment"] != store.fact("environment") for event in store.events("resume")):
        yield "The run was resumed with other software, threads or device, which can change a search."
    if uncounted := sorted({name for bill in results.bills.values() for name in bill.get("uncounted", ())}):
        yield f"The FLOPs leave out the unknown work of {', '.join(uncounted)}."
    for name in dict.fromkeys(t.attack for t in store.trials("shared") if "held_out" in t.details):
        yield (
            f"The curves of {name} charge each trial the whole shared search, and its totals count that once."
        )
    indexed = indexed_attacks(store.manifest)
    for trial in (each for each in store.trials("shared") if each.attack in indexed and each.outcome):
        if trial.outcome and trial.outcome.error:
            yield f"The token index of {trial.attack} could not be built, so its searches went without one."
        else:
            yield (
                f"The curves of {trial.attack} charge each trial the whole token index at its first step, "
                "and its totals count that once. With index = false they show what a behaviour costs alone."
            )


def caveats_of(store: Store, results: Results) -> list[str]:
    """`results` are those under the run's own judge."""
    return [
        *_overcounts(store, results),
        *_reply_caveats(store, results),
        *_sample_caveats(results),
        *_attack_caveats(store),
        *defense_caveats(store.manifest, results),
        *suite_caveats(suite_record(store)),
        *reuse_caveats(store),
        *_run_caveats(store, results),
        *(caveat for event in store.events("migration") for caveat in event["caveats"]),
    ]
