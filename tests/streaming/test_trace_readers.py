import contextlib
import gzip
import io
import json
import tarfile
import tracemalloc
import zipfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.base.errors import InputError
from surefoot.streaming import read_traces
from surefoot.streaming.readers import files, json_tables, tables
from surefoot.streaming.traces import Trace, hold_out

from data import public_data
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
    traces = read_traces(public_data("streaming", "formats", "mahimahi"))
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


def read_with_notes(text, **options):
    notes = []
    return read(text, notify=notes.append, **options), " ".join(notes)


def summary(traces):
    return [(round(trace.seconds, 2), round(trace.mean, 3)) for trace in traces]


def table(header, row, count=11):
    return "\n".join([header, *map(row, range(count))]) + "\n"


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y.%m.%d_%H.%M.%S", "%Y/%m/%d %H:%M:%S", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p"),
        *("%d.%m.%Y %H:%M:%S", "%d-%b-%Y %H:%M:%S", "%d/%b/%Y:%H:%M:%S +0100", "%Y%m%d%H%M%S"),
        *("%Y%m%dT%H%M%SZ", "%a %b %d %H:%M:%S UTC %Y", '"%B %d, %Y %H:%M:%S.%f"', "%H:%M:%S"),
        *("%Y-%m-%d_%H-%M-%S", "%Y-%m-%dT%H:%M:%S.%f-05:00", "%d/%m/%y %H:%M:%S"),
    ],
)
def test_every_spelling_of_a_date_gives_the_same_seconds_across_midnight(spelling):
    start = datetime(2021, 3, 4, 23, 59, 55)
    text = table("time,mbps", lambda i: f"{start + timedelta(seconds=i):{spelling}},2")
    assert read(text)[0].times.tolist() == list(range(11))


@pytest.mark.parametrize(
    ("header", "row", "options", "expected"),
    [
        ("time,video_bitrate_kbps,bandwidth", lambda i: f"{i},750,2", {}, [(10, 2)]),
        ("timems,ratekbps", lambda i: f"{500 * i},800", {}, [(5, 0.8)]),
        ("session,size (Mb),start,end", lambda i: f"a,4,{4 * i},{4 * i + 2}", {}, [(42, 2)]),
        ("time,mbps", lambda i: f"{45356.5 + i / 8640:.8f},2", {"time_unit": "days"}, [(100, 2)]),
        ("time,kbps,note", lambda i: f"{i},800,{'tunnel' * (i < 4)}", {}, [(10, 0.8)]),
        ("", lambda i: f"{i},{1 + 10 * (i == 1)}", {}, [(10, 2)]),
        ("date time kbps", lambda i: f"2024-05-01 09:00:{i:02} 800", {}, [(10, 0.8)]),
        ("time,bytes", lambda i: f"{2 * i},{250_000 * (1 + i % 2)}", {}, [(20, 1.5)]),
        ("time,rx_bytes", lambda i: f"{i},{10**9 + 250_000 * i}", {}, [(10, 2)]),
        ("time,rx_bytes", lambda i: f"{i},{250_000 * (i % 10 or i // 10)}", {}, [(10, 2)]),
        ("time,Bytes Received/sec", lambda i: f"{5 * i},250000", {}, [(50, 2)]),
        ("Time (US/Eastern),rxkbps", lambda i: f"{1.7e9 + i},80", {}, [(10, 0.08)]),
        ("time,mbps,session_state", lambda i: f"{i},2,{'ab'[i // 3 % 2]}", {}, [(10, 2)]),
        ("timestamp,bytes,transfer_ms", lambda i: f"{1.7e9 + 4 * i},250000,1000", {}, [(41, 2)]),
        ("time,lat,speed,bytes", lambda i: f"{i},50,13,250000", {}, [(10, 2)]),
        ("\ttime\tkbps", lambda i: f"{i}\t{2 * i}\t800", {}, [(20, 0.8)]),
        (",0", lambda i: f"{i},2", {}, [(10, 2)]),
        ("time,mbps", lambda i: f"2021-03-14 10:00:{i:02} +0000 UTC,2", {}, [(10, 2)]),
        ("time,mbps", lambda i: f"10:00:{i // 2:02}:{500 * (i % 2):03},2", {}, [(5, 2)]),
        ("", lambda i: json.dumps({"event": "start", "time": i, "mbps": 2}), {}, [(10, 2)]),
        ("duration_s,kbps", lambda i: "3,800", {}, [(33, 0.8)]),
        ("start,duration_ms,bytes", lambda i: f"{4000 * i},2000,500000", {}, [(42, 2)]),
        ("", lambda i: f"{15e11 + 900 * i:.0f} {900 * i} 50.5 1.5 225000 900", {}, [(9, 2)]),
        (
            "Timestamp,Speed,Operatorname,CellID,DL_bitrate,UL_bitrate",
            lambda i: f"2021.03.04_10.00.{i:02},0,X,{i % 2},800,90",
            {},
            [(10, 0.8)],
        ),
        (
            "time (ns GMT),session_id,size,cwnd,in_flight,delivery_rate",
            lambda i: f"{16 * 10**17 + i * 10**9},v{i % 2},9,50,0,{125_000 * (1 + i % 2)}",
            {},
            [(10, 1), (8, 2)],
        ),
        ("time,device,mbps", lambda i: f"{i // 2},p{i % 2},{1 + i % 2}", {}, [(5, 1), (4, 2)]),
        ("time,mbps", lambda i: f"{i % 6},{1 + i // 6}", {}, [(5, 1), (4, 2)]),
        ("time,mbps", lambda i: f"{1.7e9 + i + 9000 * (i > 5)},{1 + i // 6}", {}, [(5, 1), (4, 2)]),
        ("t,mbps", lambda i: f"{i},1" if i != 6 else "Second run\nt,mbps", {}, [(5, 1), (3, 1)]),
        (
            "session,bytes,start,end",
            lambda i: f"{'#1' if i < 6 else 'Room #2'},500000,{4 * i},{4 * i + 2}",
            {},
            [(22, 2), (18, 2)],
        ),
        (
            "bytes,start,end,session",
            lambda i: f"500000,{4 * i},{4 * i + 2},Player #{i // 6}",
            {},
            [(22, 2), (18, 2)],
        ),
    ],
)
def test_logs_as_tools_write_them(header, row, options, expected):
    assert summary(read(table(header, row), **options)) == expected


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("time,mbps,rtt\n0,2,9\n10,2,9\n", "not used: rtt"),
        ("time,mbps\n0,2\n10,2\nTotal,4\nMean,2\n", "line 4, 'Total', was left out"),
        ("time,mbps\n0,2\n# 5,9\n10,2\n", "commented out, from line 3"),
        ("oops 7\n0 2\n5 2\n10 2\n", "line 1 was taken for a title"),
        ("session,time,mbps\na,0,2\na,5,2\na,10,2\nb,3,1\n", "1 recording with one row"),
        ("bytes,start,end\n2500000,0,10\n7,10,10\n", "took no time"),
    ],
)
def test_what_is_left_out_is_named(text, note):
    traces, notes = read_with_notes(text)
    assert summary(traces) == [(10, 2)]
    assert note in notes


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("time,kbps,note\nn/a,800,x\n1,800,x\n2,800,x\n", {}, "line 2: column 1 is 'n/a'"),
        ("NA 5\n1 5\n2 5\n3 5\n", {}, "line 1: column 1 is 'NA'"),
        (table("time,mbps", lambda i: f"{45356.5 + i / 8640:.8f},2"), {}, "spreadsheet's days"),
        ("time,mbps\n01/02/2024 10:00,1\n03/05/2024 10:00,1\n", {}, "day or the month"),
        ("time,mbps\n2024-05-01 10:00,1\n2024-13-41 10:01,1\n", {}, "line 3: this is not a time"),
        ("time,link_kbps,bandwidth\n0,5,1\n1,5,1\n", {}, "several columns"),
        ("t,mbps,x\n0,1,1\n1,1,1\n", {"columns": {"start": "x"}}, "start= would go unused"),
        ("time,mbps\n#DIV/0!,5\n1,4\n2,4\n", {}, "line 2: column 1 is '#DIV/0!'"),
        ("bytes;start;end\n500.000;0;2\n600.000;4;6\n", {}, "may mark thousands"),
        ("time,latency\n0,5\n1,4\n", {}, "not clear which"),
        ("time,mbps\n00:00,5\n00:01,4\n", {}, "hours or minutes"),
        ('{"start": {}, "intervals": [], "error": "no route"}', {}, "iperf3 failed: no route"),
        ('{"start": {"version": "iperf 3"}, "intervals": [{', {}, "not the whole JSON output"),
    ],
)
def test_what_has_two_readings_or_none_is_refused(text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_iperf3_whole_appended_or_streamed():
    sums = [{"start": s, "end": s + 1, "bits_per_second": 8e6, "omitted": False} for s in range(5)]
    intervals = [{"sum": each} for each in [sums[0] | {"omitted": True}, *sums]]
    whole = json.dumps({"start": {"version": "iperf 3.9"}, "intervals": intervals}, indent="\t")
    traces, notes = read_with_notes(f"{whole}\n{whole}")
    assert (summary(traces), "omitted" in notes) == ([(5, 8), (5, 8)], True)
    events = [{"event": "start"}, *({"event": "interval", "data": each} for each in intervals)]
    assert summary(read("\n".join(map(json.dumps, events)))) == [(5, 8)]


def test_gzipped_logs_and_names_like_those_of_system_files(monkeypatch):
    Path("desktop.csv").write_text(lines("{t},{r}"))
    Path("notes.csv.gz").write_bytes(gzip.compress(lines("{t},{r}").encode()))
    assert summary(read_traces(".")) == [(4.25, 1.919)] * 2
    Path("cut.gz").write_bytes(Path("notes.csv.gz").read_bytes()[:-12])
    with pytest.raises(InputError, match=r"Cannot read cut\.gz"):
        read_traces("cut.gz")
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 8192)
    Path("bomb.gz").write_bytes(gzip.compress(b"0 1\n" * 10_000))
    with pytest.raises(InputError, match="the limit for one file"):
        read_traces("bomb.gz")


@given(
    layout=st.sampled_from(
        ["{t} {r}", "{t},{r}", '"{t}"; "{r}";', "{t}\t{r}\n", '{{"t": {t}, "mbps": {r}}}', "list"]
    ),
    odd=st.sampled_from(["", "# a remark\n", "\n\n"]),
    place=st.integers(1, 59),
    size=st.integers(1, 300),
)
def test_the_size_of_the_blocks_changes_neither_values_nor_line_numbers(layout, odd, place, size):
    def text(rates):
        if layout == "list":
            return json.dumps([{"t": t, "mbps": r, "x": [{}, {}]} for t, r in enumerate(rates)])
        rows = [layout.format(t=t, r=r) + "\n" for t, r in enumerate(rates)]
        return "".join([*rows[:place], odd, *rows[place:]])

    rates = (1 + np.arange(60) / 8).tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "BLOCK_CHARACTERS", size)
        patch.setattr(json_tables, "BLOCK_CHARACTERS", size)
        assert read(text(rates))[0].rates.tolist() == rates
        rates[place] = -7
        line = place + 1 if layout == "list" else text(rates).partition("-7")[0].count("\n") + 1
        with pytest.raises(InputError, match=f"line {line}: the rate is negative"):
            read(text(rates))


def test_a_large_file_needs_a_few_times_its_size(monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_CHARACTERS", 1 << 14)
    Path("log").write_text("".join(f"{10**6 + i // 2}\n" for i in range(200_000)))
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2 << 20)  # So much is set aside for reading.
    tracemalloc.start()
    read_traces("log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9 * Path("log").stat().st_size
