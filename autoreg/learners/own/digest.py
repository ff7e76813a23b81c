"""What identifies a module or a command, the same in every process. A study goes on only while that stays the same."""

import ast
import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from autoreg.learners.identity import digest_of

_SOURCE_SUFFIXES = {".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".cfg", ".ini"}
_OUTPUT_OPTION = re.compile(r"-.*(out|log|save|result|metric|report).*")


def starting_point(model: Any) -> list[Any]:
    """What the training of a module starts from. Fresh random weights differ from call to call, and so does the new
    head on a model from the hub, but neither changes what a score means."""
    from autoreg.learners.torch.inspect.init import configs_of, looks_pretrained

    sources = [source for module in model.modules() if (source := vars(module).get("name_or_path"))]
    weights = sources or (list(model.state_dict().values()) if looks_pretrained(model) else None)
    layers = [type(module) for module in model.modules()]
    configs = [config.to_dict() for config in configs_of(model)]
    return [repr(model), layers, configs, [p.requires_grad for p in model.parameters()], weights]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of_command(command: Sequence[str], folder: Path) -> str:
    """Of its words, the scripts and configuration files that they name, and the local modules that those import."""
    sources: dict[Path, str] = {}
    for option, word in pairwise(["", *command]):
        if word.startswith("-") and "=" in word:
            option, word = word.split("=", 1)
        if option == "-m":
            for path in _module_files(f"{word}.__main__", folder):
                _read_source(path, folder, sources)
        elif Path(word).suffix in _SOURCE_SUFFIXES and not _names_output(option, word):
            _read_source(folder / word, (folder / word).parent, sources)
    return digest_of([Path(command[0]).name, *command[1:], *sources.values()])


def _names_output(option: str, word: str) -> bool:
    """A file that the command writes changes with every trial."""
    return not word.endswith((".py", ".sh")) and bool(_OUTPUT_OPTION.fullmatch(option))


def _module_files(name: str, root: Path) -> Iterator[Path]:
    """Every file that importing the dotted name could run."""
    for part in name.split("."):
        root /= part
        yield from (root.parent / f"{part}.py", root / "__init__.py")


def _read_source(path: Path, root: Path, sources: dict[Path, str]) -> None:
    if path in sources or not path.is_file():
        return
    text = path.read_bytes()
    sources[path] = _hash(text)
    try:
        tree = ast.parse(text if path.suffix == ".py" else "")
    except SyntaxError:  # running it will say so
        return
    sources[path] = _hash(ast.dump(tree).encode()) if tree.body else sources[path]  # comments change nothing
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = path.absolute().parents[level - 1] if (level := getattr(node, "level", 0)) else root
            for alias in node.names:
                name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                for file in _module_files(name, start):
                    _read_source(file, root, sources)
