"""Read the Markdown pages and find their Python code blocks."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parent.parent
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read_page(page):
    return page.read_text(encoding="utf-8")
