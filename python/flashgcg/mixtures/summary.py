"""Choosing attacks by name, and their results as plain values and files."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flashgcg.io.arrays import write_arrays
from flashgcg.mixtures import ARC, EOLPGD, LOEPGD, AttackResult, LatticeClimber, Mixture
from flashgcg.mixtures.attack import Attack
from flashgcg.stats import lower_bound, upper_bound

ATTACKS: dict[str, type[Attack]] = {
    "eol-pgd": EOLPGD,
    "loe-pgd": LOEPGD,
    "arc": ARC,
    "lattice-climber": LatticeClimber,
}


def make_attack(name: str, mixture: Mixture, **settings: Any) -> Attack:
    """Leaves out the settings that are None or belong to other attacks. `bounds=None` is a value."""
    known = {field.name for field in fields(ATTACKS[name])}
    given = {key: value for key, value in settings.items() if value is not None or key == "bounds"}
    return ATTACKS[name](mixture, **{key: value for key, value in given.items() if key in known})


def accuracy(error: Tensor, alpha: float) -> dict[str, float]:
    """The mean expected accuracy, with a two-sided interval at confidence 1 - alpha."""
    values = 1 - error.cpu().double()
    outcomes = values[:, None].tolist()
    return {
        "accuracy": values.mean().item(),
        "low": lower_bound(outcomes, alpha / 2),
        "high": upper_bound(outcomes, alpha / 2),
    }


def summarize(result: AttackResult, alpha: float) -> dict[str, Any]:
    """An attack's accuracy and cost."""
    cost = {"seconds": result.seconds, "flops": result.flops, "uncounted": list(result.uncounted)}
    return {**accuracy(result.error, alpha), **cost}


def settings_of(attack: Attack) -> dict[str, Any]:
    """The settings that are the attack's own, without the mixture and the budget."""
    shared = ("mixture", "eps", "norm", "bounds")
    return {field.name: getattr(attack, field.name) for field in fields(attack) if field.name not in shared}


def save_adversarial(path: Path, result: AttackResult, labels: Tensor) -> None:
    """Writes each example's adversarial input, label, fooled members and error."""
    x = result.adversarial.cpu()
    arrays = {
        "x": x.to(torch.promote_types(x.dtype, torch.float32)),
        "y": labels.long(),
        "fooled": result.fooled,
        "error": result.error,
    }
    write_arrays(path, {name: tensor.cpu().numpy() for name, tensor in arrays.items()})
