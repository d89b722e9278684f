"""Finds the names, arguments, commands and flags on a page that the product does not have.

Where the page shows whose a name is, as in `job.wait(timeout=1)` or `job create --rounds`, that
owner must have it. Any other word in code font must occur in the source or in the page's examples.
A guide may also use the names of other programs, which the reference may not.
"""

import ast
import keyword
import re
from functools import cache

import typer.main

from fedscaffold_service.cli import app
from tests.system.docs import source
from tests.system.docs.pages import tokens_of

# The classes of the variables that the pages use.
_VARIABLES = {
    "budget": ["Budget"],
    "client": ["Client"],
    "coordinator": ["Coordinator"],
    "job": ["Job"],
    "round": ["Round", "FitRound"],
    "run": ["Training"],
}
_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def unknown_names(page):
    tokens = tokens_of(page)
    blocks = [token for token in tokens if token.type == "fence"]
    spans = [c.content for t in tokens for c in t.children or () if c.type == "code_inline"]
    examples = " ".join(t.content for t in tokens if t.type in ("fence", "html_block"))
    for block in blocks:
        if block.info in ("python", "py"):
            yield from _in_python(ast.parse(block.content))
        elif block.info in ("sh", "bash", "shell"):
            yield from _in_shell(block.content)
    for span in spans:
        yield from _in_span(span, examples, is_guide=page.name != "reference.md")


def _in_span(span, examples, *, is_guide):
    first, *others = span.split()
    if first in _program().commands and others and re.match(r"[a-z-]", others[0]):
        yield from _in_shell(f"fedscaffold {span}")
    elif first.startswith("--"):
        yield from set(_FLAG.findall(span)) - _every_flag() - set(_FLAG.findall(examples))
    else:
        yield from _in_shell(span)
    if re.fullmatch(r"[\w/]+\.py", span) and span not in examples:
        if not any(path.endswith(f"/{span}") for path in source.paths()):
            yield span
    elif span.removesuffix(".NAME") in source.texts() and "." in span:
        return  # a file's name, or a key of Flower's messages
    elif re.fullmatch(r"[\w.]+(\(.*\)|=.*)?", span, re.ASCII):
        code = re.sub(r"\*, |, \.\.\.(?=\))", "", re.sub(r"=$", "=...", span))
        try:
            tree = ast.parse(code)
        except SyntaxError:
            return
        yield from _in_python(tree)
        words = source.words_of(re.sub(r'".*?"', "", span)) - set(keyword.kwlist)
        for word in words - source.vocabulary() - source.words_of(examples) - _every_variable():
            is_placeholder = word.isupper() and not word.startswith("FEDSCAFFOLD_")
            if not (is_placeholder or (is_guide and source.is_used_around(word))):
                yield word


@cache
def _program():
    return typer.main.get_command(app)


def _commands(command):
    yield command
    for each in getattr(command, "commands", {}).values():
        yield from _commands(each)


def _flags(command):
    return {"--help", *(flag for p in command.params for flag in p.opts + p.secondary_opts)}


@cache
def _every_flag():
    """The benchmarks and the examples have flags too."""
    theirs = {text for text in source.texts() if _FLAG.fullmatch(text)}
    return theirs.union(*map(_flags, _commands(_program())))


@cache
def _every_variable():
    return {p.envvar for command in _commands(_program()) for p in command.params}


def _in_shell(script):
    for line in re.findall(r"(?<![\w.-])fedscaffold +([^\n;&|#)]*)", script.replace("\\\n", " ")):
        command, path, words = _program(), [], line.split()
        while hasattr(command, "commands") and words and re.match(r"[a-z]", words[0]):
            path.append(words.pop(0))
            if (command := command.commands.get(path[-1])) is None:
                yield " ".join(path)
                break
        else:
            yield from (" ".join([*path, f]) for f in set(_FLAG.findall(line)) - _flags(command))


def _in_python(tree):
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imported |= {e.asname or e.name: f"{node.module}.{e.name}" for e in node.names}
    yield from (name for name in imported.values() if _definitions(name) is None)
    for node in ast.walk(tree):
        named = node.func if isinstance(node, ast.Call) else node
        is_module = isinstance(node, ast.alias) and "." in node.name
        if is_module or isinstance(node, ast.Call | ast.Attribute):
            first, dot, rest = (name := ast.unparse(named)).partition(".")
            found = _definitions(imported.get(first, first) + dot + rest)
            if found is None:
                yield name
            elif found and isinstance(node, ast.Call):
                taken = set().union(*(source.keywords(*each) for each in found))
                given = (each.arg for each in node.keywords if each.arg)
                yield from (f"{name}({each}=)" for each in given if each not in taken)


def _definitions(dotted):
    """None if it should be ours and is not. Empty if it is another's, or is not a definition."""
    if not re.fullmatch(r"[\w.]+", dotted):
        return []
    first, *rest = dotted.split(".")
    if first.startswith("fedscaffold") and rest:
        while rest and source.module_file(f"{first}.{rest[0]}"):
            first += f".{rest.pop(0)}"
        if not source.module_file(first):
            return None
        found = source.in_module(first, rest.pop(0)) if rest else []
    elif rest:
        found = [(k, None) for name in _VARIABLES.get(first, [first]) for k in source.classes(name)]
    else:
        found = source.definitions().get(first, [])
    kinds = [node for node, _ in found or () if isinstance(node, ast.ClassDef)]
    if not (rest and kinds):
        return found
    owners = [each for each in map(source.attributes, kinds) if rest[0] in each]
    return [d for each in owners for d in each[rest[0]] if len(rest) == 1] if owners else None
