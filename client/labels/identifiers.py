"""Patient ids and accession numbers, as spreadsheets and anonymisers leave them."""

import re
import unicodedata
from collections.abc import Collection

_PLACEHOLDER = re.compile(
    r"[\W_]*+(n[/.]?a|nan|nat|none|null|nil|unk(nown)?|missing|tbd|x{3,}|no[ _-]?id|not[ _-]?(available|known)"
    r"|anon(ym[a-z]*)?([ _-]?(id|patient))?|de-?identified|removed|redacted|patient([ _-]?id)?"
    r"|unbekannt|inconnu)?[\W_]*"
    r"|#(nv|[a-z/]+0?[!?])"  # Excel's errors, such as #REF! and #DIV/0!
)
# An apostrophe, or ="...", keeps Excel from reading an id as a number.
_PROTECTED = re.compile(r"""'([^']*)'?|="(.*)\"""")
_WHOLE_NUMBER = re.compile(r"([1-9]\d{0,2}([,.'])\d{3}(?:\2\d{3})*|\d+(?: \d+)*)(?:[.,]0+)?", re.ASCII)
_THREE_ZEROS = re.compile(r"""(?:'|=")?(\d+)[.,]000['"]?""", re.ASCII)  # decimals, or thousands
# Without a decimal mark or a plus, 12e45678 is a hexadecimal id.
_SCIENTIFIC = re.compile(r"(\d)(?:[.,](\d+)e\+?|e\+)(\d{1,3})", re.ASCII)
# FHIR's Patient/4101 and system|4101, a URN, and HL7's 4101^^^HOSPITAL.
_REFERENCE = re.compile(
    r"(?:\S*/)?(?:Patient|ImagingStudy)/([^/\s]+)(?:/_history/\S+)?|(?:Patient\?identifier=|https?:|urn:)[^|\s]*\|(\S+)"
    r"|urn:(?:uuid|oid):(\S+)|([^\s^]*\d[^\s^]*)\^\w?\^.*",
    re.IGNORECASE,
)


def bare_id(text: str) -> str:
    """The id that a reference points to."""
    match = _REFERENCE.fullmatch(text) if 0 < len(text) < 300 and not text.isdigit() else None
    return match[match.lastindex or 0] if match else text


def is_rounded(text: str) -> bool:
    """Whether a spreadsheet has dropped digits, as in 1.67683E+15."""
    match = _SCIENTIFIC.fullmatch(text.casefold())
    return match is not None and len((match[2] or "")[:14]) < int(match[3])


def normal_id(text: str) -> str:
    """One spelling for 4101, 0004101 and 4101.0. Empty if the text is no id."""
    if not text or (text.isascii() and text.isdigit()):
        return text.lstrip("0") or text[:1]
    text = unicodedata.normalize("NFKC", text).casefold().strip(" \t\0\ufeff\u200b")
    if protected := _PROTECTED.fullmatch(text):
        text = protected[1] or protected[2] or ""
    if _PLACEHOLDER.fullmatch(text) or is_rounded(text):
        return ""
    if number := _SCIENTIFIC.fullmatch(text):
        decimals, exponent = number[2] or "", int(number[3])
        if not decimals[exponent:].strip("0"):
            return (number[1] + decimals[:exponent]).lstrip("0") or "0"
    if number := _WHOLE_NUMBER.fullmatch(text):
        return re.sub(r"\D", "", number[1]).lstrip("0") or "0"
    return text


def possible_ids(text: str) -> set[str]:
    """`normal_id`, and for 101.000 also 101."""
    match = _THREE_ZEROS.fullmatch(text)
    return {normal_id(text), normal_id(match[1])} if match else {normal_id(text)}


def without_decimals(column: Collection[str]) -> dict[str, str]:
    """101 for 101.000, if the column's other numbers show that these zeros are no thousands."""
    matches = (_THREE_ZEROS.fullmatch(text) for text in column if "000" in text and _WHOLE_NUMBER.fullmatch(text))
    found = {match[0]: match[1] for match in matches if match}
    other_numbers = (text for text in column if text not in found and _WHOLE_NUMBER.fullmatch(text))
    are_decimals = (len(found) > 1 and not any(other_numbers)) or any(len(whole) > 3 for whole in found.values())
    return found if are_decimals else {}


def loose_id(text: str) -> str:
    """`normal_id` without punctuation and with no zeros before any number, for where a miss is worse than a match."""
    if text.isascii() and text.isdigit():
        return normal_id(text)
    return re.sub(r"(?<!\d)0+(?=\d)", "", re.sub(r"[\W_]", "", normal_id(text)))
