"""Rules of the source that no other test would notice being broken."""

import re
from pathlib import Path

import raynas

SOURCES = {file: file.read_text() for file in Path(raynas.__file__).parent.rglob("*.py")}
PRIVATE = re.compile(
    r"\b(torch|ray)(\.\w+)*\._[a-z]|from (torch|ray)\S* import .*\b_[a-zA-Z]|"
    r"(?<!self)\._(modules|parameters|buffers|forward_\w*hooks|conv_forward|version|schema)\b|unittest"
)


def test_other_libraries_private_names_are_used_in_one_folder_alone():
    users = {file.parent.name for file, text in SOURCES.items() if PRIVATE.search(text)}
    assert users == {"private"}
