"""What the repository defines, read from its text, since importing the trainers takes seconds."""

import ast
import re
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from fedscaffold._contract.options import OPTIONS
from tests.support.repository import ROOT

PACKAGES = ("client_sdk", "service")
_PROGRAMS = ("benchmarks", "examples")
_OTHER_FILES = ("proto/**/*.proto", "deploy/**/*", "Makefile", "Dockerfile", "*.toml", "*.yml")
_LIBRARIES = {
    "lightning": "pytorch/**/*.py",
    "opacus": "*.py",
    "peft": "tuners/*.py",
    "transformers": "train*.py",
}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def words_of(text):
    return set(re.findall(r"\b[A-Za-z_]\w*", text, re.ASCII))


def _python_files(folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return [path for path in paths if "_pb2" not in path.name and "node_modules" not in path.parts]


@cache
def _tree(path):
    return ast.parse(path.read_text(encoding="utf-8"))


@cache
def texts():
    """Every identifier and string of the product. Comments and docstrings are not among them."""
    found = set()
    for path in _python_files(PACKAGES + _PROGRAMS):
        found.update(path.relative_to(ROOT).parts)
        nodes = [_tree(path)]
        for node in nodes:
            if type(node) is list:
                nodes += node
            elif type(node) is str:
                found.add(node)
            elif isinstance(node, ast.AST) and not _is_docstring(node):
                nodes += [getattr(node, name, None) for name in node._fields]
    for path in (path for pattern in _OTHER_FILES for path in ROOT.glob(pattern) if path.is_file()):
        found |= {path.name, re.sub(r"(?m)(^|\s)(//|#).*", "", path.read_text(encoding="utf-8"))}
    return found


def _is_docstring(node):
    return type(node) is ast.Expr and type(node.value) is ast.Constant


@cache
def vocabulary():
    return words_of(text := " ".join(texts())) | words_of(text.replace("fedscaffold_", ""))


@cache
def _surroundings():
    files = [path for path in _python_files(["tests"]) if path.parent != Path(__file__).parent]
    for library, pattern in _LIBRARIES.items():
        files += Path(find_spec(library).origin).parent.glob(pattern)
    text = " ".join(path.read_text(encoding="utf-8") for path in files)
    return text.replace("fedscaffold_", " ")  # the docs leave out the metrics' prefix


def is_used_around(word):
    """By the libraries that the guides are about, or by the tests, which drive other programs."""
    text = _surroundings()
    starts = (match.start() for match in re.finditer(rf"{word}\b", text))
    return any(not re.match(r"\w", text[start - 1]) for start in starts)


@cache
def paths():
    return [path.as_posix() for path in _python_files((*PACKAGES, *_PROGRAMS, "tests", "testbed"))]


@cache
def definitions():
    """The packages' functions, classes and methods, by name, each with its class if it has one."""
    found = defaultdict(list)
    for path in _python_files(PACKAGES):
        for node in _tree(path).body:
            for each, owner in [(node, None), *((m, node) for m in getattr(node, "body", ()))]:
                if isinstance(each, _DEFINITIONS):
                    found[each.name].append((each, owner))
    return dict(found)


def classes(name):
    return [node for node, _ in definitions().get(name, ()) if isinstance(node, ast.ClassDef)]


def _statements(kind):
    """Those of a class, and of the bases that are ours."""
    yield from kind.body
    for name in words_of(" ".join(map(ast.unparse, kind.bases))) - {kind.name}:
        for base in classes(name):
            yield from _statements(base)


@cache
def attributes(kind):
    """By name, with the definition of each that has one."""
    found = {}
    for statement in _statements(kind):
        for each in ast.walk(statement):
            if isinstance(each, ast.Attribute) and getattr(each.value, "id", "") == "self":
                found.setdefault(each.attr, [])
        for name in _bound_by(statement):
            found.setdefault(name, []).extend([(statement, kind)] * hasattr(statement, "name"))
    return found


def _bound_by(statement):
    match statement:
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return [name]
        case ast.Import(names) | ast.ImportFrom(names=names):
            return [each.asname or each.name for each in names]
        case ast.If(body=body) | ast.Try(body=body) | ast.With(body=body):
            return [name for each in body for name in _bound_by(each)]
    return [statement.name] if isinstance(statement, _DEFINITIONS) else []


@cache
def module_file(name):
    stems = (ROOT / folder / name.replace(".", "/") for folder in PACKAGES)
    files = (Path(f"{stem}{end}") for stem in stems for end in ("/__init__.py", ".pyi", ".py"))
    return next((file for file in files if file.exists()), None)


def in_module(module, name):
    """The definitions behind a module's name, or None if it has no such name."""
    for statement in _tree(module_file(module)).body:
        if name in _bound_by(statement):
            if isinstance(statement, _DEFINITIONS):
                return [(statement, None)]
            origins = (e for e in ast.walk(statement) if isinstance(e, ast.ImportFrom))
            origin = next((e.module for e in origins if name in _bound_by(e)), None)
            is_ours = origin and origin != module and module_file(origin)
            return (is_ours and in_module(origin, name)) or []
    return None


def keywords(node, owner=None):
    """What a call may pass by name. Our `**` arguments go to a constructor, or to make a job."""
    if isinstance(node, ast.ClassDef):
        found = set()
        for each in _statements(node):
            if isinstance(each, ast.AnnAssign):
                found.update(_bound_by(each))
            elif getattr(each, "name", "") == "__init__":
                found |= keywords(each)
        return found
    found = {each.arg for each in (*node.args.args, *node.args.kwonlyargs)}
    if node.args.kwarg and "cls" in found:
        return found | keywords(owner)
    if node.args.kwarg and owner is None and node.name != "__init__":
        (coordinator,) = classes("Coordinator")
        return found | keywords(*attributes(coordinator)["create_job"][0])
    if node.args.kwarg:
        return found | OPTIONS.keys()
    return found
