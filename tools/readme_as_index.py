"""A hook for MkDocs: the README is the site's first page."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File


def on_files(files: Any, config: Any) -> Any:
    text = (Path(config.docs_dir).parent / "README.md").read_text(encoding="utf-8")
    text = re.sub(r"\[([^\]]*)\]\((?!docs/|https?:)[^)]*\)", r"\1", text)  # those files are not on the site
    files.append(File.generated(config, "index.md", content=text.replace("](docs/", "](")))
    return files
