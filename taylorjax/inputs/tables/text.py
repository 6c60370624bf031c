"""Text that stands for something else: numbers, dates, or a known label in another spelling."""

import datetime
import re
import sys

import numpy as np

from taylorjax.inputs.tables.columns import Column, Kind, as_numbers, label_text

# With no more values than this, a column does about as well as categories as it would as numbers.
FEW_VALUES = 16
# Cells that do not fit are strays if they are at most this share of the column's distinct values, or this many.
STRAY_SHARE, STRAY_COUNT = 0.05, 3
# Digits of one width from this length on are codes, such as postcodes.
CODE_WIDTH = 5

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_DRESSED_NUMBER = re.compile(r"[-+−]?[$€£]?\d+([,. ]\d{3})*([.,]\d+)? ?[%€]?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_OTHER_DATE = re.compile(
    rf"(\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d|\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[- ]{_MONTH}[- ,]+\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})([T ,]+\d.*)?",
    re.IGNORECASE,
)
_ISO_MONTH = re.compile(r"\d{4}-(0[1-9]|1[0-2])")
_MISSING_MARKS = {"", "?", "-", "--", ".", "na", "n/a", "#n/a", "nan", "null", "none", "missing"}


def as_meant(column: Column, name: str) -> Column:
    """The column as a first fit takes it. Text that may be numbers or dates is read as such, or refused."""
    column = column if column.declared else as_numbers(column)
    if column.kind != "category" or column.declared:
        return column
    texts = [label_text(label).strip() for label in column.labels]
    dates = [text for text in texts if _OTHER_DATE.fullmatch(text) or _ISO_DATE.fullmatch(text)]
    if len(texts) > FEW_VALUES and all(map(_ISO_MONTH.fullmatch, texts)):
        return parsed(column, "date", name)
    if dates and _are_most(dates, texts):
        return parsed(column, "date", name)
    numbers = [text for text in texts if _NUMBER.fullmatch(text) or _DRESSED_NUMBER.fullmatch(text)]
    if len(numbers) < 2 or _are_codes(numbers) or not _are_most(numbers, texts):
        return column
    strays = sorted(set(texts) - set(numbers))
    if len(numbers) > FEW_VALUES:
        suspects = strays or [text for text in numbers if not text.lstrip("-").isdigit()]
    else:
        suspects = strays if {text.casefold() for text in strays} <= _MISSING_MARKS else []
    for cell in suspects[:1]:
        raise _refusal(column, name, "number", texts.index(cell))
    return column


def parsed(column: Column, kind: Kind, name: str) -> Column:
    """A column of text as numbers, or as dates in the order year, month, day. Other orders cannot be told apart."""
    values: list[object] = []
    for place, text in enumerate(label_text(label).strip() for label in column.labels):
        try:
            if kind == "date" and _ISO_MONTH.fullmatch(text):
                text += "-01"
            if not (_ISO_DATE if kind == "date" else _NUMBER).fullmatch(text):
                raise ValueError(text)
            values.append(datetime.datetime.fromisoformat(text) if kind == "date" else float(text))
        except ValueError:
            raise _refusal(column, name, kind, place) from None
    return as_numbers(column._replace(labels=tuple(values)))


def number_in(text: str) -> int | float | None:
    """The number that a label spells, if any."""
    text = {"true": "1", "false": "0"}.get(text.strip().casefold(), text.strip())
    if not _NUMBER.fullmatch(text):
        return None
    return (
        int(text)
        if text.lstrip("+-").isdigit() and len(text) < sys.int_info.str_digits_check_threshold
        else float(text)
    )


def _are_most(fitting: list[str], texts: list[str]) -> bool:
    strays = set(texts) - set(fitting)
    unmarked = sum(text.casefold() not in _MISSING_MARKS for text in strays)
    return unmarked <= max(STRAY_SHARE * len(texts), STRAY_COUNT if len(fitting) > FEW_VALUES else 0)


def _are_codes(numbers: list[str]) -> bool:
    if not all(map(str.isdigit, numbers)):
        return False
    widths = set(map(len, numbers))
    return any(text[0] == "0" and len(text) > 1 for text in numbers) or (
        len(widths) == 1 and min(widths) >= CODE_WIDTH
    )


def _refusal(column: Column, name: str, kind: Kind, place: int) -> ValueError:
    convert = (
        "pd.to_datetime(column, format=..., errors='coerce')"
        if kind == "date"
        else "pd.to_numeric(column, errors='coerce')"
    )
    return ValueError(
        f"{name} holds {kind}s as text, with {column.labels[place]!r} at row {np.argmax(column.values == place)}. "
        f"Convert it, as with {convert}, or if these are labels, fit with a categorical dtype"
    )
