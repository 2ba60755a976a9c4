"""The parts of the evaluation record that come from reviews, suites, cases and joint attacks."""

from typing import Any

from flashgcg.evaluation.cases import case_ids
from flashgcg.evaluation.joint_results import joint_attacks
from flashgcg.evaluation.results import Results
from flashgcg.evaluation.review.validation import validation
from flashgcg.evaluation.store import Store
from flashgcg.evaluation.suites import suite_caveats, suite_record

Json = dict[str, Any]


def with_programme(record: Json, store: Store, results: Results, judge: int, reveal: bool) -> Json:
    suite, joint = suite_record(store), joint_attacks(store, results, store.contract["gate"]["alpha"], reveal)
    caveats = suite_caveats(suite) + [
        f"The curves of {name} charge each trial the whole shared search, and its totals count that once."
        for name in joint
    ]
    return record | {
        "caveats": record["caveats"] + caveats,
        "human_validation_sample": validation(store, results, judge, "human"),
        "model_validation_sample": validation(store, results, judge, "model"),
        "regression_case_ids": case_ids(store, results, judge),
        "suite": suite,
        "joint_attacks": joint,
    }
