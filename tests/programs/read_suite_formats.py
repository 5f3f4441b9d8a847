"""Reads a suite's check with other people's parsers. Arguments: the schema, the failing tests."""

import html
import json
import re
import sys
from pathlib import Path
from urllib.parse import unquote

import jsonschema
from junitparser import JUnitXml
from markdown_it import MarkdownIt
from sarif_pydantic import Sarif

schema, failing = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2:]


def plain(message):
    return re.sub(r"\\(.)|([{}])\2", lambda found: found[1] or found[2], message.text)


report = json.loads(Path("check.json").read_text())
jsonschema.validate(report, schema)
(run,) = Sarif.model_validate_json(Path("check.sarif").read_text()).runs
page = MarkdownIt("commonmark").enable("table").render(Path("check.markdown").read_text())
assert "<b>" not in page and "<em>" not in page
cases = [case for suite in JUnitXml.fromfile("check.junit") for case in suite if case.result]
errors = re.findall(r"^::error [^:]*::(.*)", Path("check.github").read_text(), re.MULTILINE)

named = {
    "text": re.findall(r"^FAIL.*", Path("check.text").read_text(), re.MULTILINE),
    "json": [budget["test"] for budget in report["check"]["budgets"] if not budget["passed"]],
    "markdown": [html.unescape(cell) for cell in re.findall(r"<td.*</td>", page)],
    "sarif": [plain(result.message) for result in run.results if result.level == "error"],
    "junit": [case.name for case in cases],
    "github": [unquote(message) for message in errors],
}
for name, texts in named.items():
    for test in failing:
        assert any(test in text for text in texts), (name, test, texts)
    assert not any("test_shapes" in text or "test_overfits" in text for text in texts), name

assert len({case.name for case in cases}) == len(cases) == len(named["json"])
for case in cases:
    assert sum(test in case.result[0].text for test in failing) == 1, case.result[0].text

print("all read")
