"""Runs the README and each page of the guide, from top to bottom in an empty folder.

A `yaml` block is saved under the name in its first line. `sh` and `python` blocks must succeed. The
lines of a `console` block must be in its commands' output, in order. A `sh manual` block needs a GPU,
a cluster or a build, so its `ringwright` commands are only parsed.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guide").glob("*.md"))]
BLOCK = re.compile(r"^```(.*?)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Guide(unittest.TestCase):
    def run_in(self, folder, command, statuses=(0,)):
        variables = {**os.environ, "RINGWRIGHT_SOCKET_IFNAME": "=lo"}
        finished = subprocess.run(
            command, cwd=folder, env=variables, capture_output=True, encoding="utf-8", check=False
        )
        self.assertIn(finished.returncode, statuses, finished)
        return finished.stdout

    def check_output(self, folder, text):
        for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            command, *excerpt = part.splitlines()
            output = self.run_in(folder, ["sh", "-c", command], statuses=(0, 1))
            rest = iter(output.splitlines())
            self.assertTrue(excerpt)
            for line in excerpt:
                self.assertTrue(line in rest, f"{line!r} is not in\n{output}")

    def parse_commands(self, folder, text):
        for command in re.findall(r"(?:^| )(ringwright \w.*)", text, re.MULTILINE):
            words = shlex.split(command.split(" -- ")[0], comments=True)
            self.run_in(folder, [*words, "--help"])

    def follow(self, page, folder):
        blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
        self.assertTrue(blocks)
        for kind, text in blocks:
            if kind == "yaml":
                Path(folder, text.split()[1]).write_text(text, encoding="utf-8")
            elif kind == "sh":
                self.run_in(folder, ["sh", "-ec", text])
            elif kind == "python":
                self.run_in(folder, [sys.executable, "-c", text])
            elif kind == "console":
                self.check_output(folder, text)
            else:
                self.assertEqual(kind, "sh manual")
                self.parse_commands(folder, text)

    def test_every_page_does_what_it_says(self):
        self.assertGreater(len(PAGES), 5)
        for page in PAGES:
            with self.subTest(page.name), tempfile.TemporaryDirectory() as folder:
                self.follow(page, folder)

    def test_every_link_has_its_target(self):
        for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
            for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
                text = (page.parent / path if path else page).read_text("utf-8")
                headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                self.assertIn(anchor, ["", *anchors], f"{page.name} links to {path}")
