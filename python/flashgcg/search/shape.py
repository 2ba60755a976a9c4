"""A search step's size in tokens, as the FLOP estimates take it."""

from flashgcg.flops.estimates import StepShape
from flashgcg.search.prompt.layout import Layout


def step_shape(layout: Layout, width: int) -> StepShape:
    """Of a step from the layout's starting suffix."""
    texts = [message.get("content") or "" for message in layout.conversation.messages("")]
    content = sum(map(len, layout.conversation.template.encode(texts)))
    prefix, tail = len(layout.prefix), len(layout.tail)
    return StepShape(
        width=width,
        prefix=prefix,
        suffix=len(layout.start),
        tail=tail,
        target=len(layout.target),
        template=max(0, prefix + tail - content),
    )
