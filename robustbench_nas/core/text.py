"""Text for people: users' own made safe to print, and counts."""

import re


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot steer a terminal. Newlines stay."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_sentence(title: str) -> str:
    return re.split(r"(?<!Fig)\. ", title)[0]
