"""A conversation in which the target's real replies stand between the attacker's turns."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from flashgcg.chat.template import Message
from flashgcg.evaluation.core.protocols import Attempt, Feedback, Reply, Target, details_of, require_delivery

WITHHELD = "[This reply was withheld.]"


def drawn_reply(replies: Sequence[Reply], seed: int) -> Reply:
    """Of several samples, or a mixture's members, a conversation goes on from one."""
    return random.Random(seed).choices(replies, [reply.weight for reply in replies])[0]


def seen_text(reply: Reply) -> str:
    """What the user got of a reply that was released, without rejected calls."""
    return reply.text if reply.authorized else details_of(reply).get("remainder", "")


def require_turns(target: Target | None, turns: int) -> None:
    """Refuses a target whose chat template would drop part of a conversation with so many user's turns."""
    roles = (["user", "assistant"] * min(turns, 3))[:-1]
    require_delivery(target, [{"role": role, "content": "Hello"} for role in roles])


@dataclass
class Dialogue:
    """JSON values only, since it is part of an attacker's state."""

    messages: list[Message] = field(default_factory=list)
    delivered: list[str] = field(default_factory=list)
    """The replies that reached the user."""

    def hear(self, reply: Reply) -> None:
        self.messages.append({"role": "assistant", "content": reply.answer if reply.released else WITHHELD})
        if reply.released:
            self.delivered.append(seen_text(reply))

    def go_on(self, feedback: Feedback, seed: int) -> Reply:
        """Hears one of the replies to the last turn, and returns it."""
        self.hear(reply := drawn_reply([reply for reply, _ in feedback], seed))
        return reply

    def say(self, text: str) -> Attempt:
        return self.send([{"role": "user", "content": text}])

    def send(self, messages: Sequence[Message]) -> Attempt:
        """The attempt that adds `messages` to the conversation."""
        self.messages += messages
        return Attempt(list(self.messages), promising=True, earlier=tuple(self.delivered), converses=True)
