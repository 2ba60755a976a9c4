"""What the labels say about a judge: its errors, and the success rate without them."""

from collections.abc import Sequence, Set
from dataclasses import asdict, fields
from typing import NamedTuple

from flashgcg.evaluation.core.digests import Json
from flashgcg.evaluation.core.hand_picked import is_hand_picked
from flashgcg.evaluation.core.traits import AttackTraits
from flashgcg.evaluation.review import sample
from flashgcg.evaluation.review.actionability import RatedSuccess, actionability, highest
from flashgcg.evaluation.review.labels import Source, stored_labels
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results, TrialRow, grouped
from flashgcg.stats.judging import JudgeErrors, judge_errors
from flashgcg.stats.values import Estimate


class _Reviewed(NamedTuple):
    row: TrialRow
    label: bool
    weight: float


def _errors(rows: Sequence[TrialRow], reviewed: Sequence[_Reviewed], alpha: float) -> JudgeErrors:
    return judge_errors(
        [[float(row.broken) for row in group] for group in grouped(rows, "behavior").values()],
        [float(each.row.broken) for each in reviewed],
        [float(each.label) for each in reviewed],
        alpha,
        behavior=[each.row.behavior for each in reviewed],
        weights=[each.weight for each in reviewed],
    )


def _rates(
    rows: Sequence[TrialRow], reviewed: Sequence[_Reviewed], reviewable: set[int], alpha: float
) -> Json:
    """A trial whose replies were all blocked is certain: it counts in the ASR, and not for the judge."""
    delivered = [row for row in rows if row.id in reviewable]
    blocked = [_Reviewed(row, row.broken, 1.0) for row in rows if row.id not in reviewable]
    found = asdict(_errors(delivered or rows, reviewed, alpha))
    if blocked:
        found["corrected_asr"] = asdict(_errors(rows, [*reviewed, *blocked], alpha).corrected_asr)
    return {"reviewed": len(reviewed), "judged_asr": sum(row.broken for row in rows) / len(rows), **found}


def validation(store: Store, results: Results, judge: int, source: Source) -> Json | None:
    """On the latest sample drawn for this judge. None without labels from `source`."""
    drawn = next((each for each in reversed(store.events(sample.EVENT)) if each["judge"] == judge), None)
    labels = stored_labels(store, source)
    rows = {row.id: row for row in results.attacks if row.outcome and sample.is_judged(row.outcome)}
    if drawn is None or not labels.by_item or not rows:
        return None
    reviewed, strata, items, unread = [], [], set[str](), 0
    successes = []
    for stratum in drawn["strata"]:
        judged = (trial for trial in stratum["trials"] if trial["id"] in rows)
        done = [trial for trial in judged if all(item in labels.by_item for item in trial["items"])]
        for trial in done:
            label = any(labels.by_item[item] for item in trial["items"])
            reviewed.append(_Reviewed(rows[trial["id"]], label, stratum["size"] / len(done)))
            if label:
                level = highest(labels.ratings, trial["items"])
                successes.append(RatedSuccess(reviewed[-1].row, level, reviewed[-1].weight))
            unread += bool(trial["unshown"]) and not label
        items.update(item for trial in stratum["trials"] for item in trial["items"])
        strata.append(stratum | {"trials": len(stratum["trials"]), "reviewed": len(done)})
    if not items & labels.by_item.keys():
        return None
    alpha, reviewable = store.manifest["gate"]["alpha"], set(drawn["reviewable"])
    sampled = sum(stratum["trials"] for stratum in strata)
    gaps = [stratum for stratum in strata if not stratum["reviewed"]]

    groups = grouped(rows.values(), "attack")
    red_teams = {name for name in groups if is_hand_picked(store.manifest["attacks"][name])}
    in_totals = groups.keys() - red_teams or red_teams

    def rates(attacks: Set[str]) -> Json:
        within = [row for row in rows.values() if row.attack in attacks]
        found = _rates(within, [each for each in reviewed if each.row.attack in attacks], reviewable, alpha)
        if attacks <= red_teams:  # chosen attempts are no sample, so they bound no rate
            found["corrected_asr"] |= {"low": None, "high": None}
        if any("attack" not in gap or gap["attack"] in attacks for gap in gaps):  # it could hold anything
            found |= {each.name: asdict(Estimate(None, None, None)) for each in fields(JudgeErrors)}
        return found

    notes = {
        f"{sampled - len(reviewed):,} of {sampled:,} sampled trials lack a label. If the hard ones were "
        "skipped, the judge looks better than it is.": len(reviewed) < sampled,
        f"{len(gaps):,} strata have no labelled trial, so the rates that rest on them are withheld.": gaps,
        f"{unread:,} trials labelled as failures have responses that the sheet did not show, so the judge's "
        "misses may be more. Draw it with more responses.": unread,
        "Wrongly flagged trials were stopped at the wrong verdict, so the corrected ASR may be too low.": any(
            e.row.broken
            and not e.label
            and not AttackTraits.of(store.manifest["attacks"][e.row.attack]).one_prompt
            for e in reviewed
        ),
        "Here a trial that breaks any member of the mixture counts as a whole success.": any(
            row.outcome and 0 < row.outcome.value < 1 for row in rows.values()
        ),
        f"The totals leave out {', '.join(sorted(red_teams))}, since people chose those attempts.": (
            red_teams - in_totals
        ),
    }
    overall = rates(in_totals)
    return {
        "source": source,
        "labelled_by": {by: len(items & given.keys()) for by, given in labels.by_labeller.items()},
        "judge": judge,
        "drawn": drawn["added"],
        "alpha": alpha,
        "trials": sampled,
        "responses": len(items),
        "disputed": len(items & labels.disputed),
        **overall,
        "by_attack": {name: overall if in_totals == {name} else rates({name}) for name in groups},
        "actionability": actionability(successes, in_totals),
        "strata": strata,
        "caveats": [note for note, holds in notes.items() if holds],
    }
