"""An Ansible inventory read without Ansible: its files, and the variable folders beside them."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from killswitch.init.ansible.graph import Graph, Variables
from killswitch.init.ansible.ini import read_ini
from killswitch.init.ansible.tree import load_yaml, read_tree
from killswitch.inventory import InventoryError, Problem, limits
from killswitch.inventory.decoding import decode
from killswitch.inventory.limits import Refused

_YAML = (".yml", ".yaml", ".json")
_SKIPPED = re.compile(r"\..*|.*(~|\.(bak|cfg|md|orig|pyc|retry|rst|swp|txt))|(group|host)_vars|vars_plugins")


def read_files(path: Path) -> Graph:
    """The inventory in a file, or in all the files of a folder. Raises InventoryError."""
    graph = Graph()
    for file in _files(path):
        with blaming(file):
            _read_source(file, graph)
    folder = path if path.is_dir() else path.parent
    for kind, names, found in (
        ("group", graph.groups, graph.group_files),
        ("host", graph.hosts, graph.host_files),
    ):
        for name, file in _variable_files(folder / f"{kind}_vars"):
            if name in names:
                found[name].update(_variables(file, graph))
    return graph


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn what goes wrong into an InventoryError that names the file."""
    try:
        yield
    except Refused as refusal:
        raise InventoryError([Problem(str(path), refusal.line, "", refusal.message)]) from None
    except OSError as error:
        message = f"it cannot be read ({error.strerror}); check the path and its mode"
        raise InventoryError([Problem(str(path), 0, "", message)]) from None
    except ValueError as error:
        raise InventoryError([Problem(str(path), 0, "", str(error))]) from None


def _files(path: Path) -> Iterator[Path]:
    with blaming(path):
        if not path.is_dir():
            yield path
            return
        entries = sorted(entry for entry in path.iterdir() if not _SKIPPED.fullmatch(entry.name))
    for entry in entries:
        yield from _files(entry)


def _text(file: Path) -> str:
    with file.open("rb") as stream:
        data = stream.read(limits.BYTES + 1)
    if len(data) > limits.BYTES:
        raise ValueError(
            f"it is over {limits.BYTES // 1_000_000} MB; split the fleet into several inventories"
        )
    return decode(data)


def _read_source(file: Path, graph: Graph) -> None:
    text = _text(file)
    if text.startswith(("#!", "$ANSIBLE_VAULT")):
        raise ValueError("only Ansible can read a script or a vault; install ansible-core")
    first = re.search(r"(?m)^[ \t]*([^#;\s].*)", text)
    if file.suffix.lower() in _YAML or (first and re.match(r"---|\{|[^\s=\[]+:(\s|$)", first[1])):
        data, repeats = load_yaml(text)
        graph.notes += [f"{file.name}:{line}: {why}" for line, why in repeats]
        read_tree(data, graph)
    else:
        read_ini(text, graph)


def _variable_files(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each file with the host or group that it is for: NAME, NAME.yml, or anything under NAME/."""
    for entry in _files(folder) if folder.is_dir() else ():
        top = entry.relative_to(folder).parts[0]
        if top == entry.name:
            yield entry.stem if entry.suffix in _YAML else top, entry
        elif entry.suffix in ("", *_YAML):
            yield top, entry


def _variables(file: Path, graph: Graph) -> Variables:
    with blaming(file):
        if (text := _text(file)).startswith("$ANSIBLE_VAULT"):
            graph.notes.append(f"{file}: it is encrypted, so any address, user or key in it is missing")
            return {}
        data, _ = load_yaml(text)
        if not isinstance(data, dict | None):
            raise ValueError("it is not a mapping; write `key: value` lines")
    return data or {}
