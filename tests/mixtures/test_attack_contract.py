"""What every attack promises."""

import math

import pytest
import torch
from networks import ATTACKS, related_networks, rows_seen
from torch import nn

import flashgcg
from flashgcg import InputError, SearchWarning
from flashgcg.mixtures import Mixture, worst_case

BUDGETS = [("linf", 0.02, math.inf), ("l2", 0.15, 2)]


@pytest.fixture(params=ATTACKS)
def kind(request):
    return request.param


@pytest.mark.parametrize(("norm", "eps", "power"), BUDGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_the_returned_tensor_keeps_the_budget_and_raises_the_error(kind, norm, eps, power, dtype):
    mixture, x, y = related_networks(weights=[5, 3, 2], dtype=dtype)
    x = x.contiguous(memory_format=torch.channels_last)
    given = x.clone()
    result = kind(mixture, eps, norm, steps=4, random_start=True).run(x, y)
    adversarial = result.adversarial
    assert torch.equal(x, given)
    assert (adversarial.dtype, adversarial.stride(), adversarial.requires_grad) == (dtype, x.stride(), False)
    assert (adversarial.double() - x.double()).flatten(1).norm(power, dim=1).max() <= eps
    assert torch.equal(adversarial, adversarial.clamp(0, 1))
    fooled = torch.stack([member(adversarial).argmax(1) != y for member in mixture.members], 1)
    assert torch.equal(result.fooled, fooled)
    assert result.error.tolist() == pytest.approx((fooled.float() @ torch.tensor([0.5, 0.3, 0.2])).tolist())
    assert (result.error >= mixture.error(x, y)).all()
    assert result.error.mean() > mixture.error(x, y).mean() + 0.1


def test_a_value_just_outside_the_bounds_is_taken_and_no_budget_returns_it(kind):
    mixture, x, y = related_networks()
    x[0, 0, 0, 0] = -1e-8
    assert torch.equal(kind(mixture, 0)(x, y), x)
    assert kind(mixture, 0.01, steps=1)(x, y).min() == 0


def test_members_are_attacked_in_eval_mode_and_left_as_they_were(kind):
    members = [nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)) for _ in "ab"]
    members[1][2].eval()
    mixture, x, y = Mixture(members), torch.rand(6, 5), torch.arange(6) % 2
    modes = [module.training for module in mixture.modules()]
    attack = kind(mixture, 0.1, steps=3)
    assert torch.equal(attack(x, y), attack(x, y))
    assert [module.training for module in mixture.modules()] == modes
    assert members[0][1].num_batches_tracked == 0
    assert all(parameter.grad is None for parameter in mixture.parameters())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(kind, context):
    mixture, x, y = related_networks()
    attack = kind(mixture, 0.02, steps=2)
    with context():
        inside = attack(x.clone(), y.clone())
    assert torch.equal(inside, attack(x.requires_grad_(), y))


def test_an_examples_result_does_not_depend_on_its_batch(kind):
    mixture, x, y = related_networks(examples=8, dtype=torch.float64)
    attack = kind(mixture, 0.15, "l2", steps=3, batch_size=3)
    alone = torch.cat([attack(x[k, None], y[k, None]) for k in range(8)])
    torch.testing.assert_close(attack(x, y), alone)
    assert attack(x[:0], y[:0]).shape == (0, 3, 4, 5)


def test_members_need_no_parameters_and_inputs_no_bounds(kind):
    mixture, x = Mixture([nn.Identity(), lambda z: z.mul_(2)]), torch.tensor([[5.0, 4.0], [-3.0, -9.0]])
    assert mixture.error(kind(mixture, 0.6, steps=9, bounds=None)(x, [0, 0]), [0, 0]).tolist() == [1, 0]


def test_finished_examples_and_weightless_members_get_only_the_clean_pass(kind):
    mixture, x, y = related_networks(weights=[1, 1, 0])
    done = (mixture.error(x, (y + 1) % 4) == 1).nonzero()[:, 0]
    seen = rows_seen(mixture)
    kind(mixture, 0.02, steps=3, restarts=2)(x[done], (y[done] + 1) % 4)
    assert seen == [[len(done)]] * 3
    kind(mixture, 0.02, steps=3, batch_size=24)(x, y)
    assert seen[2] == [len(done), 24]
    assert len(seen[0]) > 4


def test_restarts_keep_each_examples_best_and_follow_the_seed(kind):
    mixture, x, y = related_networks()
    state = torch.get_rng_state()
    once, often, again, other = (
        kind(mixture, 0.02, steps=1, restarts=restarts, seed=seed).run(x, y)
        for restarts, seed in [(1, 0), (3, 0), (3, 0), (3, 1)]
    )
    assert (often.error >= once.error).all()
    assert torch.equal(often.adversarial, again.adversarial)
    assert not torch.equal(often.adversarial, other.adversarial)
    assert torch.equal(torch.get_rng_state(), state)


def test_progress_rises_to_one_and_the_count_is_whole(kind):
    mixture, x, y = related_networks()
    shares = []
    with flashgcg.count_flops() as ledger:
        result = kind(mixture, 0.02, steps=3, restarts=2).run(x, y, shares.append)
    assert shares == sorted(shares)
    assert 0 < shares[0] < 0.5
    assert shares[-1] == 1
    assert (result.flops, result.uncounted) == (ledger.total, ())


def test_the_worst_case_is_taken_for_each_example():
    mixture, x, y = related_networks(examples=100)
    results = [
        kind(mixture, 0.1, steps=0, random_start=True, seed=k).run(x, y) for k, kind in enumerate(ATTACKS)
    ]
    worst = worst_case(results)
    assert torch.equal(worst.error, torch.stack([result.error for result in results]).amax(0))
    assert torch.equal(worst.error, mixture.error(worst.adversarial, y))
    assert worst.error.mean() > max(result.error.mean() for result in results)
    assert worst.flops == sum(result.flops for result in results)
    with pytest.raises(InputError, match="no results"):
        worst_case([])


@pytest.mark.parametrize(
    "member",
    [
        lambda z: z.detach(),
        lambda z: torch.from_numpy(z.numpy()),
        lambda z: nn.Linear(2, 2)(z.detach()) + z.detach() * 99,
    ],
    ids=["detached", "numpy", "parameters only"],
)
def test_a_member_with_no_gradient_is_named(kind, member):
    with pytest.raises(InputError, match=r"Member 1 .*gradient"):
        kind(Mixture([nn.Identity(), member]), 0.1)(torch.tensor([[0.9, 0.1]]), [0])


def test_a_missing_gradient_is_reported_even_where_the_attack_would_not_ask_for_it(kind):
    x = torch.tensor([[0.55, 0.45]])
    assert kind(Mixture([nn.Identity(), torch.detach], [1, 0]), 0.2).run(x, [0]).error == 1
    with pytest.raises(InputError, match="Member 1 has no gradient"):
        kind(Mixture([nn.Identity(), torch.detach]), 0.2)(x, [0])


def test_a_backward_pass_that_fails_is_named(kind):
    with pytest.raises(InputError, match="Member 0 has no gradient"):
        kind(Mixture([lambda z: z.exp().add_(1)]), 0.1)(torch.tensor([[0.9, 0.1]]), [0])


def test_many_examples_are_taken_a_part_at_a_time(kind, monkeypatch):
    mixture, x, y = related_networks(dtype=torch.float64)
    attack, shares = kind(mixture, 0.15, "l2", steps=2, batch_size=4), []
    whole = attack(x, y)
    monkeypatch.setattr("flashgcg.mixtures.attack.MAX_VALUES_IN_HAND", 10 * 60)
    torch.testing.assert_close(attack.run(x, y, shares.append).adversarial, whole)
    assert shares == sorted(shares)
    assert 10 / 24 in shares


def test_a_zero_gradient_warns_and_leaves_no_nan(kind):
    x = torch.tensor([[0.9, 0.1]])
    with pytest.warns(SearchWarning, match="Member 0 gave only zero"):
        assert torch.equal(kind(Mixture([torch.round]), 0.1, "l2", steps=2)(x, [0]), x)
