"""Passes that are padded to a size that a CUDA graph can replay."""

import pytest
import torch
from on_device import DEVICE
from small_job import BASE, CANDIDATES, FIXED

from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.scorer import Engine
from flashgcg.engine.tokens import TokenLayout
from flashgcg.flops.counting import count_flops
from flashgcg.models.forward import Forward
from tiny import tiny_model

pytest.importorskip("triton")


def test_padding_changes_no_result_and_is_not_counted(short_self_check):
    model, job = (
        tiny_model("mistral", num_hidden_layers=1).to(DEVICE),
        TokenLayout(*(ids.to(DEVICE) for ids in FIXED)),
    )
    batch, found = (BASE.to(DEVICE), CANDIDATES[:3].to(DEVICE)), []
    for rows in (0, 99):
        engine = Engine(Forward(model), job, "triton", None, Tuning(padded_rows=rows))
        engine.gradient(batch[0])
        with count_flops() as ledger:
            estimates = engine.screen(*batch, 2)
        found.append((estimates, engine.losses(*batch), ledger.total))
    torch.testing.assert_close(found[0], found[1], atol=1e-5, rtol=0)
