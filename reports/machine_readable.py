"""JUnit XML and CSV, for pipelines and spreadsheets."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from pydantic import BaseModel
from pydantic_core import to_json

from audit.results.records import Check, Verdict
from audit.text import printable


class Suite(NamedTuple):
    name: str
    verdict: Verdict
    message: str
    checks: Sequence[Check]


def render_junit(results: Sequence[Suite]) -> bytes:
    """JUnit XML in which each suite has a case for its verdict, and one for each check."""
    suites = Element("testsuites")
    for name, verdict, why, checks in results:
        suite = SubElement(suites, "testsuite", name=printable(name))
        cases = [("verdict", {"FAIL": "failure", "INCONCLUSIVE": "error"}.get(verdict), f"{verdict}: {why}")]
        cases += [(c.name, {"failed": "error", "untestable": "skipped"}.get(c.outcome), c.detail) for c in checks]
        for case_name, tag, message in cases:
            case = SubElement(suite, "testcase", classname=printable(name), name=printable(case_name))
            if tag:
                SubElement(case, tag, message=printable(message))
            SubElement(case, "system-out").text = printable(message)
        tags = [tag for _, tag, _ in cases]
        counts = {
            "tests": len(cases),
            "failures": tags.count("failure"),
            "errors": tags.count("error"),
            "skipped": tags.count("skipped"),
        }
        suite.attrib |= {key: str(count) for key, count in counts.items()}
    return tostring(suites, encoding="utf-8", xml_declaration=True)


def render_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([_cell(row[column]) for column in columns] for row in rows)])
    # Without the mark, Excel reads UTF-8 as a legacy code page.
    return text.getvalue().encode("utf-8-sig")


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    if isinstance(value, dict | BaseModel):
        return to_json(value).decode() if value else None
    if not isinstance(value, str):
        return value
    # A spreadsheet would run it as a formula. Some split cells at semicolons, whatever the quotes say.
    return ";".join(
        "'" * part.lstrip(' "').startswith(("=", "+", "-", "@")) + part for part in printable(value).split(";")
    )
