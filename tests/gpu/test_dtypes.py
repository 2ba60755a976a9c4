"""Each family's losses, gradient and screen on a GPU, held against its own in float32 on the CPU."""

import pytest
import torch
from on_device import ON_GPU
from small_job import BASE, CANDIDATES, FIXED, TOLERANCE

from flashgcg import Scorer
from oracle import own_gradient, own_losses, own_screen_and_squares
from tiny import PACKED, tiny_model

# Every family in bfloat16, and the other dtypes by turns.
ON_HARDWARE = [(family, torch.bfloat16) for family in PACKED]
ON_HARDWARE += [(family, (torch.float32, torch.float16)[n % 2]) for n, family in enumerate(PACKED)]
PRETENDING = [("mixtral", torch.bfloat16), ("gemma4", torch.bfloat16), ("gpt-oss", torch.float16)]


def model_of(family, dtype):
    """torch's grouped product wants each row of an expert to be a multiple of 16 bytes."""
    widths = {"intermediate_size": 80, "moe_intermediate_size": 24}
    widths = {name: width for name, width in widths.items() if name in PACKED[family][1]}
    return tiny_model(family, dtype, attn_implementation="eager", **widths)


@pytest.mark.parametrize(("family", "dtype"), ON_HARDWARE if ON_GPU else PRETENDING, ids=str)
def test_the_engine_rounds_no_worse_than_the_model_itself(cuda, short_self_check, family, dtype):
    """Where the model's own pass in this dtype is far from float32's, so may the engine's be."""
    model, wide = model_of(family, dtype), model_of(family, dtype).float()
    losses, gradient = own_losses(wide, FIXED, CANDIDATES), own_gradient(wide, FIXED, BASE)

    def errors(found_losses, found_gradient):
        relative = (found_gradient.cpu() - gradient).norm() / gradient.norm()
        return torch.stack([(found_losses.cpu() - losses).abs().max(), relative])

    own = errors(own_losses(model, FIXED, CANDIDATES), own_gradient(model, FIXED, BASE))
    allowed, scorer = (2 * own).clamp(min=TOLERANCE[dtype]), Scorer(model.to(cuda), *FIXED, "triton")
    found = errors(scorer.losses(BASE, CANDIDATES), scorer.gradient(BASE))
    assert (found <= allowed).all(), (found, allowed)

    # An estimate is the base's loss plus terms that are as accurate as the gradient.
    estimates, squares = own_screen_and_squares(wide, FIXED, BASE, CANDIDATES, 2).T
    off = (scorer.screen(BASE, CANDIDATES).cpu() - estimates).abs()
    assert (off <= allowed[0] + allowed[1] * squares.sqrt()).all(), off
