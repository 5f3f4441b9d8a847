"""Reads dltop's outputs with other people's parsers. Arguments: the JSON schema, and the markup."""

import json
import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote

import jsonschema
from junitparser import JUnitXml
from markdown_it import MarkdownIt
from sarif_pydantic import Sarif

schema, markup = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]


class Page(HTMLParser):
    """Fails on an element or an attribute that could run or load anything."""

    TAGS = (
        "html|head|meta|title|style|body|header|nav|main|section|article|h[123]|p|div|span|a|b|i|em"
        "|mark|code|pre|small|d[ltd]|ul|li|t(able|body|[rhd])|details|summary|fig(ure|caption)"
        "|label|input|svg|path|rect"
    )
    ATTRIBUTES = (
        "lang|charset|http-equiv|content|name|id|class|title|open|colspan|type|role|aria-label"
        "|data-label|viewbox|preserveaspectratio|d|x|width|height"
    )

    def __init__(self, source):
        super().__init__()
        self.policy, self.tag, self.texts = None, None, {}
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        assert re.fullmatch(self.TAGS, tag), tag
        for key, value in attributes:
            form = {"href": r"#\w+", "style": r"width:[\d.]+%"}.get(key)
            assert re.fullmatch(form, value) if form else re.fullmatch(self.ATTRIBUTES, key), key
        if ("http-equiv", "Content-Security-Policy") in attributes:
            self.policy = dict(attributes)["content"]
        self.tag = tag

    def handle_data(self, data):
        self.texts[self.tag] = self.texts.get(self.tag, "") + data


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

    page = Page(Path(f"{name}.html").read_text())
    assert page.policy.startswith("default-src 'none';")
    assert not re.search(r"url\(|@import", page.texts["style"])
    # In the source, a file's name, a table and a flame graph.
    assert all(markup in page.texts[tag] for tag in ["mark", "p", "td", "input"])

    lines = Path(f"{name}.github").read_text().splitlines()
    commands = [re.fullmatch(r"::(error|warning|notice) ([^:]*)::(.*)", line) for line in lines]
    properties = dict(each.split("=", 1) for each in commands[0][2].split(","))
    assert all(commands) and markup in unquote(properties["file"])

print("all read")
