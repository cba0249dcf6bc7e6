import json
from dataclasses import replace

import pytest

from gradbook.measure import results
from gradbook.measure.results import Results, ResultsError, Row, Run, load, save

RUN = Run("head", "Some card", {"torch": "2.11"}, "abc", "2026-01-01", "By hand.")
SAMPLE = Results(
    (RUN,),
    (
        Row(
            "head", "default", "a", "gradbook", ms=11.0, spread=0.01, rounds=9, memory_mib=0.0, floor_ms=10.0
        ),
        Row("head", "default", "a", "liger", failure="liger_kernel is not installed"),
        Row("head", "default", "b", "gradbook", ms=2.5, metrics={"error": 0.002}),
    ),
)


@pytest.fixture
def path(tmp_path):
    save(SAMPLE, tmp_path / "card-head.json")
    return tmp_path / "card-head.json"


def test_a_file_reads_back(path):
    assert load(path) == load(path.parent) == SAMPLE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_windows_saved_again_reads_the_same(path, encoding):
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert load(path) == SAMPLE


def test_whole_numbers_may_have_a_point(path):
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    assert load(path) == SAMPLE


def test_nulls_and_unknown_keys_are_skipped(path):
    data = json.loads(path.read_text())
    data["rows"][1] |= {"ms": None, "rounds": None, "watts": [float("nan")]}
    path.write_text(json.dumps(data | {"driver": 580}))
    assert load(path) == SAMPLE


def test_queries():
    row = SAMPLE.one(shape="a", candidate="gradbook")
    assert (row.times_floor, row.share_of_floor, row["memory_mib"]) == (1.1, 10 / 11, 0)
    assert SAMPLE.one(shape="b")["error"] == 0.002
    assert SAMPLE.measured().values("candidate") == ["gradbook"]
    assert {shape: len(rows) for shape, rows in SAMPLE.by("shape").items()} == {"a": 2, "b": 1}
    assert SAMPLE.select(shape="b").run == RUN
    with pytest.raises(LookupError, match="2 rows match"):
        SAMPLE.one(candidate="gradbook")
    with pytest.raises(LookupError, match="has no ms: liger_kernel is not installed"):
        SAMPLE.one(candidate="liger")["ms"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.pop("format"), "not written by `gradbook bench`"),
        (lambda data: data.update(format_version=2), "version 2.*upgrade"),
        (lambda data: data.update(format_version="1"), "format_version must be integer, but is '1'"),
        (lambda data: data.pop("card"), "must contain .'card'."),
        (lambda data: data.update(rows={}), "rows must be array"),
        (lambda data: data["rows"].append(3), r"rows\[3\] must be object, but is 3"),
        (lambda data: data["rows"].append(data["rows"][0]), "row 4 repeats"),
        (lambda data: data["rows"][0].update(ms="11"), r"rows\[0\].ms must be number.*is '11'"),
        (lambda data: data["rows"][0].update(ms=float("nan")), "ms must be number.*NaN"),
        (lambda data: data["rows"][0].update(ms=0), "ms must be bigger than 0"),
        (lambda data: data["rows"][0].update(suite="rows"), "of suite 'rows'"),
        (
            lambda data: data["rows"][2].update(metrics={"error": None}),
            r"rows\[2\].metrics.error must be number",
        ),
        (lambda data: data["rows"][0].update(ms=True), "ms must be number"),
        (lambda data: data["rows"][0].update(spread=10**400), "spread must be smaller"),
        (lambda data: data["rows"][0].update(rounds=1.5), "rounds must be integer"),
        (lambda data: data["rows"][0].pop("case"), "must contain .'case'."),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(path, change, message):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))
    with pytest.raises(ResultsError, match=message):
        load(path)


@pytest.mark.parametrize(
    "content", [b"", b'{"format": "gradbook-be', b"\x89PNG\xff\xfe", b"[" * 100_000], ids=len
)
def test_a_damaged_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ResultsError, match="is damaged"):
        load(path)


def test_a_missing_file_or_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(ResultsError, match="cannot read"):
        load(tmp_path / "none.json")
    with pytest.raises(ResultsError, match=r"holds no \.json"):
        load(tmp_path)


@pytest.mark.parametrize("folder", ["results", "gradbook/measure/recorded"], ids=["checkout", "wheel"])
def test_recorded_finds_its_files(tmp_path, monkeypatch, folder):
    monkeypatch.setattr(results, "_PACKAGE", tmp_path / "gradbook")
    monkeypatch.setattr(results, "CHECKOUT", tmp_path if folder == "results" else None)
    with pytest.raises(ResultsError, match="no results are recorded"):
        results.recorded()
    save(SAMPLE, tmp_path / folder / "h100-head.json")
    save(SAMPLE, tmp_path / folder / "a100-head.json")
    assert results.recorded() == SAMPLE
    for card in "cpu", "h100":  # the card's own takes the place of the CPU's
        save(Results((replace(SAMPLE.run, card=card),)), tmp_path / folder / f"{card}-quality.json")
        assert [run.card for run in results.recorded().runs] == [SAMPLE.run.card, card]
