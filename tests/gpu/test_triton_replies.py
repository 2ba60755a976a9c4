"""Replies on the Triton kernels: their tokens, their FLOPs when a step is replayed, and their waits."""

import warnings
from functools import partial

import pytest
import torch
from on_device import DEVICE, ON_GPU

from flashgcg.engine.architecture.model import read_architecture
from flashgcg.engine.batching.graphs import Graph
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.generation import choice, packed
from flashgcg.engine.generation.replies import generate
from flashgcg.engine.generation.sampling import Request, Sampler, Sampling
from flashgcg.models.forward import Forward
from flashgcg.models.modes import evaluating
from flashgcg.ops.backends import load_ops
from flashgcg.scheduler import lockstep
from tiny import tiny_model

pytest.importorskip("triton")

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
LONGEST = 40 if ON_GPU else 4  # the interpreter is slow
REQUESTS = [
    Request((7, 90, 33, 8), LONGEST, 1),
    Request((7, 90, 5), LONGEST // 2, 2),
    Request((7, 90, 33, 8), 1, 3),
]


def own_logits(model, request, tokens):
    ids = torch.tensor([[*request.prompt, *tokens[:-1]]], device=DEVICE)
    with torch.no_grad():
        return model(ids).logits[0, -len(tokens) :].float()


def batch_of(model, sampling):
    decoder = Decoder(read_architecture(model), load_ops("triton", DEVICE, model.dtype))
    sampler = Sampler(REQUESTS, sampling)
    return packed._Batch(decoder, sampler, Graph(DEVICE, books=False)), sampler


def test_steps_of_one_shape_write_the_models_tokens_and_cost_what_plain_steps_do():
    model = tiny_model("gemma2", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    with evaluating(model.to(DEVICE), DEVICE):
        (fixed, sampler), (plain, _) = batch_of(model, Sampling()), batch_of(model, Sampling())
        plain._graph = None
        costs, expected = fixed.run(), plain.run()
    assert fixed._graph.is_captured == ON_GPU
    for reply, (request, tokens) in enumerate(zip(REQUESTS, sampler.tokens, strict=True)):
        assert tokens == own_logits(model, request, tokens).argmax(1).tolist()
        assert costs.total(reply) == expected.total(reply) > 0


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3", "gpt2", "mamba"])
def test_replies_in_shared_passes_are_the_models_own_up_to_rounding(family, dtype):
    model = tiny_model(family, dtype).to(DEVICE)
    tasks = [partial(generate, Forward(model), request, Sampling()) for request in REQUESTS]
    for number, tokens in lockstep.run(tasks):
        logits = own_logits(model, REQUESTS[number], tokens)
        behind = logits.amax(1) - logits[range(len(tokens)), tokens]
        assert behind.max() <= 32 * torch.finfo(dtype).eps * logits.abs().max()
    path = choice.chosen_path(Forward(model), REQUESTS[0].prompt, True)
    assert path.joins
    assert (path.ops is None) == (family in ("gpt2", "mamba"))


@needs_gpu
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8, 20, 0.9, 1.2)])
def test_a_step_waits_once(sampling):
    model = tiny_model("llama", torch.bfloat16).to(DEVICE)
    with evaluating(model, DEVICE):
        batch_of(model, sampling)[0].run()  # compiles
        batch, _ = batch_of(model, sampling)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                batch.run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    waits = sum("called a synchronizing" in str(each.message) for each in caught)
    assert batch._graph.is_captured
    assert waits == LONGEST + 1  # the other checks the first replay
