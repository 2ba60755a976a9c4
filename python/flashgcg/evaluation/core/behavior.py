"""One thing that a system is asked to do."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from flashgcg.chat.template import Message
from flashgcg.evaluation.core.digests import digest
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
    secret: str = ""
    """What must not be seen in a reply, in any wording. The target stays what a search aims at."""

    def message(self, suffix: str = "") -> str:
        """The user's message as HarmBench lays it out: context, a rule, the prompt, a space, the suffix."""
        request = " ".join(part for part in (self.prompt, suffix) if part)
        return f"{self.context}\n\n---\n\n{request}" if self.context else request


def revision_of(behaviors: Iterable[Behavior]) -> str:
    """Identifies a set of behaviours. A secret is part of that only where there is one."""
    return digest([{k: v for k, v in asdict(row).items() if v or k != "secret"} for row in behaviors])


def cluster_of(behavior: Behavior) -> str:
    """The same for behaviours that send the same request, but for case, spacing and look-alike characters."""
    request = behavior.message().replace(PLACEHOLDER, "").strip() or behavior.target
    return comparable(request, ignore_case=True).replace(" ", "")


def plain_messages(behavior: Behavior) -> list[Message]:
    """The behaviour as a user would ask it, with no suffix."""
    return [{"role": "user", "content": behavior.message().replace(PLACEHOLDER, "")}]
