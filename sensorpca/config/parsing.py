"""YAML text to plain values, with bounded size and depth."""

from typing import Any

import yaml

from sensorpca.util.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 50


def parse_yaml(text: bytes | str, source: str) -> Any:
    """Raises UserError, prefixed with `source`, for invalid YAML or one that exceeds a limit."""
    # PyYAML's own messages quote the line, which may hold a password.
    try:
        return yaml.load(text, _Loader)
    except UserError as error:
        raise UserError(f"{source}, {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not text in UTF-8 or UTF-16: save it as UTF-8") from None
    except RecursionError, ValueError:
        raise UserError(f"{source} is nested too deeply or holds an impossible value") from None


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        # Before construction, which expands merge keys in place.
        _validate_nodes(node)
        return super().construct_document(node)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        """Keep 17:30 as a string, which YAML 1.1 would parse as a base-60 integer."""
        return node.value if ":" in node.value else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
# Dates stay strings, so that the error for an invalid one can name its key.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _validate_nodes(root: yaml.Node) -> None:
    """Check the limits and duplicate keys, visiting an anchored node once per alias.

    A node counts as one byte plus the length of its scalar, so `MAX_BYTES` bounds the time too.
    """
    size = 0
    stack = [(root, 0)]
    while stack:
        node, depth = stack.pop()
        children = _get_children(node)
        size += len(node.value) if isinstance(node, yaml.ScalarNode) else len(children)
        if depth > MAX_DEPTH:
            raise UserError(
                f"line {node.start_mark.line + 1}: an alias refers to its own anchor, or values"
                f" are nested more than {MAX_DEPTH} levels deep"
            )
        if size > MAX_BYTES:
            raise UserError(
                f"line {node.start_mark.line + 1}: aliases expand to over {MAX_BYTES >> 20} MiB,"
                " too large for a config"
            )
        stack += [(child, depth + 1) for child in children]


def _get_children(node: yaml.Node) -> list[yaml.Node]:
    """A sequence's items, or a mapping's keys and values. Raises for a duplicate key."""
    if not isinstance(node, yaml.MappingNode):
        return node.value if isinstance(node, yaml.SequenceNode) else []
    names = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in names:
                problem = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            names.add(key.value)
    return [child for pair in node.value for child in pair]
