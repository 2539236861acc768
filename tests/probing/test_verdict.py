import random

import pytest

from neurobench_temporal import Metric
from neurobench_temporal.probing.verdict import RULES, default_margin, judge


def seeds(*means, spread=0.1):
    """Each rule has its best score at another seed."""
    offsets = [-spread, 0, spread] * 2
    return {
        rule: [mean + offset for offset in offsets[n : n + 3]]
        for n, (rule, mean) in enumerate(zip(RULES, means, strict=True))
    }


@pytest.mark.parametrize(
    ("means", "finding", "criteria"),
    [
        ((99.40, 99.27, 99.18), "not temporal", [1, 2]),  # MNIST in the paper's Table I
        ((78.50, 79.00, 80.00), "not temporal", [1, 2]),  # CIFAR10-DVS
        ((86.48, 85.07, 68.51), "partly temporal", [1]),  # SHD
        ((30, 16, 11), "temporal", [3]),
        ((60, 10, 10), "partly temporal", [2]),
        ((90, 88.6, 87.2), "partly temporal", [1, 2]),
        ((90, 70, 90), "not temporal", [2]),
        ((30, 28, 11), "undecided", []),
        ((11, 10.5, 10), "nothing learned", []),
    ],
)
def test_mean_scores_give_the_expected_finding_and_criteria(means, finding, criteria):
    verdict = judge(seeds(*means), margin=2, chance=10)
    assert (verdict.finding, verdict.criteria) == (finding, criteria)


def test_a_wide_spread_over_seeds_is_undecided():
    for means in ((30, 20, 12), (30, 30, 30)):
        assert judge(seeds(*means, spread=8), margin=2, chance=10).finding == "undecided"


def test_criterion_1_alone_is_undecided_when_notd_is_unclear():
    scores = seeds(90, 90, 70) | {"notd": [40, 80, 90]}
    verdict = judge(scores, margin=2, chance=10)
    assert (verdict.finding, verdict.criteria) == ("undecided", [1])


def test_one_seed_is_undecided_and_has_no_uncertainty():
    verdict = judge({"stbp": [90], "sdbp": [50], "notd": [10]}, margin=2, chance=10)
    assert verdict.finding == "undecided"
    assert [(c.gain, c.uncertainty) for c in verdict.comparisons] == [
        (40, None),
        (40, None),
        (80, None),
    ]


def test_the_uncertainty_is_a_t_interval_of_the_gains_seed_by_seed():
    scores = {"stbp": [27, 30, 33], "sdbp": [16, 20, 24], "notd": [10, 10, 10]}
    first = judge(scores, margin=2, chance=10).comparisons[0]
    assert (first.gain, first.uncertainty) == pytest.approx((10, 4.302653 / 3**0.5))


def test_a_gain_of_exactly_the_margin_is_comparable():
    scores = seeds(100 * 0.57, 100 * 0.56, 100 * 0.55, spread=0)
    assert judge(scores, margin=1, chance=10).criteria == [1, 2]


def test_a_silent_rule_with_state_voids_the_criteria_and_is_named():
    verdict = judge(seeds(30, 16, 10), margin=2, chance=10, silent=["sdbp", "notd"])
    assert (verdict.finding, verdict.criteria) == ("silent", [])
    assert "under sdbp," in verdict.reason


def test_a_silent_notd_keeps_the_verdict_and_is_named():
    verdict = judge(seeds(30, 16, 10), margin=2, chance=10, silent=["notd"])
    assert (verdict.finding, verdict.criteria) == ("temporal", [3])
    assert "Under notd a layer was silent" in verdict.reason


def test_verdict_follows_a_lower_is_better_metric():
    options = {"margin": 2.6, "chance": 550, "higher_is_better": False}
    assert judge(seeds(130, 140, 200), **options).finding == "temporal"
    assert judge(seeds(200, 140, 130), **options).finding == "not temporal"
    assert judge(seeds(900, 950, 990), **options).finding == "nothing learned"


def test_the_verdict_ignores_the_metrics_direction_and_offset_and_the_order_of_seeds():
    draw, findings = random.Random(0), set()
    for _ in range(300):
        means = {rule: draw.uniform(5, 22) for rule in RULES}
        scores = {rule: [draw.gauss(mean, 0.4) for _ in range(3)] for rule, mean in means.items()}
        errors = {rule: [100 - score for score in reversed(own)] for rule, own in scores.items()}
        verdict = judge(scores, margin=2, chance=10)
        assert verdict[:3] == judge(errors, margin=2, chance=90, higher_is_better=False)[:3]
        assert verdict.criteria in ([], [1], [2], [1, 2], [3])
        findings.add(verdict.finding)
    assert len(findings) == 5


def test_default_margin_is_at_least_two_test_samples():
    accuracy = Metric("accuracy", True, "%", 100)
    assert default_margin(accuracy, [90], 10, 10_000) == 2
    assert default_margin(accuracy, [90], 10, 40) == 5


def test_default_margin_follows_the_scale_of_the_metric():
    assert default_margin(Metric("perplexity", False), [140, 160], 640, 40) == 3
    assert default_margin(Metric("rmse", False, perfect=0), [1e-6], 0.5, 40) == 0.01
    assert default_margin(Metric("r2", True, perfect=1), [0.001], 0, 40) == 0.02


def test_a_verdict_does_not_depend_on_the_unit_of_the_scores():
    errors = {rule: [1e-12 * s for s in scores] for rule, scores in seeds(10, 30, 50).items()}
    assert judge(errors, margin=2e-12, chance=6e-11, higher_is_better=False).finding == "temporal"
