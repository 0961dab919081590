"""Check every step of the derivation, and write the Markdown page if `--page` is set."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .chapters import CHAPTERS
from .claims import Chapter
from .markdown import enumerate_steps, format_assumptions, render_page


def check_chapters(chapters: Sequence[Chapter]) -> int:
    """Check each step, print its status, and return the number of failed steps."""
    failure_count = 0
    for chapter_number, chapter in enumerate(chapters, start=1):
        print(f"{chapter_number}. {chapter.title}")
        for step_number, step in enumerate_steps(chapter_number, chapter):
            failure = step.find_failure()
            failure_count += failure is not None
            status, detail = (
                ("FAIL", failure) if failure else ("ok", f"uses {format_assumptions(step)}")
            )
            print(f"  {status:4} {step_number:4} {step.title}: {detail}")
    return failure_count


def main(arguments: Sequence[str] | None = None, chapters: Sequence[Chapter] = CHAPTERS) -> int:
    parser = argparse.ArgumentParser(prog="python -m ineq.proofs", description=__doc__)
    parser.add_argument("--page", type=Path, help="the Markdown file to write")
    page_path = parser.parse_args(arguments).page
    if page_path and (not page_path.parent.is_dir() or page_path.is_dir()):
        parser.error(f"--page must name a file in an existing directory, not {page_path}")
    step_count = sum(len(chapter.steps) for chapter in chapters)
    if failure_count := check_chapters(chapters):
        print(f"{failure_count} of {step_count} steps failed. No page was written.")
        return 1
    print(f"All {step_count} steps hold.")
    if page_path:
        page_path.write_text(render_page(chapters), encoding="utf-8", newline="\n")
        print(f"Wrote {page_path}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
