"""Small members, and data that they mostly get right."""

import torch
from torch import nn

from flashgcg.mixtures import ARC, EOLPGD, LOEPGD, LatticeClimber, Mixture

ATTACKS = [EOLPGD, LOEPGD, ARC, LatticeClimber]


def related_networks(members=3, classes=4, examples=24, weights=None, dtype=torch.float32):
    """Noisy copies of one network, and its own answers as labels."""
    torch.manual_seed(0)
    x = torch.rand(examples, 3, 4, 5, dtype=dtype)
    x[:, 0, 0], x[:, 0, 1] = 0, 1
    networks = []
    for _ in range(members + 1):
        network = nn.Sequential(nn.Flatten(), nn.Linear(60, 16), nn.Tanh(), nn.Linear(16, classes)).to(dtype)
        with torch.no_grad():
            for own, shared in zip(network.parameters(), networks[0].parameters() if networks else ()):  # noqa: B905
                own.mul_(0.4).add_(shared)
            network[3].bias -= network(x).mean(0)
        networks.append(network)
    return Mixture(networks[1:], weights), x, networks[0](x).argmax(1)


def as_networks(w, b):
    """Linear members that the attacks take for any other module."""
    members = []
    for normal, bias in zip(torch.as_tensor(w).double(), torch.as_tensor(b).double(), strict=True):
        member = nn.Linear(len(normal), 2).double()
        member.weight.data, member.bias.data = (
            torch.stack([0 * normal, normal]),
            torch.stack([0 * bias, bias]),
        )
        members.append(member)
    return members


def rows_seen(mixture):
    """For each member, the size of every batch that passes through it from now on."""
    seen = [[] for _ in mixture.members]
    for member, sizes in zip(mixture.members, seen, strict=True):
        member.register_forward_hook(lambda _, inputs, output, sizes=sizes: sizes.append(len(output)))
    return seen
