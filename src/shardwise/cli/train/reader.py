"""Read training data a record at a time, however the file was saved."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from shardwise.cli.usage import UsageError

PASSAGE_CHARACTERS = 1 << 16  # plain text is handed out in pieces of about this size

_MARKS = {  # UTF-32's begin like UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_GZIP_MARK = b"\x1f\x8b"
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_WORDS = re.compile(rf"(?s).{{1,{PASSAGE_CHARACTERS}}}(?= |\Z)|.{{1,{PASSAGE_CHARACTERS}}}")

# Files are decoded in blocks, so an exception could not tell the line. This leaves a mark in the line itself.
codecs.register_error("shardwise.mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


@dataclass(frozen=True)
class Text:
    """A document, or a passage of one."""

    text: str
    ends_document: bool = True


@dataclass(frozen=True)
class Conversation:
    """Chat messages, each with a `role` and a string as its `content`."""

    messages: list[dict[str, Any]]
    tools: Any
    where: str  # "FILE, line N", for errors that only the chat template can find


Record = Text | Conversation


def read(path: Path, *, text_field: str = "text", encoding: str | None = None) -> Iterator[Record]:
    """Yield the records of a plain-text or JSON Lines file. A bad line raises a `UsageError` with its number."""
    lines = _lines(path, encoding)
    first = next(lines, None)
    if first is None:
        raise UsageError(f"{path} holds no text. Give --data a file with something to train on.")
    lines = itertools.chain([first], lines)
    if _is_json(path, first[1]):
        records = (_record(line, f"{path}, line {number}", text_field) for number, line in lines)
        yield from (record for record in records if isinstance(record, Conversation) or record.text.strip())
    else:
        yield from _passages(line for _, line in lines)


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank, without line ends or byte-order marks."""
    with open(path, "rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MARK) else raw
        try:
            encoding = _encoding(file.read(4096), encoding)
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, "shardwise.mark")
            for number, line in enumerate(text, start=1):
                line = line.lstrip("\ufeff").rstrip("\n\x1a")  # files that were joined keep a mark each; DOS ends in ^Z
                if "\0" in line:
                    raise UsageError(
                        f"{path}, line {number}: there is a zero byte, as in binary data. "
                        "Give plain text or JSON Lines, or name the encoding, as in --encoding utf-16-le."
                    )
                if _SURROGATE.search(line):
                    raise UsageError(
                        f"{path}, line {number}: this is not valid {encoding}. "
                        "Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
                    )
                if line.strip():
                    yield number, line
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UsageError(f"{path} cannot be decompressed: {error}. Copy or compress it again.") from None


def _encoding(head: bytes, named: str | None) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark: Latin letters, spaces and line ends all have a zero byte on the same side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if named in (None, "utf-16") and abs(even - odd) > max(1, len(head) // 8):
        return "utf-16-be" if even > odd else "utf-16-le"
    return {None: "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(named) or str(named)


def _is_json(path: Path, first_line: str) -> bool:
    if Path(path.name.lower().removesuffix(".gz").removesuffix(".txt")).suffix in _JSON_SUFFIXES:
        return True
    return re.match(r'\s*\{\s*"[^"]*"\s*:', first_line) is not None


def _passages(lines: Iterable[str]) -> Iterator[Text]:
    """The whole file is one document. It is cut at line ends, or within a very long line before a space."""
    pieces: list[str] = []
    size = 0
    for line in lines:
        for piece in _WORDS.findall(line + "\n"):
            if size >= PASSAGE_CHARACTERS:
                yield Text("".join(pieces), ends_document=False)
                pieces, size = [], 0
            pieces.append(piece)
            size += len(piece)
    yield Text("".join(pieces))


def _record(line: str, where: str, text_field: str) -> Record:
    shape = f'Each line must be one whole object, {{"{text_field}": "..."}} or {{"messages": [...]}}.'
    try:
        value = json.loads(line, strict=False)  # a raw tab in a string can mean only one thing
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise UsageError(f"{where}: this is not valid JSON ({problem} at column {error.colno}). {shape}") from None
    if not isinstance(value, dict):
        raise UsageError(f"{where}: {_excerpt(value)} is not a JSON object. {shape}")
    if value.get("messages") is not None and text_field == "text":
        return Conversation(_messages(value["messages"], where), value.get("tools"), where)
    if text_field not in value:
        raise UsageError(
            f'{where}: there is no "{text_field}" field, only {_excerpt(list(value))}. '
            'Name the field that holds the text with --text-field, or give chat "messages".'
        )
    return Text(_string(value[text_field], f'{where}: "{text_field}"'))


def _messages(messages: object, where: str) -> list[dict[str, Any]]:
    shape = 'Write "messages" as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'
    if not isinstance(messages, list):
        raise UsageError(f'{where}: "messages" is {_excerpt(messages)}, not a list. {shape}')
    cleaned = []
    for number, message in enumerate(messages, start=1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"].strip():
            raise UsageError(f'{where}: message {number} has no "role". {shape}')
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        elif isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        content = _string(content, f'{where}: the "content" of message {number}')
        cleaned.append(message | {"role": message["role"].strip().lower(), "content": content})
    if not any(message["role"] == "assistant" for message in cleaned):
        raise UsageError(f'{where}: no message has the role "assistant", so there is nothing to learn. {shape}')
    return cleaned


def _string(value: object, subject: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{subject} is {_excerpt(value)}, not a string. Mend or remove the line.")
    if half := _SURROGATE.search(value):
        raise UsageError(f"{subject} holds \\u{ord(half[0]):x}, which is half a character. Mend or remove it.")
    return value.replace("\r\n", "\n")


def _excerpt(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."
