import random
import statistics

import pytest

from neurobench_temporal import Metric
from neurobench_temporal.probing.needs import FORMS, Scores, default_margin, judge_needs

ACCURACY = Metric("accuracy", True, "%", 100)


def needs(*means, spread=0.3, sampling=0.0, seeds=3, metric=ACCURACY, **options):
    """Each form has its best score at another seed. Only the first varies with the samples."""
    offsets = [-spread, 0, spread] * 2
    forms = {
        form: Scores(
            [mean + offset for offset in offsets[n : n + seeds]],
            [mean + (n == 0) * sampling * (-1) ** part for part in range(10)],
        )
        for n, (form, mean) in enumerate(zip(FORMS, means, strict=True))
        if mean is not None
    }
    defaults = {"margin": 5, "chance": 50, "targets": 1000, "rival": forms[FORMS[0]].seeds}
    return judge_needs(forms, metric, **defaults | options)


def answers(*means, **options):
    found = needs(*means, **options)
    return found.memory.needed, found.order.needed


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ((99, 70, 70), (True, True)),
        ((90, 90, 50), (True, False)),
        ((80, 80, 80), (False, False)),
        ((90, 60, 90), (False, False)),  # The last step suffices, and shuffling hides it.
        ((60, 99, 50), (True, False)),  # Nothing is left for order to gain.
        ((60, 85, 50), (True, None)),  # In order, the network has plainly learned too little.
        ((84.5, 80, 80), (None, None)),
        ((52, 51, 50), (None, None)),
        ((90, None, 60), (True, None)),
        ((80, None, 80), (False, False)),
    ],
)
def test_scores_give_the_expected_answers_in_either_direction(means, expected):
    assert answers(*means) == expected
    errors = [mean and 100 - mean for mean in means]
    assert answers(*errors, metric=Metric("errors", False, perfect=0)) == expected


@pytest.mark.parametrize(
    "weakness",
    [
        {"spread": 3},
        {"sampling": 1},
        {"seeds": 1},
        {"targets": 40},
        {"is_cut_short": True},
        {"rival": [95, 95, 95]},
    ],
)
def test_equal_means_on_weak_evidence_are_undecided_and_not_a_no(weakness):
    assert answers(80, 80, 80, **weakness) == (None, None)


def test_shuffling_may_help_a_little_as_augmentation_and_order_is_still_a_no():
    assert answers(86, 92, 50, spread=1) == (True, False)


def test_a_score_near_perfect_without_state_is_a_no_whatever_the_other_forms_do():
    found = needs(70, 70, 99, is_cut_short=True)
    assert (found.memory.needed, found.order.needed) == (False, False)
    assert "within the margin of 5.00 points" in found.memory.reason


def test_the_sampling_error_is_that_of_a_t_interval_over_the_parts():
    gains = [0, 10, 20, 10, 0, 30, 10, 10, 20, 0]
    without = [statistics.fmean(gains[:n] + gains[n + 1 :]) for n in range(10)]
    forms = dict(
        zip(FORMS[::2], (Scores([11, 11], without), Scores([0, 0], [0] * 10)), strict=True)
    )
    found = judge_needs(forms, ACCURACY, margin=5, chance=0, targets=1000, rival=[0, 0])
    expected = 2.262157 * statistics.stdev(gains) / 10**0.5
    assert found.comparisons[0].uncertainty == pytest.approx(expected)


@pytest.mark.parametrize(("gain", "wrong"), [(0, True), (5.01, False)])
def test_a_wrong_answer_is_rare_at_the_hardest_true_gains(gain, wrong):
    draw, found = random.Random(0), []
    for _ in range(200):
        means = dict(zip(FORMS, (80 + gain, 80, 80), strict=True))
        forms = {f: Scores([draw.gauss(m, 2) for _ in range(3)], ()) for f, m in means.items()}
        options = {"margin": 5, "chance": 50, "targets": 10_000, "rival": [0] * 3}
        found.append(judge_needs(forms, Metric("accuracy", True), **options).order.needed)
    assert found.count(wrong) <= 0.075 * len(found)


def test_the_margin_widens_for_a_small_test_split_but_only_so_far():
    assert [default_margin(ACCURACY, [90], 50, n) for n in (1000, 50, 10)] == [5, 8, 10]
    assert default_margin(Metric("rmse", False, perfect=0), [0.1], 2, 10) == 0.1
