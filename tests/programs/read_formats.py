"""Reads dltop's outputs with other people's parsers. Arguments: the JSON schema, and the markup."""

import json
import re
import sys
from pathlib import Path
from urllib.parse import unquote

import jsonschema
from junitparser import JUnitXml
from markdown_it import MarkdownIt
from sarif_pydantic import Sarif

schema, markup = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]

for name, failures, errors in [("report", 2, 0), ("check", 2, 0), ("none", 0, 1)]:
    jsonschema.validate(json.loads(Path(f"{name}.json").read_text()), schema)

    junit = JUnitXml.fromfile(f"{name}.junit")
    declared = (junit.tests, junit.failures, junit.errors)
    junit.update_statistics()
    assert (
        declared == (junit.tests, junit.failures, junit.errors) == (junit.tests, failures, errors)
    )

    (run,) = Sarif.model_validate_json(Path(f"{name}.sarif").read_text()).runs
    assert run.invocations[0].execution_successful == (errors == 0)
    if name == "none":
        continue

    texts = [result.text for suite in junit for case in suite for result in case.result]
    assert any(markup in text for text in texts)

    for result in run.results:
        uri = result.locations[0].physical_location.artifact_location.uri
        assert re.fullmatch(r"[\w.%~/-]+", uri) and markup in unquote(uri), uri
        link = r"(?<!\\)\[(?:\\.|[^\\\]])*\]\((\d+)\)"
        linked = [int(number) for number in re.findall(link, result.message.text)]
        assert linked == [each.id for each in result.related_locations or []]
        rest = re.sub(link, "", result.message.text)
        assert not re.search(r"(?<!\\)\[|(?<!\{)\{0", rest), rest

    html = MarkdownIt("commonmark").enable("table").render(Path(f"{name}.markdown").read_text())
    tags = set(re.findall(r"<(\w+)", html))
    assert all(re.fullmatch("h[23]|ul|li|p|pre|code|t(able|head|body|r|h|d)", tag) for tag in tags)
    assert html.count("<pre>") == 2 and html.count("<table>") == 1
    assert "&lt;img src=x&gt;" in "".join(re.findall(r"<td.*</td>", html))

    lines = Path(f"{name}.github").read_text().splitlines()
    commands = [re.fullmatch(r"::(error|warning|notice) ([^:]*)::(.*)", line) for line in lines]
    properties = dict(each.split("=", 1) for each in commands[0][2].split(","))
    assert all(commands) and markup in unquote(properties["file"])

print("all read")
