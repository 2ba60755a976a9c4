"""The Lattice Climber for l∞ in plain torch: every example through every member at every step."""

import math

import torch

from flashgcg.mixtures.climber import HINGE_MARGIN, MOMENTUM


def dense_climber(mixture, x, y, eps, steps):
    """Masks take the place of skipped work. Returns the members fooled, [examples, members]."""
    weights, label = mixture.weights, y[:, None, None].expand(-1, len(mixture.members), 1)

    def logits_at(copies):
        return torch.stack([member(z) for member, z in zip(mixture.members, copies, strict=True)], 1)

    def error(fooled):
        return (fooled * weights).sum(1)

    with torch.no_grad():
        clean = logits_at([x] * len(weights))
    spread = clean.amax(2, keepdim=True) - clean.amin(2, keepdim=True)
    point, fooled = x.clone(), clean.argmax(2) != y[:, None]
    for member in weights.argsort(descending=True, stable=True):
        pool, live = fooled.clone(), ~fooled[:, member]
        pool[:, member] = True
        z, velocity, best, best_fooled = point.clone(), 0, point.clone(), torch.zeros_like(fooled)
        for step in range(steps + 1):
            copies = [z.clone().requires_grad_() for _ in weights]
            logits = logits_at(copies)
            found = logits.argmax(2) != y[:, None]
            taken = live & (error(found & pool) >= error(best_fooled & pool) - 1e-12)
            best[taken], best_fooled[taken] = z[taken], found[taken]
            live = live & (pool & ~found).any(1)
            if step == steps:
                break
            margins = logits.gather(2, label) - logits.scatter(2, label, -math.inf).amax(2, keepdim=True)
            hinges = (margins + HINGE_MARGIN * spread).relu()[..., 0] * pool
            slopes = [slope.flatten(1) for slope in torch.autograd.grad(hinges.sum(), copies)]
            velocity = MOMENTUM * velocity + sum(torch.nn.functional.normalize(s, 1) for s in slopes)
            size = eps / 4 * (1 + math.cos(math.pi * step / steps)) / 2
            z = (z - size * velocity.sign().view(x.shape)).clamp(x - eps, x + eps).clamp(0, 1)
        better = error(best_fooled) > error(fooled) + 1e-12
        point[better], fooled[better] = best[better], best_fooled[better]
    return fooled
