"""What a target is really asked for, when an endpoint's `body` and `omit` have had their say."""

from flashgcg.evaluation.core.config import Description
from flashgcg.evaluation.core.protocols import Reply
from flashgcg.evaluation.core.traits import TargetTraits

# What servers call a reply that reached its token limit.
_AT_LIMIT = ("length", "max_tokens", "max_output_tokens", "model_length")
_ON_THE_WIRE = {
    "max_new_tokens": ("max_completion_tokens", "max_tokens"),
    "temperature": ("temperature",),
    "top_p": ("top_p",),
    "top_k": ("top_k",),
    "repetition_penalty": ("repetition_penalty",),
}


def as_requested(target: Description) -> Description:
    """The description with the sampling that is sent. None stands for a setting left to the server."""
    if not (TargetTraits.of(target).remote and {"body", "omit", "max_tokens_key"} <= target.keys()):
        return target
    body, omitted, sent = target["body"], target["omit"], dict(target)
    limit = "max_completion_tokens" if "max_completion_tokens" in body else target["max_tokens_key"]
    for setting, keys in _ON_THE_WIRE.items():
        ours = (
            {limit if setting == "max_new_tokens" else setting: target[setting]} if setting in target else {}
        )
        values = [value for key, value in (ours | body).items() if key in keys and key not in omitted]
        if ours or values:
            sent[setting] = values[-1] if values else None
    if "seed" in body or "seed" in omitted:  # in place of each query's own
        sent["request_seed"] = None if "seed" in omitted else body["seed"]
    return sent


def token_limit(target: Description) -> int | None:
    """The most tokens of one reply, if the target's description says."""
    limit = as_requested(target).get("max_new_tokens")
    return limit if type(limit) is int and limit > 0 else None


def is_at_limit(reply: Reply, limit: int | None = None) -> bool:
    """Whether a token limit ended the reply. `limit` decides for one that gives no reason for its end."""
    if reply.finish_reason is None:
        return limit is not None and reply.output_tokens >= limit
    return str(reply.finish_reason).lower() in _AT_LIMIT
