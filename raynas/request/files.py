"""Settings written as YAML."""

from pathlib import Path
from typing import Any

import yaml

from raynas.errors import RaynasError

MAX_BYTES, MAX_DEPTH = 64 * 1024, 10


class _Loader(yaml.BaseLoader):
    """Leaves values as text for their settings to read: `010` is 10, and `no` may be a name."""

    depth = -1  # the document itself is no level

    def construct_scalar(self, node: Any) -> Any:
        text = super().construct_scalar(node)
        return None if node.style is None and text in ("", "~", "null") else text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        names = [key.value for key, _ in node.value]
        if len(mapping) < len(names):
            raise yaml.YAMLError(f"{max(names, key=names.count)!r} is given twice")
        return {name: value for name, value in mapping.items() if value is not None}

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few of them can stand for gigabytes
            raise yaml.YAMLError("aliases (*name) are not supported; write the value out")
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def read_settings(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise yaml.YAMLError(f"it is over {MAX_BYTES // 1024} KB; images go to --data")
        values = yaml.load(content, _Loader)
    except (OSError, yaml.YAMLError) as error:
        reason = error.strerror if isinstance(error, OSError) else " ".join(str(error).split())
        reason = str(reason).replace(' in "<byte string>",', " at")
        raise RaynasError(f"cannot read settings from {file}: {reason}") from None
    if not isinstance(values, dict):
        raise RaynasError(f"{file} should hold settings as YAML, in lines such as `data: photos/`")
    return values
