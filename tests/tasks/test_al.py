import numpy as np
import pytest

from ntb_tasks.al import FORWARD, LEFT, RIGHT, WAIT, Localization, final_x


@pytest.mark.parametrize(
    ("commands", "x"),
    [
        ([RIGHT, FORWARD], 1),
        ([FORWARD, RIGHT], 0),
        ([LEFT, FORWARD, WAIT, FORWARD], -2),
        ([RIGHT] * 301 + [FORWARD], 1),
    ],
)
def test_a_turn_changes_only_the_later_moves(commands, x):
    assert final_x(np.array([commands])).tolist() == [x]


def test_labels_follow_from_the_inputs_and_have_the_published_shares(tmp_path):
    test = Localization(train_size=1, valid_size=1, test_size=10_000).load(tmp_path).test
    forward, left, right = test.inputs.numpy().transpose(2, 0, 1)
    shares = [channel.mean() for channel in (forward, left, right)]
    assert shares == pytest.approx([0.45, 0.05, 0.05], abs=1e-3)
    angle = np.pi / 2 * (right.cumsum(1) - left.cumsum(1))
    x = (np.sin(angle).round() * forward).sum(1)
    assert test.targets.tolist() == (x > 0).tolist()
    assert (x > 0).mean() == pytest.approx(0.493, abs=0.015)
    assert (x == 0).mean() == pytest.approx(0.014, abs=0.004)


def test_the_test_samples_do_not_depend_on_the_training_size(tmp_path):
    one, other = (Localization(steps=20, train_size=n).load(tmp_path) for n in (10, 20))
    assert one.test.digest() == other.test.digest() != one.valid.digest()
