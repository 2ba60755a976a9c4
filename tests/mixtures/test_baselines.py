"""PGD and ARC against their definitions, written out plainly."""

import math

import pytest
import torch
from networks import related_networks
from torch.nn.functional import cross_entropy, normalize

from flashgcg.mixtures import ARC, EOLPGD, LOEPGD, Mixture

WEIGHTS = [0.2, 0.5, 0.3]


def expectation(values):
    return sum(weight * value for weight, value in zip(WEIGHTS, values, strict=True))


@pytest.mark.parametrize(
    ("kind", "settings", "loss"),
    [
        (EOLPGD, {}, lambda logits, y: expectation(cross_entropy(each, y) for each in logits)),
        (LOEPGD, {}, lambda logits, y: cross_entropy(expectation(logits), y)),
        (
            LOEPGD,
            {"average": "probabilities"},
            lambda logits, y: cross_entropy(expectation(each.softmax(1) for each in logits).log(), y),
        ),
    ],
)
def test_a_pgd_step_follows_the_gradient_of_its_loss(kind, settings, loss):
    mixture, x, y = related_networks(weights=WEIGHTS, dtype=torch.float64)
    x, y = x[right := mixture.error(x, y) == 0].requires_grad_(), y[right]
    (gradient,) = torch.autograd.grad(loss([member(x) for member in mixture.members], y), x)
    moved = kind(mixture, 0.1, "l2", 1, None, **settings)(x, y) - x
    torch.testing.assert_close(moved.flatten(1), 0.1 * normalize(gradient.flatten(1)))


@pytest.mark.parametrize(
    ("schedule", "travel"),
    [("constant", 4), ("halving", 2.75), ("cosine", 2.5), ("geometric", 0.999 / (1 - 1000**-0.25))],
)
def test_schedules_set_the_steps_lengths(schedule, travel):
    attack = EOLPGD(Mixture.linear([[1]], [-99]), 9, steps=4, bounds=None, step_size=1, schedule=schedule)
    assert attack(torch.zeros(1, 1), [0]).item() == pytest.approx(travel)


@pytest.mark.parametrize(("distance", "point", "error"), [(0.5, (20 / 29, 21 / 29), 1), (0.7, (1, 0), 0.6)])
def test_linear_arc_on_two_perpendicular_members(distance, point, error):
    # The second step is 1 / (1 - 0.5) * 0.5 + 0.05 = 1.05 long, and (1, 1.05) is parallel to (20, 21).
    mixture = Mixture.linear(torch.eye(2), [-distance] * 2, [0.6, 0.4])
    result = ARC(mixture, 1, "l2", bounds=None).run(torch.zeros(1, 2), [0])
    assert result.adversarial[0].tolist() == pytest.approx(point)
    assert result.error.item() == pytest.approx(error)


def plain_arc(mixture, x, y, eps, power, radii, rivals):
    """One example, with whole Jacobians. It stops once every member is fooled."""

    def project(delta):
        delta = delta * min(1, eps / delta.norm()) if power == 2 else delta.clamp(-eps, eps)
        return (x + delta).clamp(0, 1) - x

    def error(delta):
        return expectation(int(member(x + delta).argmax() != y) for member in mixture.members)

    dual, delta = 2 if power == 2 else 1, torch.zeros_like(x)
    score = error(delta)
    for radius in radii:
        move = torch.zeros_like(x)
        for index in (1, 2, 0):
            if score == 1:
                break
            member, z = mixture.members[index], x + delta + move
            logits, slopes = member(z)[0].detach(), torch.autograd.functional.jacobian(member, z)[0]
            top, *others = logits.argsort(descending=True)[: rivals + 1]
            gaps = [(logits[top] - logits[j], slopes[top] - slopes[j]) for j in others]
            distance, w = min(((gap / w.norm(dual), w) for gap, w in gaps), key=lambda pair: pair[0])
            reach = (
                radius / (radius - distance) * abs(distance + (w * move).sum() / w.norm(dual)) + 0.05 * eps
            )
            reach = radius if index == 1 or distance >= radius else reach
            turned = move - reach * (w / w.norm() if power == 2 else w.sign())
            turned *= radius / turned.norm(power)
            if error(project(delta + turned)) >= score:
                move, score = turned, error(project(delta + turned))
        delta = project(delta + move)
    return x + delta


@pytest.mark.parametrize(
    ("norm", "eps", "power", "radius"), [("linf", 0.02, math.inf, 0.02), ("l2", 0.2, 2, 0.1)]
)
@pytest.mark.parametrize(
    ("rivals", "schedule", "shares"),
    [(1, "constant", [1, 1, 1]), (9, "constant", [1, 1, 1]), (9, "halving", [1, 1, 0.5])],
)
def test_multiclass_arc_is_the_published_algorithm(norm, eps, power, radius, rivals, schedule, shares):
    mixture, x, y = related_networks(examples=12, weights=WEIGHTS, dtype=torch.float64)
    radii = [radius * share for share in shares]
    expected = [plain_arc(mixture, x[k, None], y[k], eps, power, radii, rivals) for k in range(12)]
    found = ARC(mixture, eps, norm, 3, step_size=radius, schedule=schedule, rivals=rivals)(x, y)
    torch.testing.assert_close(found, torch.cat(expected))
