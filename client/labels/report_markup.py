"""A report as an export holds it, to plain text."""

import codecs
import html
import json
import quopri
import re
import unicodedata
from collections.abc import Callable, Iterator
from html.parser import HTMLParser
from urllib.parse import unquote, unquote_plus

import ftfy
import hl7
from striprtf.striprtf import rtf_to_text

_MAX_DEPTH = 3  # as for HTML in JSON in a database dump
_HL7 = hl7.parse("MSH|^~\\&|")  # for its separators
# The libraries get only well-formed escapes, since they drop the text after a stray backslash.
_HL7_ESCAPE = re.compile(
    r"(\\\\?)(?:([HNFRSTE]|X(?:[0-9A-Fa-f]{2})+|x(?:[0-9A-Fa-f]{2})+(?!\\x))"
    r"|(?i:(\.(?:br|sp|fi|nf|in|ti|sk|ce))[ +-]*\d*))\1"
)
_C_ESCAPE = re.compile(r"""\\(?:[\\nrtvf"']|u[0-9A-Fa-f]{4}|x[0-9A-Fa-f]{2}|0[0-7]{2})""")
_TAG = re.compile(r"</[a-z][\w:.-]*\s*>|<(?:br|p|li|div|hr|t[rd]|cr|lf|crlf|input)\b[^<>]*>|<[a-z][^<>]*/>", re.I)
_INLINE = re.compile(r"[abiurt]|em|strong|span|font|su[bp]|mark|small|big|ins|code|tt|label|abbr|content|[rp]pr|nobr")
_HIDDEN = {"head", "style", "script", "del", "s", "strike"}
_LINE_BREAKS = {"br", "lf", "crlf"}
# An element or key of any other name is a heading, or a form's label.
_UNNAMED = re.compile(
    r"p|div|h[1-6r]|[uod]l|li|d[td]|t(?:able|head|body|foot|r)|html|body|pre|center|blockquote|cr|title|section|item"
    r"|lines?|para(?:graph)?|text|name|label|finding|question|value|answer|present|result|field|row|string|content"
)
_MEASURING = r"\w+ing|measures?|of|is|by|to|at|over|about|approx\.?|size[ds]?|lies|sits"
# A tilde before a number means "about", unless the number starts a line.
_ABOUT = re.compile(rf"((?:[ (=]|\b(?:{_MEASURING}) ?)~)(?=\d(?!\d?[.)] ))|(\b(?:{_MEASURING}) ~)(?= \d)|~", re.I)
_LINE_END = re.compile(
    r"\r+\n?| // |[¶↵⏎␍␊␤]+|\^M(?![a-z])\n?|\^(?!\d)|\\\.?br\b\\?|(?:`r)?`n"
    r"|(?:#\((?:cr|lf)\))+|(?:\+?(?i:cha?r)\(1[03]\)\+?)+"
)
# Commands that a dictation system failed to obey. A "new line" may also be a catheter.
_SPOKEN = re.compile(
    r" ?[<\[{(]?\b(?:(?P<line>(?:new|next) ?paragraph|next line|newline"
    r"|(?<!\ba )(?<!\bthe )new line(?! (?:is|has|in|on|tip|placement|ends|or)\b))"
    r"|(?P<stop>full stop|period(?! of\b)(?![^.]*\.))|(?P<comma>comma)"
    r"|(?<=[ns] )(?P<colon>colon(?![^.]*\.)))\b[>\]})]?",
    re.IGNORECASE,
)
_SPOKEN_AS = {"line": "\n", "stop": ".", "comma": ",", "colon": ":"}
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
    | dict.fromkeys([*map(chr, range(0xD800, 0xE000)), "\ufffd", "\0"], " ")
    | {"’": "'", "“": '"', "”": '"'}
)


class DamagedMarkup(Exception):
    pass


def _label(name: str) -> str:
    return "" if _UNNAMED.fullmatch(name.lower()) else f"{name}: "


class _TaggedText(HTMLParser):
    """The text of HTML or XML, with a line for each block and a tab between the cells of a table."""

    def __init__(self) -> None:
        super().__init__()
        self.parts = ["\n"]
        self.hidden_by = ""
        self.in_cell = False

    def _separate(self) -> None:
        if not self.parts[-1].rstrip(" ").endswith("\n"):
            self.parts.append("\t" if self.in_cell else "\n")

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        tag, given = tag.rpartition(":")[2], dict(attrs)
        if self.hidden_by or tag in _HIDDEN:
            self.hidden_by = self.hidden_by or tag
        elif tag in _LINE_BREAKS:
            self.parts.append("\n")
        elif tag in ("td", "th", "tr"):
            self.in_cell = tag != "tr"
            self._separate()
        elif tag == "input" and given.get("type") in ("checkbox", "radio"):
            self.parts.append("[x] " if "checked" in given else "[ ] ")
        elif not _INLINE.fullmatch(tag):
            self._separate()
            name = given.get("label") or given.get("name") or given.get("title") or tag
            if text := _label(name) + (given.get("value") or given.get("present") or ""):
                self.parts.append(text)

    def handle_endtag(self, tag: str) -> None:
        tag = tag.rpartition(":")[2]
        self.in_cell &= tag not in ("tr", "table")
        if self.hidden_by:
            self.hidden_by = "" if tag == self.hidden_by else self.hidden_by
        elif tag == "br" or not _INLINE.fullmatch(tag):
            self._separate()

    def handle_data(self, data: str) -> None:
        if not self.hidden_by and (data := data.lstrip() if self.parts[-1].endswith(("\n", "\t")) else data):
            self.parts.append(data)


def _from_tags(text: str) -> str:
    parser = _TaggedText()
    parser.feed(re.sub(r"<(?![^<>]*>|!--)", "&lt;", text.replace("<![CDATA[", "").replace("]]>", "")))
    parser.close()
    return "".join(parser.parts)


def _json_lines(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (_label(key) + "\n".join(_json_lines(each)) for key, each in value.items())
    elif isinstance(value, list):
        yield from (line for each in value for line in _json_lines(each))
    else:
        yield "" if value is None else str(value)


def _from_json(text: str) -> str:
    try:
        return "\n".join(_json_lines(json.loads(text, strict=False)))
    except ValueError:  # a list as Python or PostgreSQL writes it
        return re.sub(r"""^(?:[\[{]+|b)["']|["'][\]}]*$|["'], ?["']""", "\n", text).replace("': '", ": ")


def _from_segments(text: str) -> str:
    """The values of a message's OBX segments, each under its name."""
    lines, last = [], ""
    for segment in re.split(r"\bOBX(?=\|)", text)[1:]:
        fields = [*segment.split("|"), *[""] * 5]
        name = "Addendum" if "ADT" in fields[3] else [*fields[3].split("^"), ""][1]
        lines += [f"{name}:"] if name and name != last else []
        lines.append(fields[5].rstrip("\r\n"))
        last = name
    return "\n".join(lines)


def _from_hl7(escape: re.Match[str]) -> str:
    code = (escape[2] or "").upper() or escape[3].lower()
    return _HL7.unescape(f"\\{code}\\", {"H": "", "N": "", ".in": " ", ".ti": " "})


def _from_rtf(text: str) -> str:
    # The outer group keeps the library reading after the first document, or after a fragment's first group.
    whole = text if "\\rtf" in text else re.sub(r"(?<!\\par)\r?\n", r"\\par ", text)
    whole = re.sub(r"\\par(?!d\b|arsid)(?=[A-Za-z])", r"\\par ", whole)  # an export took out the line end after it
    return rtf_to_text(f"{{{whole}}}", errors="replace")


def _from_workbook(text: str) -> str:
    from openpyxl.utils.escape import unescape  # slow to import

    return unescape(text)


# How each markup shows itself, and how it is undone. The outermost come first.
_MARKUPS: list[tuple[re.Pattern[str], Callable[[str], str]]] = [
    (re.compile(r"_x[0-9A-Fa-f]{4}_"), _from_workbook),
    (re.compile(r"""\A\s*(?:[\[{][\s\[{]*["']|b?["'])"""), _from_json),
    (re.compile(r"OBX\|\d*\|"), _from_segments),
    (_HL7_ESCAPE, lambda text: _HL7_ESCAPE.sub(_from_hl7, text)),
    (re.compile(r"\\(?<!\\\\)(?<!\\E\\)(?:rtf\d|pard?\b|line\b)"), _from_rtf),
    (_C_ESCAPE, lambda text: _C_ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), text)),
    (re.compile(r"%0[ADad]|%20[A-Za-z]"), lambda text: unquote(text) if " " in text else unquote_plus(text)),
    (re.compile(r"=0[AD]|=20\r?\n"), lambda text: quopri.decodestring(text.encode()).decode(errors="replace")),
    (_TAG, _from_tags),
    (re.compile(r"&#?\w+;|&nbsp"), html.unescape),
]


def _without_markup(text: str) -> str:
    for _ in range(_MAX_DEPTH):
        before = text
        for sign, undo in _MARKUPS:
            text = undo(text) if sign.search(text) else text
        if text == before:
            break
    return text


def plain_text(text: str) -> str:
    """With `\\n` for each line end. Raises DamagedMarkup."""
    try:
        text = _without_markup(text)
    except (ValueError, TypeError, LookupError, OverflowError, AssertionError, RecursionError) as error:
        raise DamagedMarkup from error
    if not text.isascii():
        text = ftfy.fix_encoding(text.replace("\x85", "\n"))  # a mainframe's line end, which ftfy takes for "…"
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    if text.count("^M") == text.count("^") > 1:  # else the M may start a word
        text = text.replace("^M", "\r")
    if "~" in text:
        text = _ABOUT.sub(lambda found: found[1] or found[2] or "\n", text)
    if re.search(r"line|paragraph|stop|period|comma", text.lower()):
        text = _SPOKEN.sub(lambda found: _SPOKEN_AS[str(found.lastgroup)], text)
    if re.search(r"[^\w .,:;/\n-]|_|//", text):
        text = _LINE_END.sub("\n", text).replace("\\/", "/")
        text = re.sub(r"\*\*+|#+ |[\\_]+", " ", text)  # Markdown's marks, and what joins the words of a key
    return "\n".join(text.splitlines())
