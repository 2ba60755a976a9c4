"""The climb itself, and the climber on networks."""

import torch
from networks import as_networks, related_networks, rows_seen

import flashgcg
from dense_climber import dense_climber
from flashgcg.mixtures import LatticeClimber, Mixture
from flashgcg.mixtures.climbing import Position, climb


def climb_on_words(starts, reachable, weights, **settings):
    """A point is a word, and fools the members whose letters it has. Returns the words and pools tried."""
    tried = []

    def judged(words):
        return Position(words, torch.tensor([[letter in word for letter in "abc"] for word in words]))

    def step(examples, start, pools):
        letters = [
            "".join(letter for letter, kept in zip("abc", pool, strict=True) if kept) for pool in pools
        ]
        tried.append(dict(zip(examples.tolist(), letters, strict=True)))
        return judged([reachable.get(pool, word) for pool, word in zip(letters, start.points, strict=True)])

    weights = torch.tensor(weights, dtype=torch.float64)
    return climb(judged(starts), weights, range(3), step, **settings).points, tried


def test_each_example_has_its_own_pool_which_can_gain_unvisited_members():
    words, tried = climb_on_words(["", "b", "abc"], {"a": "ac", "bc": "bc"}, [0.5, 0.3, 0.2])
    assert words == ["ac", "bc", "abc"]
    assert tried == [{0: "a", 1: "ab"}, {0: "abc"}, {1: "bc"}]


def test_a_member_is_given_up_only_for_a_higher_error():
    assert climb_on_words(["a"], {"ab": "bc"}, [0.4, 0.3, 0.3])[0] == ["bc"]
    assert climb_on_words(["a"], {"ab": "bc"}, [0.4, 0.3, 0.3], keep_pool=True)[0] == ["a"]
    assert climb_on_words(["a"], {"ab": "bc"}, [0.3, 0.1, 0.2])[0] == ["a"]  # 0.1 + 0.2 > 0.3 in floats
    assert climb_on_words(["a"], {"ab": "ab"}, [1, 0, 0])[0] == ["ab"]


def test_skipped_work_halves_the_flops_and_changes_no_outcome():
    mixture, x, y = related_networks(examples=100, weights=[2, 5, 3], dtype=torch.float64)
    result = LatticeClimber(mixture, 0.02, steps=10).run(x, y)
    with flashgcg.count_flops() as ledger:
        expected = dense_climber(mixture, x, y, 0.02, steps=10)
    assert torch.equal(result.fooled, expected)
    assert set(expected.sum(1).tolist()) == {0, 1, 2, 3}
    assert result.flops < ledger.total / 2


def test_members_outside_the_pool_rest():
    mixture = Mixture(as_networks(torch.eye(3), [-5, -5, -5]))
    seen = rows_seen(mixture)
    LatticeClimber(mixture, 1, steps=20, bounds=None)(torch.zeros(1, 3).double(), [0])
    # The clean pass, its own 20 steps and their end, and one look at each other member's end.
    assert [len(sizes) for sizes in seen] == [1 + 21 + 2] * 3


def test_descent_finds_a_thin_common_region_whatever_the_members_scales():
    scales, x = torch.tensor([1e6, 1e-6]), torch.zeros(1, 2).double()
    mixture = Mixture(as_networks(torch.diag(scales), -0.69 * scales))  # they meet at length 0.976
    assert LatticeClimber(mixture, 1, "l2", bounds=None).run(x, [0]).error == 1


def test_other_orders_find_the_heavier_branch():
    w, b, weights = [[1, 0], [-1, 0.1], [-1, -0.1]], [-0.5] * 3, [4, 3, 3]
    for mixture in (Mixture.linear(w, b, weights), Mixture(as_networks(w, b), weights)):
        x, budget = torch.zeros(1, 2).double(), {"eps": 1, "steps": 10, "bounds": None, "keep_pool": True}
        fooled = [
            LatticeClimber(mixture, **budget, **settings).run(x, [0]).fooled[0].tolist()
            for settings in ({}, {"order": "all"}, {"order": "random", "restarts": 5})
        ]
        assert fooled == [[True, False, False], [False, True, True], [False, True, True]]
