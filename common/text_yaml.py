"""YAML that people write by hand."""

from pathlib import Path
from typing import Any

import yaml

from cxrfed.common.errors import InputError


class TextLoader(yaml.BaseLoader):
    """Keeps every value as text, since the labels `no` and `01` are not False and 1, and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping, lines = super().construct_mapping(node, deep), dict[str, int]()
        for key, _ in node.value:
            if key.value in lines:
                where = f"in lines {lines[key.value]} and {key.start_mark.line + 1}"
                raise InputError(f"`{key.value}:` is given twice, {where}. Join the two into one.")
            lines[key.value] = key.start_mark.line + 1
        return {key: value for key, value in mapping.items() if value not in ("", "null", "~")}


def parse_yaml(content: bytes, file: Path) -> Any:
    try:
        return yaml.load(content, TextLoader)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{file}: is not valid YAML at line {line} ({error.problem}). Indent with spaces, put a space after each "
            "colon, and put single quotation marks around a value that holds * or a backslash."
        ) from error
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise InputError(
            f"{file}: is not plain YAML text. Save it as UTF-8, without deep nesting or \\U escapes."
        ) from error
