import contextlib
import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.base.errors import InputError
from surefoot.streaming import read_traces
from surefoot.streaming.readers import files
from surefoot.streaming.traces import Trace, hold_out

from data import shared
from permissions import restricted

TIMES, RATES = [0, 1.5, 2, 4.25], [1.5, 0.75, 0, 3.125]


def read(text, name="log", encoding="utf-8", **options):
    Path(name).write_bytes(text.encode(encoding))
    return read_traces(name, **options)


def lines(layout, time=lambda t: t, rate=lambda r: r):
    return "".join(
        layout.format(t=time(t), r=rate(r)) + "\n" for t, r in zip(TIMES, RATES, strict=True)
    )


def assert_clean(traces):
    (trace,) = traces
    np.testing.assert_allclose(trace.times, TIMES, atol=1e-6)
    np.testing.assert_allclose(trace.rates[1:], RATES[1:])


@given(
    separator=st.sampled_from([" ", "\t", ",", ";", ", ", "  ", "|"]),
    decimal_comma=st.booleans(),
    header=st.sampled_from(
        ["", "time{0}bandwidth\n", "# Time (s){0}Throughput (Mbit/s)\n", "TIME{0}RATE_MBPS\n"]
    ),
    title=st.sampled_from(["", "Drive test 2024\n\n", "# logged by hand, twice\n"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    quoted=st.booleans(),
)
def test_a_log_as_people_save_it_reads_like_a_clean_one(
    separator, decimal_comma, header, title, end, encoding, quoted
):
    body = lines(separator.join(['"{t}"', '"{r}"'] if quoted else ["{t}", "{r}"]))
    if decimal_comma and (quoted or "," not in separator):
        body = body.replace(".", ",")
    assert_clean(
        read((title + header.format(separator) + body).replace("\n", end), encoding=encoding)
    )


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("time_ms,kbps\n" + lines("{t},{r}", lambda t: 1000 * t, lambda r: 1000 * r), {}),
        ("speed [MB/s];when\n" + lines("{r};{t}", rate=lambda r: r / 8), {}),
        (
            "timestamp,rtt,bytesPerSecond\n"
            + lines("{t},9,{r}", lambda t: 1.7e9 + t, lambda r: r * 125_000),
            {},
        ),
        ("time,rate\nms,bps\n" + lines("{t},{r}", lambda t: 1000 * t, lambda r: 1e6 * r), {}),
        (lines("{t} {r}", lambda t: 1.7e12 + 1000 * t), {}),
        (lines("2024-05-01T23:59:{t:05.2f}Z,{r}"), {}),
        (lines("2024-05-01 09:00:{t:05.2f} {r} # ok"), {}),
        ("time,speed_kmh,upload_speed,dl\n" + lines("{t},50,3,{r}"), {}),
        ("cell,time,mbps,operator,tech,mode\n" + lines("A,{t},{r},b,c,d"), {}),
        (
            "time,kbps\n# phone A, morning\n---,---\n" + lines("{t},{r}", rate=lambda r: 1000 * r),
            {},
        ),
        ("date,time,mbps\n" + lines("2024-05-01,09:00:{t:05.2f},{r}"), {}),
        (lines("{t}\t\t{r}"), {}),
        (lines("9:00:{t:05.2f}\t{r}"), {}),
        (
            lines("{t} {r}", lambda t: 1000 * t, lambda r: 1000 * r),
            {"time_unit": "ms", "rate_unit": "kbit/s"},
        ),
        (
            lines("7 {r} {t}", rate=lambda r: r * 2),
            {"columns": {"time": 3, "rate": 2}, "scale": 0.5},
        ),
        (lines('{{"t": {t}, "mbps": {r}}}'), {}),
        (
            json.dumps(
                [
                    {"duration_ms": d, "bandwidth_kbps": 1000 * r}
                    for d, r in zip([1500, 500, 2250], RATES[1:], strict=True)
                ]
            ),
            {},
        ),
    ],
)
def test_units_times_and_columns(text, options):
    assert_clean(read(text, **options))


def test_mahimahi():
    assert read("1\n")[0].mean == pytest.approx(12)
    (trace,) = read("0\n100\n100\n950\n")
    np.testing.assert_allclose(
        [trace.times, trace.rates], [[0, 0.1, 0.9, 0.95], [0, 0.36, 0, 0.24]]
    )


def test_the_real_mahimahi_files_have_their_known_means():
    traces = read_traces(shared("streaming", "formats", "mahimahi"))
    assert [trace.mean for trace in traces] == pytest.approx([4.56032, 0.520501], rel=1e-5)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "mapped"])
def test_a_players_log_gives_a_trace_for_each_playback(kind):
    rows = [("a", 1e6, 10, 12), ("b", 5e5, 11, 15), ("a", 7, 13, 13), ("a", 1e6, 15, 16)]
    names = (
        ["who", "n", "t0", "t1"]
        if kind == "mapped"
        else ["playback_id", "Bytes", "start_time", "end_time"]
    )
    text = "\n".join(",".join(map(str, row)) for row in [names, *rows])
    if kind == "jsonl":
        text = "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    columns = (
        dict(zip(["playback", "bytes", "start", "end"], names, strict=True))
        if kind == "mapped"
        else {}
    )
    a, b = read(text, columns=columns)
    assert (a.playback, a.times.tolist(), a.rates[1:].tolist()) == ("a", [0, 2, 6], [4, 8])
    assert (b.name, b.mean) == ("log#b", 1)


def test_sizes_have_units_and_overlapping_downloads_add_up():
    header = "segment_id,session,media_start,media_end,size_kb,start_ms,end\n"
    (trace,) = read(header + "1,a,0,4,500,0,2000\n2,a,4,8,250,1000,3000\n")
    np.testing.assert_allclose([trace.times, trace.rates], [[0, 1, 2, 3], [0, 2, 3, 1]])


def test_a_part_of_an_archive_that_could_be_two_is_refused():
    with zipfile.ZipFile("logs.zip", "w") as archive:
        for name in ("train/a", "test/train/b"):
            archive.writestr(name, lines("{t} {r}"))
    with pytest.raises(InputError, match="any of test/train, train"):
        read_traces("logs.zip/train")


def test_a_split_keeps_playbacks_and_copies_together():
    rng = np.random.default_rng(0)
    traces = [Trace(str(i), np.arange(9), rng.random(9), playback=str(i // 3)) for i in range(30)]
    copies = [Trace("copy", trace.times + 5, 2 * trace.rates) for trace in traces]
    own, held = hold_out(traces + copies, 0.3, 0)
    assert len(held) == 18
    assert not {t.fingerprint for t in own} & {t.fingerprint for t in held}
    assert {t.playback for t in own} & {t.playback for t in held} == {None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1\n\n2 1\n1 1\n", "log, line 4: time runs backwards"),
        ("t,rate\n0,1\n1,-2\n", "log, line 3: the rate is negative"),
        ("0 5\n1 0\n2 0\n", "log, line 3: the trace carries nothing"),
        ("0 1\n1 nan\n2 1\n", "line 2: column 2 is 'nan'"),
        ("0 1\n1 2\n2\n3 1\n", "line 3: it has 1 columns"),
        ("0 1500\n1 2500\n", "--rate-unit"),
        ("0 1\n1000 2\n2000 1\n", "--time-unit"),
        ("time,mb/s\n0,1\n1,2\n", "bits or bytes.*--rate-unit"),
        ("0,1,5\n1,2,5\n", "--columns"),
        ("1.5\n2.5\n", "needs a column of times"),
        ("t;kbps\n0;950\n1;1,200\n", "may mark thousands"),
        ("id,bytes,start,end\na,5,2,1\n", "line 2: time runs backwards"),
        ('{"id": 1, "bytes": 5, "start": 1, "end": 2}\n{"id": \n', "line 2: it is not valid JSON"),
        ('t,kbps\n0,"1,500"\n1,"2,600"\n', "may mark thousands"),
        ("t;kbps\n0;1.500\n1;950\n", "may mark thousands"),
        ("id,bytes,start,end\na,500.123,1,2\n", "whole number"),
        ("time,kbps\n0,900\n1,2,600\n2,800\n", "line 3: it has 3 columns"),
        ("time\tmbps\trtt\n0\t1\t9\n1\t\t45\n2\t1\t9\n", "line 3: column 2 is ''"),
        ("0 NA\n1 5\n2 5\n", "line 1: column 2 is 'NA'"),
        ("time_ms,kbps\n0,\n1000,\n2000,\n", "column 2 is ''"),
        ("time,kbytes\n0,5\n1,6\n", "not a known rate"),
        ("time,a_mbps,b_mbps\n0,5,1\n1,6,1\n", "several columns"),
        ("45425.500012 1\n45425.500024 2\n", "--time-unit"),
        ("id,bytes,start,end\na,5,10,12\na,5,2,4\n", "line 3: time runs backwards"),
        ("just words\n", "holds no trace"),
    ],
)
def test_a_bad_log_is_refused_with_its_place(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@given(st.text('0123456789 .,;-e\t\n"#{}[]:tms', max_size=60))
def test_any_text_is_read_or_refused_clearly(text):
    with contextlib.suppress(InputError):
        assert all(trace.mean > 0 for trace in read(text))


@pytest.mark.parametrize("kind", ["folder", "zip", "tar.gz"])
def test_folders_and_archives_are_read_in_place_skipping_other_files(kind):
    clean = lines("{t} {r}").encode()
    members = {
        "train/a": clean,
        "test/b": clean,
        "train/.DS_Store": b"\0\1",
        "train/README.md": b"1 2\n",
    }
    if kind != "folder":
        members |= {"train/plot.png": b"\x89PNG\0\0", "../../escape/c": clean}
    path = Path(f"logs.{kind}")
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    elif kind == "tar.gz":
        with tarfile.open(path, "w:gz") as archive:
            for name, data in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    else:
        for name, data in members.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    notes = []
    assert_clean(read_traces(path / "train", notify=notes.append))
    assert ".DS_Store" in notes[0]
    assert len(read_traces(path, notify=notes.append)) == 2
    assert list(Path().iterdir()) == [path]


def test_limits_and_broken_archives(monkeypatch):
    with zipfile.ZipFile("big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log", "0 1\n" * 10_000)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 8192)
    with pytest.raises(InputError, match="the limit for one file"):
        read_traces("big.zip")
    monkeypatch.setattr(files, "MAX_TOTAL_BYTES", 100)
    with pytest.raises(InputError, match="Name a part of it"):
        read_traces("big.zip")
    Path("cut.zip").write_bytes(Path("big.zip").read_bytes()[:60])
    with pytest.raises(InputError, match="holds no trace"):
        read_traces("cut.zip")
    with pytest.raises(InputError, match=r"Did you mean big\.zip"):
        read_traces("bgi.zip")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        "# Débit\ntime (µs); rate (k bit / s)\n \n"
        + lines("{t}; {r} ", lambda t: 1e6 * t, lambda r: 1000 * r),
        lines("2024-05-01 09:00:{t:05.2f} {r}"),
        "# Débit\n" + lines('{{"t": {t}, "mbps": {r}}}'),
    ],
    ids=["csv", "columns", "jsonl"],
)
def test_encodings_line_ends_and_no_break_spaces_change_nothing(text, end, encoding):
    def read_saved(text):
        return read(text.replace("\n", end).replace(" ", "\N{NO-BREAK SPACE}"), encoding=encoding)

    assert_clean(read_saved(text))
    with pytest.raises(InputError, match="line 3: the rate is negative"):
        read_saved("0 1\n1 1\n2 -1\n")


def test_binary_files_of_any_size_are_skipped_with_a_note(monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 8192)
    Path("a").write_text(lines("{t} {r}"))
    Path("capture").write_bytes(bytes(range(256)) * 100)
    Path("padded").write_bytes(b"\0\0\n0 1\n1 2\n2 3\n")
    notes = []
    assert_clean(read_traces(".", notify=notes.append))
    assert notes == ["Skipped in ., as not traces: capture, padded"]


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a").write_text(lines("{t} {r}"))
    assert_clean(read_traces("~/a"))
    assert_clean(read_traces([Path("~")]))


@pytest.mark.parametrize(
    ("path", "locked", "mode", "named"),
    [
        ("logs", "logs/private", 0, "logs/private"),
        ("logs", "logs/private", 0o444, "logs/private/b"),
        ("logs", "logs/private/b", 0, "logs/private/b"),
        ("logs/private", "logs/private", 0, "logs/private"),
        ("logs/private/b", "logs/private", 0, "logs/private/b"),
        ("logs/private/b", "logs/private/b", 0, "logs/private/b"),
    ],
)
def test_what_may_not_be_read_is_named(path, locked, mode, named):
    Path("logs/private").mkdir(parents=True)
    for name in ("logs/a", "logs/private/b"):
        Path(name).write_text(lines("{t} {r}"))
    assert len(read_traces("logs")) == 2
    message = f"Cannot read {named}: Permission denied"
    with restricted(locked, mode), pytest.raises(InputError, match=message):
        read_traces(path)


def test_a_broken_link_is_named_unless_it_is_hidden():
    Path("a").write_text(lines("{t} {r}"))
    Path(".#a").symlink_to("an editor's lock")
    assert_clean(read_traces("."))
    Path("b").symlink_to("unmounted/b")
    with pytest.raises(InputError, match="Cannot read b: No such file"):
        read_traces(".")
