"""The budget's checks as JUnit XML, which CI systems show as test results."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from lpconvert.report import summary
from lpconvert.report.text import exclude_flag, plain
from lpconvert.results import Report


def to_junit(report: Report) -> str:
    model = plain(report.model.path)
    suite = Element("testsuite", name=f"lpconvert {plain(report.command)} {model}")
    advice = _advice(report)
    for check in report.checks:
        subject = check.part or check.output
        name = check.limit_name if subject is None else f"{check.limit_name}: {subject}"
        case = SubElement(suite, "testcase", classname=model, name=plain(name))
        if check.passed:
            SubElement(case, "system-out").text = plain(check.detail)
        else:
            _fail(case, check.detail, advice)
    # The suite's colour must match the exit code, even where no single check explains it.
    if report.passed is False and not summary.failures(report):
        case = SubElement(suite, "testcase", classname=model, name="budget")
        _fail(case, " ".join(report.warnings) or "The budget was missed.", advice)
    elif not report.checks or report.passed is None:
        case = SubElement(suite, "testcase", classname=model, name="budget")
        if report.passed is None:
            SubElement(case, "skipped", message=plain(f"Not gated. {report.measured.detail}"))
    facts = [*summary.facts(report), ("Warning", report.warnings)]
    notes = [plain(f"{label}: {line}") for label, lines in facts for line in lines]
    SubElement(suite, "system-out").text = "\n".join(notes)
    suite.set("skipped", str(len(suite.findall(".//skipped"))))
    return junit_text("lpconvert", suite)


def junit_text(name: str, suite: Element) -> str:
    """A document of one suite, with its cases counted."""
    root = Element("testsuites", name=name)
    root.append(suite)
    for key, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        for element in (root, suite):
            element.set(key, str(len(suite.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _fail(case: Element, message: str, advice: list[str]) -> None:
    failure = SubElement(case, "failure", message=plain(message))
    failure.text = "\n".join(map(plain, [message, *advice]))


def _advice(report: Report) -> list[str]:
    lines = []
    if (overflow := summary.first_overflow(report)) is not None:
        lines.append(f"First overflow: {overflow}")
    if report.worst_nodes:
        flags = " ".join(map(exclude_flag, report.worst_nodes))
        lines.append(f"To keep the nodes that add the most error in fp32: {flags}")
    return lines
