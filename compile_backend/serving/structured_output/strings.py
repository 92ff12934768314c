"""The texts that a string's schema allows, as a terminal. llguidance has this only for JSON, quotes included."""

from llguidance import regex_to_lark

from accelerate_awq.serving.parsers.schemas import SchemaError
from accelerate_awq.serving.request import Json
from accelerate_awq.serving.structured_output.lark import TEXT, DialectError, either, quoted, repeated

KEYWORDS = {"type", "enum", "minLength", "maxLength", "pattern", "format"}

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?(Z|[+-]{_MINUTE})"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_GROUPS = f"({_GROUP}(:{_GROUP}){{0,%d}})?"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_URI_PART = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_GROUPS % n}::{_GROUPS % (5 - n)}" for n in range(6))]),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def texts_of(branch: Json) -> str:
    unknown = branch.keys() - KEYWORDS
    if unknown:
        raise DialectError(f"this model writes strings without quotes, which cannot be held to {min(unknown)}")
    conditions = [with_length(branch, "/(?s:.)/") if branch.keys() & {"minLength", "maxLength"} else TEXT]
    if "enum" in branch:
        conditions.append(either([quoted(text) for text in branch["enum"]]))
    if "pattern" in branch:
        conditions.append(_search(branch["pattern"]))
    if "format" in branch:
        if branch["format"] not in _FORMATS:
            raise SchemaError(f"the format {str(branch['format'])[:100]!r} is not known")
        conditions.append(regex(_FORMATS[branch["format"]]))
    return " & ".join(f"({condition})" for condition in conditions)


def with_length(branch: Json, character: str) -> str:
    least, most = bounds(branch, "minLength", "maxLength")
    return repeated(character, least, most) or '""'


def bounds(branch: Json, lower: str, upper: str) -> tuple[int, int | None]:
    least = int(branch.get(lower, 0))
    most = int(branch[upper]) if upper in branch else None
    if least < 0 or (most is not None and most < least):
        raise SchemaError(f"no value fits its {lower} and {upper}")
    return least, most


def regex(pattern: str) -> str:
    """As in JSON schemas, digits and word characters are ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _search(pattern: str) -> str:
    """A pattern may match anywhere, unless it is anchored."""
    if "^" in pattern[1:].replace("[^", "") or "$|" in pattern:  # each of its alternatives has its own anchors
        return regex(pattern)
    before = "" if pattern.startswith("^") else TEXT
    after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else TEXT
    return f"{before} {regex(pattern)} {after}" if pattern else TEXT
