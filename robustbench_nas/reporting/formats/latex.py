"""A table as LaTeX that needs booktabs and nothing else."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from robustbench_nas.reporting.tables.text_table import Cell, TextTable, one_line

_LINES_A_PAGE = 40
_BOLD_NOTE = "Bold: the highest measured mean in its column and setting, which may lead by chance alone."
_SYMBOLS = {
    **{char: "\\" + char for char in "#$%&_{}"},
    # At the start of a row, these would be read as arguments of the line break before it.
    **{char: "{" + char + "}" for char in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"$\sim$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "–": r"\textendash{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "∞": r"$\infty$",
    "ε": r"$\varepsilon$",
    "β": r"$\beta$",
    "λ": r"$\lambda$",
    "ß": r"\ss{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def _character(char: str) -> str:
    if char in _SYMBOLS or char.isascii():
        return _SYMBOLS.get(char, char)
    parts = unicodedata.normalize("NFD", char)
    letter, accent = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    return f"(U+{ord(char):04X})"  # pdfLaTeX stops at a character that its fonts lack.


def _escape(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", one_line(text))))
    return re.sub("-(?=-)", "-{}", escaped)  # Otherwise --grid would be set with one long dash.


def _cell(cell: Cell, bold: bool) -> str:
    text = rf"\textbf{{{_escape(cell.text)}}}" if bold else _escape(cell.text)
    return text + (rf"\textsuperscript{{{cell.marks}}}" if cell.marks else "")


def _pages(table: TextTable) -> list[list[str]]:
    """Returns the table's lines. A float can't break across pages, so a long table becomes several."""
    pages: list[list[str]] = [[]]
    for section in table.sections:
        heading = rf"\multicolumn{{{len(table.headers)}}}{{l}}{{\emph{{{_escape(section.heading)}}}}} \\"
        best = section.best_cells()
        for index, row in enumerate(section.rows):
            if len(pages[-1]) >= _LINES_A_PAGE:
                pages.append([])
            if index == 0 or not pages[-1]:
                pages[-1] += [r"\midrule", heading]
            cells = (_cell(cell, (index, column) in best) for column, cell in enumerate(row))
            pages[-1].append(" & ".join(cells) + r" \\")
    return pages


def _caption(table: TextTable, page: int) -> list[str]:
    # LaTeX numbers the table itself.
    text = table.latex_caption or _escape(table.caption or re.sub(r"^Table \d+[.:] +", "", table.title))
    if page > 0:
        return [rf"\caption{{{text} (continued)}}"]
    return [rf"\caption{{{text}}}", rf"\label{{tab:{table.name}}}"]


def _float(table: TextTable, page: int, lines: list[str], notes: list[str]) -> str:
    titles = [r"\\".join(map(_escape, header.title.split(" "))) for header in table.headers]
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            *_caption(table, page),
            r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
            r"\setbox2=\hbox{%",
            rf"\begin{{tabular}}{{{''.join('r' if header.numeric else 'l' for header in table.headers)}}}",
            r"\toprule",
            " & ".join(rf"\shortstack{{{title}}}" for title in titles) + r" \\",
            *lines,
            r"\bottomrule",
            r"\end{tabular}}%",
            r"\ifdim\wd2>\linewidth\ifdefined\resizebox\sbox2{\resizebox{\linewidth}{!}{\usebox2}}\fi\fi",
            r"\usebox2",
            r"\par\smallskip\raggedright",
            *(note + r"\par" for note in notes),
            r"\end{table}",
            "",
        ]
    )


def as_latex(table: TextTable, provenance: Sequence[str]) -> str:
    notes = [rf"\textbf{{{_escape(alert)}}}" for alert in table.alerts]
    bold = [_BOLD_NOTE] if any(section.best_cells() for section in table.sections) else []
    notes += map(_escape, (*table.all_notes, *bold))
    floats = [_float(table, page, lines, notes) for page, lines in enumerate(_pages(table))]
    needs = "Needs \\usepackage{booktabs}. With graphicx too, a wide table shrinks to fit."
    # TeX would read ^^M as the end of a comment.
    comments = (f"% {one_line(line).replace('^^', '^ ^')}\n" for line in (needs, *provenance))
    return "".join(comments) + "\\clearpage\n".join(floats)


def prose_as_latex(paragraphs: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Each paragraph may end in a list."""
    lines = []
    for text, items in paragraphs:
        listed = [r"\begin{itemize}", *(rf"\item {_escape(item)}" for item in items), r"\end{itemize}"]
        lines += [_escape(text), *listed * bool(items), ""]
    return "\n".join(lines)
