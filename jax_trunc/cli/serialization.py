"""The JSON form of a `Report`. Its keys are a stored format."""

from ..testing import Report
from ..testing.comparison import format_decimal, format_hex

_VALUES = ("input", "expected", "actual")


def serialize_report(report: Report) -> dict[str, object]:
    """Values are strings, since JSON has no NaN or infinity."""
    return {
        "ok": report.ok,
        "total": report.total,
        "differences": report.differences,
        "kinds": report.kinds,
        "not_judged": report.not_judged,
        "cause": report.cause,
        "fault": report.fault,
        "examples": [
            {
                "index": example.at,
                **{
                    name: {"value": format_decimal(value), "hex": format_hex(value)}
                    for name, value in zip(_VALUES, example[1:], strict=True)
                    if value is not None
                },
            }
            for example in report.examples
        ],
    }
