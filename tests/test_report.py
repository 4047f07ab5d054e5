"""Run files, and the page that is made of them."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reports.latest import find_runs, latest_results
from typer.testing import CliRunner

from harness.cli import app
from reports import runfile
from reports.page import render
from reports.results import Result, Run, Status
from reports.runfile import RunWriter, read_run
from reports.textfile import UnreadableFile

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "tests/data/run-format-1.jsonl"
TEXT = SAMPLE.read_text(encoding="utf-8")
PASS = Result("gated_norm", "values", "mine", "a", Status.PASS)
FAIL = replace(PASS, status=Status.FAIL, message="it is wrong", repro="harness run --case a")


def write(folder, hour, *results, finished=True, **header):
    run = Run(f"2026-01-01T{hour:02}:00:00+00:00", "rocm", emulated=True)
    writer = RunWriter(folder, replace(run, **header))
    for result in results:
        writer.add(result)
    writer.close(finished)
    return writer.path


def report(*words):
    return CliRunner().invoke(app, ["report", *map(str, words)])


def latest(folder):
    return [matrix.counts() for matrix in latest_results(find_runs([folder])[0])]


def test_a_file_of_format_1_opens_whole():
    stored = read_run(SAMPLE)
    assert (stored.finished, stored.damage, stored.run.seed) == (True, [], 4)
    assert stored.results[0] == Result(
        "gated_norm", "values", "mine", "tokens=5", Status.PASS, "", {"error": 0.125},
        "harness run --case tokens=5", None, ["norm_kernel"], True,
    )  # fmt: skip
    assert stored.results[1].kind == "wrong"


def test_an_infinite_metric_is_written_as_json(tmp_path):
    path = write(tmp_path, 1, replace(FAIL, metrics={"error": float("inf")}))
    assert '"metrics": {"error": null}' in path.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_run_reads_the_same_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(("\r\n" + TEXT.replace("\n", "\r\n\r\n")).encode(encoding))
    assert replace(read_run(tmp_path / "a.jsonl"), path=SAMPLE) == read_run(SAMPLE)


@given(st.integers(0, len(TEXT)), st.integers(0, 30), st.binary(max_size=6))
def test_any_damage_gives_a_page_or_a_clear_error(tmp_path_factory, start, length, junk):
    path, data = tmp_path_factory.getbasetemp() / "damaged.jsonl", TEXT.encode()
    path.write_bytes(data[:start] + junk + data[start + length :])
    with contextlib.suppress(UnreadableFile):
        assert "</html>" in render(latest_results([read_run(path)]), [])


def test_a_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(runfile, "MAX_BYTES", 100)
    with pytest.raises(UnreadableFile, match="larger than the limit"):
        read_run(SAMPLE)


def test_bad_files_are_named_and_a_cut_run_keeps_its_results(tmp_path):
    (tmp_path / "cut.jsonl").write_text(TEXT[: TEXT.index("is nan")])
    (tmp_path / "newer.jsonl").write_text(TEXT.replace('"format": 1', '"format": 2'))
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "hello"}\n')
    done = report(tmp_path)
    assert done.exit_code == 0
    for text in (
        "newer.jsonl: format 2",
        "prompts.jsonl: not a run",
        "cut.jsonl: the run is incom",
    ):
        assert text in done.output
    assert "emulated: 1 pass" in done.output


def test_a_whole_run_replaces_its_cells_and_a_partial_one_only_its_cases(tmp_path):
    write(tmp_path, 1, FAIL, replace(FAIL, case="b"), replace(PASS, check="strides"))
    write(tmp_path, 2, PASS, partial=True)
    assert latest(tmp_path) == [{Status.FAIL: 1, Status.PASS: 2}]
    write(tmp_path, 3, PASS, finished=False)
    assert latest(tmp_path) == [{Status.FAIL: 1, Status.PASS: 2}]
    write(tmp_path, 4, PASS)
    assert latest(tmp_path) == [{Status.PASS: 2}]


def test_emulated_and_native_results_never_share_a_matrix(tmp_path):
    write(tmp_path, 1, FAIL, emulated=False, device="MI300X")
    write(tmp_path, 2, PASS)
    assert latest(tmp_path) == [{Status.PASS: 1}, {Status.FAIL: 1}]


def test_the_page_is_self_contained_and_links_each_cell_to_its_failures(tmp_path):
    write(tmp_path, 1, FAIL, replace(PASS, op="kda_prefill"))
    assert report(tmp_path).exit_code == 0
    page = (tmp_path / "report.html").read_text()
    for text in ("mine on rocm, emulated", "✕ 1 fail", "✓ 1 pass", FAIL.message, FAIL.repro):
        assert text in page
    links = re.findall(r'(?:href|src)="(.*?)"', page)
    assert len(links) == 2
    assert all(link[0] == "#" and f'id="{link[1:]}"' in page for link in links)


def test_users_text_stays_text(tmp_path):
    tag = '"><script>alert(1)</script>'
    result = Result(tag, tag, tag, tag, Status.FAIL, tag, {}, tag, tag, [tag])
    write(tmp_path, 1, result, arch=tag, commit=tag, versions={tag: tag})
    report(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page


def test_no_runs_or_a_bad_destination_is_bad_input(tmp_path):
    assert report(tmp_path).exit_code == report(tmp_path / "missing").exit_code == 2
    path = write(tmp_path, 1, PASS)
    assert report(tmp_path, "--out", path).exit_code == 2
    assert report(tmp_path, "--out", path / "report.html").exit_code == 2
    assert read_run(path).results == [PASS]
