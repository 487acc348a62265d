import csv
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from robustbench_nas.core.records import Failure
from robustbench_nas.core.results import ModelResult, ResultWarning
from tests.reporting.runs import FakeRun, paper_like, span

NAMES = [
    "a_b_ 5%",
    "<b>x</b>",
    "[red]x[/]",
    "=1+1",
    "*a*|`b`",
    r"\x{$&#^~",
    "[a](b)",
    "网络 é ε 🙂",
    "007",
    "1e5",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture
def awkward(run):
    everything = " ".join(NAMES) + ' "\x1b[2J\r\n\nend'
    warned = ModelResult(parameters=1, warnings=[ResultWarning(code=everything, message=everything)])
    rows = [run.row(name, {NAMES[index]: span(50)}, defense=name) for index, name in enumerate(NAMES)]
    rows.append(run.row(everything, {"model": warned, "A": Failure(cause="error", message=everything)}))
    run.table(*rows, title=everything)
    run.table(*rows, name="cross", layout="cross")
    return run


def test_names_stay_text_in_html_and_markdown(awkward):
    files = awkward.files(reduced="<b>less</b>", command="rbnas <b> *all*")
    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for html in (
        files["index.html"],
        *(markdown.render(files[f"{name}.md"]) for name in ("main", "leaderboard")),
    ):
        page = Page(html)
        assert set(NAMES) <= set(page.texts)
        assert not page.tags & {"b", "em", "code", "link"}
        assert 'href="b"' not in html


def test_names_stay_text_in_csv(awkward):
    lines = list(csv.reader(io.StringIO(awkward.files()["main.csv"])))
    assert [line[5] for line in lines[1:-1]] == [name.replace("=", "'=") for name in NAMES]
    assert not any(field.startswith("=") for line in lines for field in line)
    assert len({len(line) for line in lines}) == 1


def test_names_stay_text_in_the_terminal(awkward):
    screen = awkward.screen(width=400)
    assert all(name in screen for name in NAMES)
    assert not any("\x1b" in text or "\r" in text for text in (screen, *awkward.files().values()))


def test_latex_escapes_names(awkward):
    latex = awkward.files(command="rbnas bench --grid g")["main.tex"]
    assert latex.isascii()
    for escaped in (r"a\_b\_ 5\%", r"\textless{}b\textgreater{}", "{[}red{]}", r"\'{e}"):
        assert escaped in latex
    assert "\n% Command: rbnas bench --grid g\n" in latex.partition("\\begin{table}")[0]
    assert "Hardware" not in latex.partition("\\begin{table}")[2]


def test_latex_does_not_number_a_table_twice(run):
    run.table(run.row("net", {}), title="Table 3. Robustness")
    assert r"\caption{Robustness}" in run.files()["main.tex"]


def test_an_attack_named_like_a_csv_column_does_not_replace_it(run):
    run.table(run.row("net", {"clean": span(90), "Clean": span(5)}))
    (line,) = csv.DictReader(io.StringIO(run.files()["main.csv"]))
    assert (line["Clean (%)"], line["Clean (attack) (%)"]) == ("90.0", "5.0")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(awkward, tmp_path):
    long = FakeRun(tmp_path / "long")
    long.table(*(long.row(f"n{index}", {"A": span(index % 99)}) for index in range(200)))
    long.table(name="empty")

    def compile_tables(packages, *runs):
        tables = [text for run in runs for name, text in run.files().items() if name.endswith(".tex")]
        body = "\\clearpage\n".join(tables)
        (tmp_path / "all.tex").write_text(
            rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
        )
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert "all.pdf" in compile_tables("booktabs", awkward)
    log = compile_tables("booktabs,graphicx", long, paper_like(tmp_path / "paper", seeds=3))
    assert "Overfull" not in log
    assert "too large" not in log


def test_every_format_says_what_was_reduced_and_on_which_data_and_hardware(run):
    run.table(run.row("net", {"A": span(50)}))
    run.table(run.row("net", {"A": span(50)}), name="cross", layout="cross")
    for name, text in run.files(reduced="One epoch only.").items():
        assert all(fact in text for fact in ("One epoch only.", "digits", "Abacus 9", "rbnas bench")), name
    assert run.screen(reduced="One epoch only.").count("One epoch only.") == 3


@pytest.mark.parametrize("seeds", [1, 3])
def test_the_terminal_shows_every_number_whole_at_any_width(tmp_path, seeds):
    run = paper_like(tmp_path, seeds)

    def numbers(screen):
        return sorted(re.findall(r"\d+\.\d+(?:[±–]\d+\.\d+)?(?<!eps 0\.3)(?<!eps 0\.031)\b", screen))

    unfolded = numbers(run.screen(width=400))
    assert len(unfolded) > 200
    for width in (60, 80, 100):
        screen = run.screen(width)
        assert max(map(cell_len, screen.splitlines())) <= width
        assert numbers(screen) == unfolded
    assert run.screen(80).count("Rank ") == 1


def test_a_long_name_wraps_and_leaves_the_leaderboard_in_one_piece(run):
    run.table(run.row("x" * 150, {"A": span(50)}), run.row("网" * 50, {"A": span(9)}))
    board = run.screen().partition("Leaderboard")[2]
    assert max(map(cell_len, board.splitlines())) <= 80
    assert (board.count("x"), board.count("网"), board.count("Rank ")) == (150, 50, 1)
