"""Adversarial training."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from networks import ATTACKS, related_networks
from torch.nn.functional import cross_entropy

from flashgcg import InputError
from flashgcg.mixtures import EOLPGD, LatticeClimber, Mixture, train_adversarially


@pytest.mark.parametrize("kind", ATTACKS)
def test_a_step_descends_the_members_losses_on_the_attacked_batch(kind):
    mixture, x, y = related_networks()
    twin = copy.deepcopy(mixture)
    adversarial = kind(twin, 0.02, steps=2)(x, y)
    loss = sum(cross_entropy(member(adversarial), y) for member in twin.members)
    loss.backward()
    optimizer = torch.optim.SGD(mixture.eval().parameters(), lr=0.1)
    assert train_adversarially(kind(mixture, 0.02, steps=2), [(x, y)], optimizer) == pytest.approx(
        loss.item()
    )
    for after, before in zip(mixture.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(after, before - 0.1 * before.grad)
    assert not any(module.training for module in mixture.modules())
    with pytest.raises(InputError, match="no batches"):
        train_adversarially(kind(mixture, 0.02), iter([]), optimizer)
    with pytest.raises(InputError, match="no parameters"):
        train_adversarially(kind(Mixture([torch.neg]), 0.02), [(x, y)], optimizer)


def test_the_example_makes_digits_harder_to_attack():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_mixture.py"))
    plain, hardened = (
        LatticeClimber(example["trained"](EOLPGD, eps, epochs=12), 0.1, steps=10)
        .run(example["x_test"], example["y_test"])
        .error.mean()
        for eps in (0, 0.1)
    )
    assert hardened < plain - 0.1
