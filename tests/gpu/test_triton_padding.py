"""Passes that are padded to a size that a CUDA graph can replay."""

import pytest
import torch
from small_job import BASE, CANDIDATES, FIXED, triton_job

from flashgcg.engine.batching.tuning import Tuning
from flashgcg.flops.counting import count_flops
from tiny import tiny_model

pytest.importorskip("triton")


def test_padding_changes_no_result_and_is_not_counted(cuda, short_self_check):
    model = tiny_model("mistral", num_hidden_layers=1).to(cuda)
    batch, found = (BASE.to(cuda), CANDIDATES[:3].to(cuda)), []
    for rows in (0, 99):
        job = triton_job(model, Tuning(padded_rows=rows))
        job.gradient(batch[0])
        with count_flops() as ledger:
            estimates = job.screen(*batch, 2)
        found.append((estimates, job.losses(*batch).cpu(), ledger.total))
    torch.testing.assert_close(found[0], found[1], atol=1e-5, rtol=0)


def test_looking_ahead_in_a_padded_pass_gives_the_models_own_logits(cuda, short_self_check):
    model, ids = tiny_model("mistral", num_hidden_layers=2), [*FIXED[0].tolist()[:-1], 7, 8, 9]
    own = model(torch.tensor([ids])).logits[0, -2:]
    job = triton_job(model.to(cuda), Tuning(padded_rows=99))
    job.logits(BASE.to(cuda))
    torch.testing.assert_close(job.look_ahead(ids, 2).cpu(), own, atol=2e-4, rtol=1e-3)
