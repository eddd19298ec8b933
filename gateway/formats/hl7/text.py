"""Character sets, delimiters and escapes: from a sender's bytes to text in the standard delimiters."""

import codecs
import re

# Field, component, repetition, escape and subcomponent.
STANDARD = "|^~\\&"
_LETTERS = "FSRETP"
_ESCAPE = re.compile(r"\\([FSRETPHN]|X(?:[0-9A-Fa-f]{2})+|\.[a-z]{2}[ +\-0-9]*|[CMZ][0-9A-Za-z]+)\\")
_LITERALS = dict(zip(_LETTERS, STANDARD + "#", strict=True)) | {".br": "\n", ".sp": "\n"}
_ESCAPES = str.maketrans(
    {chr(control): f"\\X{control:02X}\\" for control in range(32)}
    | {char: f"\\{letter}\\" for char, letter in zip(STANDARD, _LETTERS, strict=False)}
)

CHARSETS = {
    **{f"{name}{n}": f"iso8859-{n}" for name in ("8859/", "ISO-8859-") for n in (*range(2, 10), 15)},
    # Senders that say Latin-1 write Windows' superset of it.
    **dict.fromkeys(("8859/1", "8859", "8859-1", "ISO-8859-1", "WINDOWS-1252"), "cp1252"),
    # A header that could be read a byte at a time is not in UTF-16 or UTF-32, whatever it says.
    **dict.fromkeys(
        ("UNICODE", "UNICODE UTF-8", "UTF-8", "UTF8", "UNICODE UTF-16", "UNICODE UTF-32"), "utf-8"
    ),
    **dict.fromkeys(("ISO IR87", "ISO IR159"), "iso2022_jp_ext"),
    "ISO IR14": "shift_jis",
    "GB 18030-2000": "gb18030",
    "KS X 1001": "euc_kr",
    "BIG-5": "big5",
}
_PLAIN = ("", "ASCII", "ISO IR6")
_SIGNATURES = {
    codecs.BOM_UTF8: "utf-8",
    **{start.encode(codec): codec for codec in ("utf-32-le", "utf-32-be") for start in "\ufeffMFB"},
    **{start.encode(codec): codec for codec in ("utf-16-le", "utf-16-be") for start in "\ufeffMFB"},
}
_HEADER = re.compile(rb"MSH(.)([^\r\n]{0,4096})")


def signed_codec(body: bytes) -> str | None:
    """The codec that the first bytes give away."""
    return next((codec for start, codec in _SIGNATURES.items() if body.startswith(start)), None)


def decode(body: bytes, codec: str | None = None) -> tuple[str, str, str]:
    """The text, its codec, and why the text cannot be trusted, if so. `codec` overrides MSH-18."""
    # In plain ASCII, only a hexadecimal escape needs the label.
    if body.startswith(b"MSH") and body.isascii() and b"\x1b" not in body and not _has_hex(body):
        return body.decode("ascii"), codec or "utf-8", ""
    codec = signed_codec(body) or codec
    labels = [] if codec else [label for label in _labels(body) if label not in _PLAIN]
    if labels:
        codec = CHARSETS.get(labels[0])
        if codec is None:
            return body.decode("latin-1"), "latin-1", f"the character set {labels[0][:40]!r} is not supported"
    try:
        return body.decode(codec or "utf-8").removeprefix("\ufeff"), codec or "utf-8", ""
    except UnicodeDecodeError as error:
        if codec is None:
            # Unlabelled means ASCII on paper, and UTF-8 or Windows-1252 in practice.
            return decode(body, "cp1252")
        text = body.decode(codec, "replace").removeprefix("\ufeff")
        return text, codec, f"byte {error.start} is not {codec}"


def _has_hex(body: bytes) -> bool:
    mark = body[6:7]
    # Most messages have the mark only in MSH-2, and one byte is sought far faster than two.
    return body.find(mark, 7) >= 0 and mark + b"X" in body


def _labels(body: bytes) -> list[str]:
    header = _HEADER.match(body)
    fields = header[2].decode("latin-1").split(header[1].decode("latin-1")) if header else []
    if len(fields) < 17:
        return []
    return [label.strip().upper() for label in fields[16].split(fields[0][1:2] or "~")]


def escape(text: str) -> str:
    return text.translate(_ESCAPES)


def unescape(text: str, codec: str = "utf-8") -> str:
    """Formatting escapes are dropped, and a backslash that begins no escape is kept."""

    def literal(match: re.Match[str]) -> str:
        if match[1][0] == "X":
            return decode(bytes.fromhex(match[1][1:]), None if "utf" in codec else codec)[0]
        return _LITERALS.get(match[1], "")

    return _ESCAPE.sub(literal, text) if "\\" in text else text


def recode(text: str, source: str, target: str) -> str:
    """The same message in other delimiters. Each set is MSH-1 and MSH-2 together, as in STANDARD."""
    mark = target[3]
    # Hex, so that the pass over escapes does not take these for the source's own.
    hexed = {char: f"{mark}X{ord(char):02X}{mark}" for char in target}
    table = str.maketrans(hexed | dict(zip(source, target, strict=False)))
    rest = text[text.find(source[0], 4) :].translate(table) if source[0] in text[4:12] else ""
    if len(source) > 3:
        # An escaped delimiter stood for the source's character, which in the target may need no escape.
        escaped = {char: f"{mark}{letter}{mark}" for char, letter in zip(target, _LETTERS, strict=False)}
        literals = {letter: escaped.get(char, char) for char, letter in zip(source, _LETTERS, strict=False)}
        sequence = f"{re.escape(mark)}([A-Za-z0-9.]+){re.escape(mark)}"
        rest = re.sub(sequence, lambda match: literals.get(match[1], match[0]), rest)
    return text[:3] + target + rest
