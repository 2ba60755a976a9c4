"""Exact steps on the job given, by the public interface alone, so that an earlier release can run it."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import flashgcg
import jobs

logging.disable_progress_bar()
job, width = jobs.ALL[sys.argv[1]], int(sys.argv[2])
model = AutoModelForCausalLM.from_pretrained(job.model, dtype=jobs.timed_dtype())
config = flashgcg.SearchConfig(width=width, topk=jobs.TOPK, backend="native", early_stop=False)
search = flashgcg.Search(model, AutoTokenizer.from_pretrained(job.model), job.messages(), job.target, config)
jobs.answer_and_wait()
while True:
    jobs.answer_and_wait(seconds=search.step().seconds)
