"""The report's page in a real browser."""

import html
import json
import re
import shutil
import subprocess

import pytest

from tests.reporting.runs import span

pytestmark = [
    pytest.mark.slow,
    pytest.mark.figures,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium"),
]

CLICKS = """<script>
const table = document.querySelector("table");
const names = part => [...part.rows].slice(1).map(row => row.cells[1].textContent);
const order = () => [...table.tBodies].map(names);
const after = column => (table.querySelectorAll("thead button")[column].click(), order());
const overflow = document.documentElement.scrollWidth - document.documentElement.clientWidth;
document.title = JSON.stringify({ overflow, orders: [order(), after(3), after(3), after(1), after(0)] });
</script>"""


@pytest.mark.parametrize("width", [500, 1400])
def test_the_leaderboard_sorts_within_each_setting_and_the_page_fits(run, tmp_path, width):
    cleans = {"net10": (9, 8), "net2": (100, 7), "net1": (50, 6)}
    rows = [
        run.row(name, {"clean": span(clean), "A": span(robust)}) for name, (clean, robust) in cleans.items()
    ]
    run.table(*rows, run.row("net0", {"clean": None, "A": None}), run.row("other", {"A": span(70)}, eps=0.1))
    page = tmp_path / "page.html"
    page.write_text(run.files(command="x" * 300)["index.html"] + CLICKS, encoding="utf-8")
    offline = [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    browser = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--no-first-run",
        "--no-proxy-server",
        *offline,
    ]
    flags = [
        f"--user-data-dir={tmp_path / 'profile'}",
        f"--window-size={width},900",
        "--dump-dom",
        page.as_uri(),
    ]
    dom = subprocess.run([*browser, *flags], capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert seen["overflow"] == 0
    assert [" ".join(first) for first, _ in seen["orders"][:4]] == [
        "net10 net2 net1 net0",
        "net2 net1 net10 net0",
        "net10 net1 net2 net0",
        "net0 net1 net2 net10",
    ]
    assert seen["orders"][4][0][-1] == "net0"
    assert all(second == ["other"] for _, second in seen["orders"])
