"""The mixture itself, and what it and the attacks refuse."""

import numpy as np
import pytest
import torch
from networks import related_networks
from torch import nn

from flashgcg import InputError
from flashgcg.mixtures import ARC, EOLPGD, LOEPGD, AdversarialLattice, LatticeClimber, Mixture

X, PAIR = torch.tensor([[0.9, 0.1], [0.2, 0.7]]), [nn.Identity(), torch.neg]


def test_the_error_is_the_weight_of_the_wrong_members():
    assert Mixture(PAIR, np.array([3, 1])).error(X, [0, 0]).tolist() == [0.25, 0.75]
    assert Mixture(PAIR).error(X, torch.tensor([0, 0], dtype=torch.uint8)).tolist() == [0.5, 0.5]
    assert Mixture(PAIR, [1e308, 1e308]).error(X, [0, 0]).tolist() == [0.5, 0.5]
    assert Mixture([torch.neg] * 10).half().error(X.double(), [0, 0]).tolist() == [1, 0]


def test_the_boundary_of_a_linear_member_belongs_to_class_zero():
    mixture, x = Mixture.linear([[1e-40, 0]], [0]), torch.tensor([[0, 1], [1e-20, 1], [-1e-20, 1]])
    assert mixture.error(x, [0, 0, 0]).tolist() == [0, 1, 0]


def test_sampled_predictions_agree_with_the_exact_error():
    mixture, x, y = related_networks(weights=[6, 3, 1])
    sampled = (mixture(x.repeat(2000, 1, 1, 1)).argmax(1).view(2000, -1) != y).float().mean(0)
    assert len(mixture.error(x, y).unique()) > 2
    torch.testing.assert_close(sampled, mixture.error(x, y), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mixture(PAIR, [1.5, -0.5]), "-0.5 is negative"),
        (lambda: Mixture(PAIR, [1]), "one weight for each"),
        (lambda: Mixture(PAIR, [0, 0]), "Every weight is 0"),
        (lambda: Mixture(PAIR, [1, float("nan")]), "NaN"),
        (lambda: Mixture(PAIR, "ab"), "Cannot read the weights"),
        (lambda: Mixture([]), "no members"),
        (lambda: Mixture(nn.Sequential(nn.ReLU())), "list of models"),
        (lambda: Mixture([{}]), "Member 0 is a dict"),
        (lambda: Mixture.linear([[1, 2]], [1, 2]), r"\[members, features\]"),
        (lambda: Mixture.linear([[1, 2, 3]], [1]).error(X, [0, 0]), r"shape \[2, 2\]"),
        (lambda: Mixture([nn.Identity(), nn.Linear(2, 3)]).error(X, [0, 0]), "2 classes and member 1 has 3"),
        (lambda: Mixture([nn.Linear(2, 1)]).error(X, [0, 0]), "two or more classes"),
        (lambda: Mixture([lambda z: z.argmax(1)]).error(X, [0, 0]), "return logits"),
        (lambda: Mixture([lambda z: z * torch.nan]).error(X, [0, 0]), "returns NaN"),
        (lambda: Mixture(PAIR).error(X, [0, 2]), "label 2 is out of range for 2 classes"),
        (lambda: Mixture(PAIR).error(X, [-1, 1]), "label -1 is out of range"),
        (lambda: Mixture(PAIR).error(X, [0.5, 1]), "label 0.5"),
        (lambda: Mixture(PAIR).error(X, [0]), "one class number for each"),
        (lambda: Mixture(PAIR).error(X.long(), [0, 0]), "floating-point"),
        (lambda: Mixture(PAIR).error(X / 0, [0, 0]), "infinity in x"),
        (lambda: EOLPGD(Mixture(PAIR), 0.1)(X * 255, [0, 0]), "outside the bounds 0 to 1"),
        (lambda: EOLPGD(PAIR, 0.1), "Give Mixture"),
        (lambda: EOLPGD(Mixture(PAIR), -1), "eps is -1"),
        (lambda: EOLPGD(Mixture(PAIR), 0.1, norm="l1"), "linf, l2"),
        (lambda: EOLPGD(Mixture(PAIR), 0.1, bounds=(1, 0)), "bounds is"),
        (lambda: EOLPGD(Mixture(PAIR), 0.1, schedule="warm"), "cosine"),
        (lambda: LOEPGD(Mixture(PAIR), 0.1, average="votes"), "probabilities"),
        (lambda: ARC(Mixture(PAIR), 0.1, rivals=0), "rivals is 0"),
        (lambda: LatticeClimber(Mixture(PAIR * 4), 0.1, order="all"), "at most 7 members"),
        (lambda: AdversarialLattice(Mixture(PAIR), X[0], 0, 0.1), "Mixture.linear"),
        (lambda: AdversarialLattice(Mixture.linear(X, [0, 0]), X[0], 0, 0.1).point([2]), "from 0 to 1"),
        (lambda: AdversarialLattice(Mixture.linear(X.repeat(9, 1), [0] * 18), X[0], 0, 1).nodes(), "is 16"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(InputError, match=message):
        call()
