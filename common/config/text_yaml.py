"""YAML that people write by hand."""

from typing import Any

import yaml


class TextLoader(yaml.BaseLoader):
    """Keeps every value as text, since the labels `no` and `01` are not False and 1, and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key is given twice", problem_mark=node.start_mark)
        return {key: value for key, value in mapping.items() if value not in ("", "null", "~")}
