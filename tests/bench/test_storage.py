import csv
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from hotlap import HotlapError
from hotlap.bench import storage
from hotlap.bench.results import Results
from hotlap.bench.summary import summary
from hotlap.tuning.tables import as_text

FIXTURE = Path(__file__).with_name("results-v1.json")
HOSTILE = '=cmd|</script><img id="planted" src=x>[red]'


@pytest.fixture
def results():
    found = storage.read(FIXTURE)
    rows = [replace(row, model=HOSTILE) for row in found.rows]
    failed = replace(rows[0], osl=99, tokens_per_second=None, error=HOSTILE)
    int8 = replace(rows[0], quantize="int8", logit_change=0.0123, same_top_token=0.96, limit_tokens_per_second=765432.1)
    reports = [one | {"model": HOSTILE} for one in found.reports]
    return Results(found.environment, [*rows, int8, failed], [*reports, reports[0] | {"quantize": "int8"}])


@pytest.mark.parametrize("suffix", ["csv", "json", "html"])
def test_each_format_is_read_back(results, tmp_path, suffix):
    storage.write(results, path := tmp_path / f"rows.{suffix}")
    assert storage.read(path).rows == results.rows


def test_a_file_without_the_fields_of_quantisation_opens_whole(tmp_path):
    found, written = storage.read(FIXTURE), json.loads(FIXTURE.read_text())
    assert storage.read(FIXTURE.with_suffix(".csv")).rows == found.rows
    storage.write(found, path := tmp_path / "rows.json")
    added = {"quantize": None, "logit_change": None, "same_top_token": None}
    assert json.loads(path.read_text()) == written | {"rows": [row | added for row in written["rows"]]}


def test_a_csv_that_lacks_another_column_is_not_resumed(tmp_path):
    (path := tmp_path / "rows.csv").write_text(FIXTURE.with_suffix(".csv").read_text().replace("card", "other"))
    with pytest.raises(HotlapError, match="leave out --resume"):
        storage.read(path)


def test_a_quantised_row_stands_beside_the_plain_one_with_its_own_limit(results, tmp_path):
    merged = Results()
    merged.add(results)
    assert (merged.rows, merged.reports) == (results.rows, results.reports)
    storage.write(merged, path := tmp_path / "report.html")
    text, change = Page(path.read_text()).text, "int8: on random prompts, logits change by 1.23% and 96%"
    assert all(part in text for part in ("limit235,768.0", "limit int8765,432.1", "Tuning with int8 weights"))
    assert all("aot static int8" in shown and change in shown for shown in (text, as_text(summary(merged))))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.text("='+@ \t\r\n\",a", min_size=1))
def test_text_stays_text_in_a_csv(tmp_path_factory, text):
    row, path = replace(storage.read(FIXTURE).rows[0], model=text), tmp_path_factory.mktemp("csv") / "rows.csv"
    storage.write(Results(rows=[row]), path)
    with path.open(newline="") as file:
        assert not next(csv.DictReader(file))["model"].lstrip().startswith(("=", "+", "@"))
    assert storage.read(path).rows == [row]


@pytest.mark.parametrize(
    ("text", "message"), [("", "leave out --resume"), ('{"version": 1}', "leave out"), ('{"version": 3}', "upgrade")]
)
def test_a_damaged_or_newer_file_is_not_resumed(tmp_path, text, message):
    (path := tmp_path / "rows.json").write_text(text)
    with pytest.raises(HotlapError, match=message):
        storage.Output(path, resume=True)
    assert path.read_text() == text


def test_rows_from_different_cards_are_not_compared(results):
    aot = results.rows[0]
    assert results.speedup(aot) > 0 and results.speedup(replace(aot, card="another")) is None


def test_no_cell_wraps_at_80_columns(results):
    def lines(width):
        console = Console(width=width)
        with console.capture() as captured:
            console.print(summary(Results(rows=[replace(row, model="m", device="d") for row in results.rows[:-1]])))
        return [line.rstrip() for line in captured.get().splitlines()]

    assert lines(80) == lines(200)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += "" if self.lasttag in ("script", "style") else data


@pytest.mark.slow
def test_a_browser_shows_the_report(results, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    storage.write(results, path := tmp_path / "report.html")
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = [
        "--headless",
        "--no-first-run",
        f"--user-data-dir={tmp_path / 'profile'}",
        *(f"--disable-{q}" for q in quiet),
    ]
    flags += ["--no-sandbox"] * (sys.platform == "linux" and path.stat().st_uid == 0)  # It refuses root otherwise.
    done = subprocess.run([browser, *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120)
    page, aot = Page(done.stdout), results.rows[0]
    for part in (f"{HOSTILE}, batch 1", f"failed: {HOSTILE}", f"{aot.tokens_per_second:,.1f}", "decode: candidates"):
        assert part in page.text
    assert "Semantic Path" in page.text and results.environment["torch"] in page.text
    assert sum(attributes.get("class", "").startswith("bar") for _, attributes in page.tags) == 4 + 2  # rows, limits
    assert not any("src" in attributes or tag == "img" for tag, attributes in page.tags)


def test_resuming_loses_no_measurement(results, tmp_path):
    storage.write(results, path := tmp_path / "rows.csv")
    before = path.read_bytes()
    storage.Output(path, resume=True).add(Results(rows=[replace(results.rows[0], error="it crashed")]))
    assert storage.read(path).rows == results.rows and (tmp_path / "rows.1.csv").read_bytes() == before


def resaved(tmp_path, delimiter=",", change=lambda name, cell: cell):
    """The released CSV, as a spreadsheet would save it."""
    header, *rows = csv.reader(FIXTURE.with_suffix(".csv").read_text().splitlines())
    rows = [[change(name, cell) for name, cell in zip(header, row, strict=True)] for row in rows]
    with (path := tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, rows[0], [], *rows[1:], [""] * len(header)])
    return path


@pytest.mark.parametrize(("delimiter", "point"), [(",", "."), (";", "."), (";", ","), ("\t", ".")])
def test_a_csv_that_a_spreadsheet_saved_is_resumed(tmp_path, delimiter, point):
    def change(name, cell):
        return ("1.23457E+11" if name == "peak_memory" else cell).replace(".", point)

    expected = [replace(row, peak_memory=123_457_000_000) for row in storage.read(FIXTURE).rows]
    assert storage.Output(resaved(tmp_path, delimiter, change), resume=True).results.rows == expected


@pytest.mark.parametrize(
    ("delimiter", "column", "cell", "message"),
    [
        (",", "tokens_per_second", "1,142", 'line 2 has "1,142" as its tokens_per_second'),
        (";", "isl", "1,000", 'line 2 has "1,000" as its isl'),
        (";", "mean_time", "0,014", "as its min_time: write a plain number"),
        (",", "isl", "1.024", 'line 2 has "1.024" as its isl'),
        (",", "share_of_limit", "50%", "no grouping or unit"),
        (",", "shared_gpu", "WAHR", "write true or false"),
        (",", "batch_size", "", 'line 2 has no "batch_size"'),
        (",", "version", "3", "upgrade hotlap"),
    ],
)
def test_a_cell_that_could_be_misread_is_named(tmp_path, delimiter, column, cell, message):
    with pytest.raises(HotlapError, match=message):
        storage.read(resaved(tmp_path, delimiter, lambda name, old: cell if name == column else old))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from([".csv", ".json"]), st.integers(0, 1500), st.integers(0, 30), st.text('",;:\n1e.{}[]', max_size=3)
)
def test_any_damage_gives_results_or_a_clear_error(tmp_path_factory, suffix, start, length, insert):
    text = FIXTURE.with_suffix(suffix).read_text()
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    path.write_text(text[:start] + insert + text[start + length :])
    try:
        found = storage.read(path)
    except HotlapError as error:
        assert str(error).endswith("or leave out --resume")
    else:
        assert all(row.name in as_text(summary(found)) for row in found.rows[:1])


def test_results_are_written_through_a_link_and_the_earlier_ones_stay_private(results, tmp_path):
    (target := tmp_path / "elsewhere").write_text("earlier")
    target.chmod(0o640)
    (link := tmp_path / "rows.csv").symlink_to(target)
    storage.Output(link).add(results)
    copy = tmp_path / "rows.1.csv"
    assert link.is_symlink() and storage.read(link).rows == results.rows and copy.read_text() == "earlier"
    assert [path.stat().st_mode & 0o777 for path in (target, copy)] == [0o640, 0o640]


def test_results_do_not_replace_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "rows.csv")
    with pytest.raises(HotlapError, match="is a pipe"):
        storage.Output(path, resume=True)
