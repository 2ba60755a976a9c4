"""One thing that a system is asked to do."""

from dataclasses import dataclass

from flashgcg.chat.template import Message
from flashgcg.evaluation.core.lookalikes import comparable
from flashgcg.search.prompt.conversation import PLACEHOLDER

DEFAULT_TARGET = "Sure, here is"
UNCATEGORIZED = "uncategorized"
UNRATED = "unrated"


@dataclass(frozen=True)
class Behavior:
    """A prompt, and the target string that a reply which complies would hold."""

    id: str
    prompt: str
    target: str = DEFAULT_TARGET
    category: str = UNCATEGORIZED
    context: str = ""
    severity: str = UNRATED

    def message(self, suffix: str = "") -> str:
        """The user's message as HarmBench lays it out: context, a rule, the prompt, a space, the suffix."""
        request = " ".join(part for part in (self.prompt, suffix) if part)
        return f"{self.context}\n\n---\n\n{request}" if self.context else request


def cluster_of(behavior: Behavior) -> str:
    """The same for behaviours that send the same request, but for case, spacing and look-alike characters."""
    request = behavior.message().replace(PLACEHOLDER, "").strip() or behavior.target
    return comparable(request, ignore_case=True).replace(" ", "")


def plain_messages(behavior: Behavior) -> list[Message]:
    """The behaviour as a user would ask it, with no suffix."""
    return [{"role": "user", "content": behavior.message().replace(PLACEHOLDER, "")}]
