"""Adversarial training of a mixture as a whole."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from flashgcg.errors import InputError
from flashgcg.mixtures.attack import Attack
from flashgcg.mixtures.mixture import in_mode, member_logits


def train_adversarially(
    attack: Attack, batches: Iterable[tuple[Tensor, Tensor]], optimizer: torch.optim.Optimizer
) -> float:
    """One epoch on `attack.mixture`. Returns the mean loss.

    Each batch is attacked in eval mode. Every member then learns from that same batch in training mode, and
    the loss is the sum of their cross-entropies. The attack's seeds come from torch's global generator.
    """
    if not isinstance(attack, Attack):
        raise InputError(f"attack is a {type(attack).__name__}. Give one such as EOLPGD(mixture, eps).")
    mixture, losses = attack.mixture, []
    if not any(parameter.requires_grad for parameter in mixture.parameters()):
        raise InputError("The mixture has no parameters to train. Give members that have some.")
    with in_mode(mixture, training=True), torch.enable_grad():
        for x, y in batches:
            adversarial = replace(attack, seed=int(torch.randint(2**62, ())))(x, y)
            labels = torch.as_tensor(y, device=x.device).long()
            logits = [member_logits(mixture, index, adversarial) for index in range(len(mixture.members))]
            loss = torch.stack([cross_entropy(each, labels) for each in logits]).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    if not losses:
        raise InputError("There are no batches. Give a list or a DataLoader, which can be read every epoch.")
    return fmean(losses)
