"""Convert the Netflix Prize format, in which a line such as `17:` starts an item's rows."""

import re
from pathlib import Path

from distmc.io.formats.table import create_temp_path
from distmc.io.formats.text import TextFile

START = re.compile(r"\d+:\s+\d+(?P<rating>,[\d.]+(?![\d-]))?(?P<time>,[\d-]+)?(\s|$)")


def convert_to_csv(text: TextFile, start: str, temp_dir: Path) -> TextFile:
    """Return a CSV copy of `text` with the item id in each row, preserving line numbers."""
    fields, item = START.match(start).groupdict(), ""  # type: ignore[union-attr]
    with (path := create_temp_path(temp_dir)).open("w", errors="surrogateescape") as output:
        output.write(",".join(["item", "user", *filter(fields.get, fields)]))
        for line in map(str.strip, text.iterate_lines()):
            if line.endswith(":"):
                item, line = line[:-1], ""
            output.write(f"{item},{line}\n" if line else "\n")
    return TextFile(path, text.encoding)
