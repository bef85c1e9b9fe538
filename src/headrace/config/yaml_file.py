"""The --config YAML file. Flags that are given directly override it."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from headrace.config.server_args import SECRETS
from headrace.config.text_file import read_user_text
from headrace.errors import StartupError
from headrace.quoting import first_line

TAG = "tag:yaml.org,2002:"
QUOTED = re.compile(r" '[^']{2,}'")  # a name from the file, quoted in an error; a single character is just syntax


class JsonLoader(yaml.SafeLoader):
    """Reads scalars as JSON would: 1e6 is a number, and a date is text."""


JsonLoader.add_implicit_resolver(f"{TAG}float", re.compile(r"^-?\d+(\.\d*)?[eE][-+]?\d+$"), "-0123456789")
JsonLoader.add_constructor(f"{TAG}timestamp", lambda _, node: node.value)


def read_config(path: Path, name_of: Callable[[str], str]) -> dict[str, Any]:
    """`name_of` maps each spelling of a flag to its canonical name."""
    values: dict[str, Any] = {}
    try:
        for line, key, value in _entries(read_user_text(path)):
            if (name := name_of(key)) == "config":
                raise StartupError(f"Line {line} of {path} names another config file. Only one is read.")
            if name in values:
                raise StartupError(f"Line {line} of {path} sets {key} a second time.")
            if value is None and name in SECRETS:  # or the server would start with no key
                raise StartupError(f"Line {line} of {path} gives {key} no value. Put the value in quotes.")
            values[name] = value
        json.dumps(values)
    except yaml.MarkedYAMLError as error:  # its own wording quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"Line {line} of {path} cannot be read: {QUOTED.sub('', error.problem or '')}.") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not YAML: {first_line(error)}.") from None
    except StartupError:
        raise
    except (TypeError, ValueError):
        raise StartupError(f"{path} has a value that is not text, a number, a list or a mapping.") from None
    return values


def _entries(text: str) -> Iterator[tuple[int, str, Any]]:
    """A plain value stays text, as on a command line. YAML would read a revision 1.10 as 1.1, and a key 007 as 7."""
    loader = JsonLoader(text)
    if (root := loader.get_single_node()) is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise yaml.MarkedYAMLError(problem="it must look like `flag: value`", problem_mark=root.start_mark)
    for key, node in root.value:
        is_text = isinstance(node, yaml.ScalarNode) and node.tag not in (f"{TAG}bool", f"{TAG}null")
        yield key.start_mark.line + 1, str(key.value), node.value if is_text else loader.construct_object(node, True)
