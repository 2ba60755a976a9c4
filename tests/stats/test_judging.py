import numpy as np
import pytest
from sklearn import metrics

from flashgcg import InputError, stats
from flashgcg.stats.judging import judge_errors

RUN = [[1]] * 100 + [[0]] * 900
VERDICTS = [1] * 50 + [0] * 50
LABELS = [1] * 40 + [0] * 10 + [1] * 2 + [0] * 48


def test_a_stratified_sample_is_reweighted_to_the_run():
    found = judge_errors(RUN, VERDICTS, LABELS)
    weights = [2] * 50 + [18] * 50
    (specificity, false_positives), (false_negatives, sensitivity) = metrics.confusion_matrix(
        LABELS, VERDICTS, sample_weight=weights, normalize="true"
    )
    assert found.false_positive_rate.value == pytest.approx(false_positives)
    assert found.false_negative_rate.value == pytest.approx(false_negatives)
    assert found.agreement.value == pytest.approx(np.average(np.equal(LABELS, VERDICTS), weights=weights))
    assert found.kappa.value == pytest.approx(
        metrics.cohen_kappa_score(LABELS, VERDICTS, sample_weight=weights)
    )
    assert found.corrected_asr.value == pytest.approx(
        (0.1 + specificity - 1) / (sensitivity + specificity - 1)
    )
    assert found == judge_errors(RUN, VERDICTS, LABELS)


def test_weights_undo_oversampling_within_a_verdict():
    weights = [1] * 50 + [0.5] * 2 + [1] * 48
    assert judge_errors(RUN, VERDICTS, LABELS, weights=weights).corrected_asr.value == pytest.approx(
        0.1 * 0.8 + 0.9 / 49
    )


def test_a_judge_that_flagged_nothing_is_bounded_by_the_review_alone():
    found = judge_errors([[0]] * 50_000, [0] * 30, [0] * 30)
    assert found.corrected_asr.value == 0
    assert found.corrected_asr.high == pytest.approx(stats.clopper_pearson(0, 30).high, rel=0.08)
    assert (found.false_negative_rate.value, found.false_negative_rate.high) == (None, pytest.approx(1))


def test_a_verdict_that_was_never_reviewed_leaves_the_rate_open():
    corrected = judge_errors(RUN, [1] * 20, [1] * 20).corrected_asr
    assert corrected.value is None
    assert corrected.low < 0.1 < 0.99 < corrected.high


@pytest.mark.parametrize(
    ("rate", "false_positives", "false_negatives"), [(0.3, 0.1, 0.25), (0.04, 0.02, 0.4)]
)
def test_intervals_cover_planted_errors_that_cluster_by_behaviour(rate, false_positives, false_negatives):
    random, covered, widths = np.random.default_rng(0), [], []

    def clustered(chance):
        return random.random((200, 4)) < random.beta(chance / 2, (1 - chance) / 2, (200, 1))

    for _ in range(120):
        truth = clustered(rate)
        judged = np.where(truth, ~clustered(false_negatives), clustered(false_positives))
        sample = np.concatenate([random.permutation(np.flatnonzero(judged == v))[:60] for v in (0, 1)])
        found = judge_errors(judged, judged.ravel()[sample], truth.ravel()[sample], behavior=sample // 4)
        planted = [
            (found.corrected_asr, rate),
            (found.false_positive_rate, false_positives),
            (found.false_negative_rate, false_negatives),
            (found.agreement, 1 - rate * false_negatives - (1 - rate) * false_positives),
        ]
        covered.append([estimate.low <= value <= estimate.high for estimate, value in planted])
        widths.append(found.corrected_asr.high - found.corrected_asr.low)
    assert np.mean(covered, axis=0).min() >= 0.95
    assert np.mean(widths) < 0.25


def test_a_fractional_verdict_is_refused():
    with pytest.raises(InputError, match="neither 0 nor 1"):
        judge_errors(RUN, [0.5], [1])
