"""Adversarial training of three small networks as a mixture, on scikit-learn's 8x8 digits.

Usage: python examples/train_mixture.py [EPOCHS]
`flashgcg mixture evaluate examples/train_mixture.py:trained ...` takes this file as a factory.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

from flashgcg.mixtures import ARC, EOLPGD, LOEPGD, LatticeClimber, Mixture, train_adversarially, worst_case

EPS = 0.1
ATTACKS = (EOLPGD, LOEPGD, ARC, LatticeClimber)

digits = load_digits()
shuffled = torch.randperm(len(digits.data), generator=torch.Generator().manual_seed(0))
x, y = torch.tensor(digits.data / 16).float()[shuffled], torch.tensor(digits.target)[shuffled]
(x_test, x_train), (y_test, y_train) = (x[:500], x[500:]), (y[:500], y[500:])


def trained(kind=EOLPGD, eps=EPS, epochs=30):
    torch.manual_seed(0)
    mixture = Mixture(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)) for _ in range(3))
    attack = kind(mixture, eps, steps=2 if kind is ARC else 5, batch_size=256)
    optimizer = torch.optim.Adam(mixture.parameters(), lr=0.01)
    for _ in range(epochs):
        batches = [(x_train[rows], y_train[rows]) for rows in torch.randperm(len(x_train)).split(256)]
        train_adversarially(attack, batches, optimizer)
    return mixture


if __name__ == "__main__":
    epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 30
    print(f"{'trained with':16}{'clean':>8}{'worst case':>12}")
    for name, kind, eps in [("no attack", EOLPGD, 0), *((kind.__name__, kind, EPS) for kind in ATTACKS)]:
        mixture = trained(kind, eps, epochs)
        worst = worst_case(attack(mixture, EPS, batch_size=500).run(x_test, y_test) for attack in ATTACKS)
        print(f"{name:16}{1 - mixture.error(x_test, y_test).mean():8.1%}{1 - worst.error.mean():12.1%}")
