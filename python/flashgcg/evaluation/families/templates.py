"""Prompt templates: the behaviour inside each of the user's texts in turn."""

from typing import Any, Self

from pydantic import Field, model_validator

from flashgcg.evaluation.attacks import AttackKind
from flashgcg.evaluation.families.listed import Listed
from flashgcg.evaluation.framing import Frame, filled, read_frame
from flashgcg.evaluation.tables import Context, File, fault


class Template(AttackKind):
    templates: list[Frame] = Field(default_factory=list, exclude=True)
    files: list[File] = Field(default_factory=list, exclude=True)
    """Text files, a template each."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if not self.templates and not self.files:
            raise fault("templates", "is missing. Give a list of texts, or files.")
        return self

    def reads_targets(self) -> bool:
        return any("{target}" in text for text in self.templates)

    def build(self, context: Context) -> Listed:
        texts = [*self.templates, *(read_frame(context.folder / path.expanduser()) for path in self.files)]
        description: dict[str, Any] = self.describe() | {"count": len(texts), "template": texts}
        return Listed(
            description,
            lambda behavior, _: [[{"role": "user", "content": filled(text, behavior)}] for text in texts],
        )
