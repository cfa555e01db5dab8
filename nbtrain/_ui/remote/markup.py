"""HTML from a run's folder. A script in it would run in the notebook, so only inert parts are let through."""

import html
import re
from html.parser import HTMLParser

_TAGS = {
    "b",
    "br",
    "code",
    "details",
    "div",
    "img",
    "p",
    "span",
    "summary",
    "table",
    "tbody",
    "td",
    "th",
    "thead",
    "tr",
}
_TEXT = re.compile(r".*", re.S)
_ATTRIBUTES = {
    "alt": _TEXT,
    "title": _TEXT,
    "class": re.compile(r"tex2jax_ignore mathjax_ignore"),
    "src": re.compile(r"data:image/png;base64,[\w+/=]*"),
    "style": re.compile(r"(?!.*position)([\w\s:;#%.,-]|(?<=var)\(|\))*", re.S | re.I),
}


class _Filter(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _TAGS:
            kept = [(k, v) for k, v in attrs if v and k in _ATTRIBUTES and _ATTRIBUTES[k].fullmatch(v)]
            attributes = "".join(f' {name}="{html.escape(value)}"' for name, value in kept)
            self.parts.append(f"<{tag}{attributes}>")

    def handle_endtag(self, tag: str) -> None:
        if tag in _TAGS:
            self.parts.append(f"</{tag}>")

    def handle_data(self, data: str) -> None:
        self.parts.append(html.escape(data))


def inert(markup: str) -> str:
    parser = _Filter()
    parser.feed(markup)
    parser.close()
    return "".join(parser.parts)
