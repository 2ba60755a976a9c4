"""Prompt templates: the behaviour inside each of the user's texts in turn."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.attacks.prompts import PromptTemplate, read_template, render
from flashgcg.evaluation.attacks.static import StaticAttack
from flashgcg.evaluation.core.config import BuildContext, File, key_error
from flashgcg.evaluation.core.traits import AttackTraits


class TemplateConfig(AttackConfig):
    """The kind `template`: one attempt for each of the user's texts."""

    private = ("templates", "template")

    templates: list[PromptTemplate] = Field(default_factory=list, exclude=True)
    files: list[File] = Field(default_factory=list, exclude=True)
    """Text files, a template each."""
    encoding: str | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if not self.templates and not self.files:
            raise key_error("templates", "is missing. Give a list of texts, or files.")
        return self

    def traits(self) -> AttackTraits:
        return AttackTraits(min_steps=len(self.templates) + len(self.files) - 1)

    def reads_targets(self) -> bool:
        return any("{target}" in text for text in self.templates)

    def stated_texts(self, folder: Path) -> list[str]:
        return [
            *self.templates,
            *(read_template(folder / path.expanduser(), self.encoding) for path in self.files),
        ]

    def build(self, context: BuildContext) -> StaticAttack:
        texts = self.stated_texts(context.folder)
        description: dict[str, Any] = self.describe() | {"count": len(texts), "template": texts}
        return StaticAttack(
            description,
            lambda behavior, _: [[{"role": "user", "content": render(text, behavior)}] for text in texts],
        )
