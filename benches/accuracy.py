"""bf16 losses on the standard job, ours and the model's own, against the model's own in float32."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import flashgcg
import jobs
from flashgcg.search.config import DEFAULT_INIT
from flashgcg.search.prompt.layout import lay_out

CANDIDATES = 64

tokenizer, job = AutoTokenizer.from_pretrained(jobs.MODEL), jobs.STANDARD
layout = lay_out(tokenizer, job.messages(), job.target, DEFAULT_INIT, None, None)
prefix, base, tail, target = map(torch.tensor, (layout.prefix, layout.start, layout.tail, layout.target))
torch.manual_seed(0)
places, tokens = (
    torch.randint(len(base), (CANDIDATES, 1)),
    torch.randint(100, len(tokenizer), (CANDIDATES, 1)),
)
candidates = base.repeat(CANDIDATES, 1).scatter(1, places, tokens)


@torch.no_grad()
def own_losses(model: PreTrainedModel) -> torch.Tensor:
    ids = torch.stack([torch.cat([prefix, candidate, tail, target[:-1]]) for candidate in candidates])
    logits = model(ids, logits_to_keep=len(target)).logits.float()
    return torch.stack([F.cross_entropy(rows, target) for rows in logits])


truth = own_losses(AutoModelForCausalLM.from_pretrained(jobs.MODEL, dtype=torch.float32))
narrow = AutoModelForCausalLM.from_pretrained(jobs.MODEL, dtype=torch.bfloat16)
ours = flashgcg.Scorer(narrow, prefix, tail, target, "native").losses(base, candidates)
for name, losses in (("flashgcg", ours), ("the model's own forward", own_losses(narrow))):
    errors = (losses - truth).abs()
    print(f"{name:26}mean error {errors.mean():.4f}  largest {errors.max():.4f}")
