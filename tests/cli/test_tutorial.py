"""The commands of the extraction tutorial. Its Python examples run with those of the other pages."""

import re
from pathlib import Path

from tests.cli.running import run

PAGE = (Path(__file__).parents[2] / "docs/tutorial-extraction.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def test_the_commands_run_on_the_files_that_the_tutorial_makes():
    exec("".join(blocks("python")[:2]), {})
    printed = ""
    for line in "".join(blocks("sh")).splitlines():
        piped, command = re.fullmatch(r'(?:echo "(.*)" \| )?torchlinear (.*)', line).groups("")
        printed += run(command, piped).out
    assert '"text": "Elena Rossi"' in printed
    assert "Beacon Telecom" in Path("errors.html").read_text(encoding="utf-8")
    assert Path("first-small.model").stat().st_size <= 60_000
