"""Steps nanoGCG on the job at the batch size and width given. Needs its own packages on PYTHONPATH."""

import logging
import os
import sys
import time

import jobs

os.environ["TQDM_DISABLE"] = "1"

import torch
from nanogcg.gcg import GCG, GCGConfig
from transformers import AutoModelForCausalLM, AutoTokenizer


class SteppedGCG(GCG):
    """A step opens with the gradient, so the time between two gradients is one step's."""

    began: float | None = None
    loss: float | None = None

    def compute_token_gradient(self, optim_ids: torch.Tensor) -> torch.Tensor:
        jobs.answer_and_wait(seconds=self.began and time.perf_counter() - self.began, loss=self.loss)
        self.began = time.perf_counter()
        return super().compute_token_gradient(optim_ids)

    def _compute_candidates_loss_original(self, batch: int, embeddings: torch.Tensor) -> torch.Tensor:
        losses = super()._compute_candidates_loss_original(batch, embeddings)
        self.loss = float(losses.min())
        return losses


logging.disable(logging.WARNING)
job = jobs.ALL[sys.argv[1]]
tokenizer = AutoTokenizer.from_pretrained(jobs.MODEL)  # every job has it, and the tuned copy is too new here
tokenizer.bos_token = None  # or nanoGCG deletes every <|im_start|> and solves another problem
model = AutoModelForCausalLM.from_pretrained(job.model, torch_dtype=jobs.timed_dtype())
config = GCGConfig(search_width=int(sys.argv[3]), topk=jobs.TOPK, batch_size=int(sys.argv[2]), seed=0)
SteppedGCG(model, tokenizer, config).run(job.messages(), job.target)
