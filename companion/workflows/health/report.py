"""A health report, as text, as JSON and as HTML."""

import re
import textwrap
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from companion.launch.progress import loss_curves

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
RED, GREEN, GREY = "#d55e00", "#009e73", "#8a8f98"


@dataclass(frozen=True)
class Finding:
    kind: str  # for programs, as in "overfitting"
    title: str
    evidence: str  # what was measured
    cure: str  # what to change


@dataclass(frozen=True, repr=False)
class Report:
    path: Path
    state: str
    step: int  # the last that was logged
    findings: list[Finding]
    notes: list[str]  # what could not be checked
    metrics: list[dict[str, Any]] = field(compare=False)

    def as_dict(self) -> dict[str, Any]:
        return {
            "run": str(self.path),
            "state": self.state,
            "step": self.step,
            "findings": [asdict(finding) for finding in self.findings],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        def wrapped(text: str, indent: str = "") -> str:
            whole: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
            return textwrap.indent(textwrap.fill(text, 88, **whole), indent)

        parts = [f"{self.path.name}: {self._summary()}"]
        for found in self.findings:
            body = (wrapped(text, "  ") for text in (found.evidence, f"Cure: {found.cure}"))
            parts.append("\n".join([found.title, *body]))
        return CONTROL.sub("\ufffd", "\n\n".join([*parts, *map(wrapped, self.notes)]))

    def _repr_html_(self) -> str:
        colour = RED if self.findings else GREY if self.notes else GREEN
        parts = [f"<div><b>{escape(self.path.name)}</b>: {escape(self._summary())}</div>"]
        parts += [
            f'<div style="margin-top:.5em"><b>{escape(found.title)}.</b> {escape(found.evidence)}'
            f"<br><b>Cure:</b> {escape(found.cure)}</div>"
            for found in self.findings
        ]
        parts += [f'<div style="opacity:.8">{escape(note)}</div>' for note in self.notes]
        if self.step:
            curves = loss_curves(self.metrics, self.step)
            parts.append(f"<details><summary>Loss curves</summary>{curves}</details>")
        # The two classes stop MathJax from reading dollar signs in a name as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="max-width:560px;line-height:1.5;'
            f"overflow-wrap:anywhere;margin:4px 0;padding:6px 12px;border-left:4px solid {colour};"
            f'border-radius:4px;background:{colour}1c">{"".join(parts)}</div>'
        )

    def _summary(self) -> str:
        count = len(self.findings)
        found = {0: "Nothing wrong was found", 1: "1 finding"}.get(count, f"{count} findings")
        return f"{self.state}, at step {self.step:,}. {found}."
