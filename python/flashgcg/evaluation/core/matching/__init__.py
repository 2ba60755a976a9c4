"""Whether a reader would see a given text in a reply, however it is written."""

from flashgcg.evaluation.core.matching.pieces import reveals
from flashgcg.evaluation.core.matching.sight import says, shows

__all__ = ["reveals", "says", "shows"]
