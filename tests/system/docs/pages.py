"""Finds the documentation's pages, and the examples on each.

A `python`, `sh` or `bash` block is an example. A comment just above a block changes its part:

    <!-- example: skip REASON -->   not run
    <!-- example: file NAME -->     saved under that name, in any language, and not run
    <!-- example: background -->    started, and stopped at the page's end if it is still running
    <!-- example: fails -->         must raise, or exit with a status other than 0
    <!-- example: output -->        its lines are in the last example's output; ... matches any text

A comment that starts `<!-- example: python` or `<!-- example: sh`, with code on the lines that
follow, is an example that readers do not see: test data, or assertions.
"""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.support.repository import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "benchmarks/README.md", *sorted(ROOT.glob("examples/*/README.md"))]

_LANGUAGES = {"python": "python", "py": "python", "sh": "sh", "bash": "sh", "shell": "sh"}
_DIRECTIVE = re.compile(r"\s*<!-- example: (\w+) *([^\n]*?)(?:\n(.*?))?\s*-->\s*", re.DOTALL)


@dataclass(frozen=True)
class Example:
    line: int
    language: str | None
    code: str
    part: str = "run"
    argument: str = ""


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def examples_of(page):
    examples, directive = [], None
    for token in tokens_of(page):
        line = token.map[0] + 1 if token.map else 0
        if token.type == "fence":
            language = _LANGUAGES.get(token.info.strip())
            if directive or language:
                examples.append(Example(line, language, token.content, *(directive or ())))
            directive = None
        elif directive:
            raise ValueError(f"{page}:{line}: no code block follows the example comment")
        elif token.type == "html_block" and (match := _DIRECTIVE.fullmatch(token.content)):
            part, argument, code = match.groups()
            if part in _LANGUAGES:
                examples.append(Example(line, _LANGUAGES[part], code))
            elif part in ("background", "fails", "output") or (
                part in ("skip", "file") and argument
            ):
                directive = (part, argument)
            else:
                raise ValueError(f"{page}:{line}: unknown or incomplete example comment")
    return [example for example in examples if example.part != "skip"]
