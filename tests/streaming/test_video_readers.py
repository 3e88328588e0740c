import contextlib
import csv
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.base.errors import InputError
from surefoot.streaming import evaluate, read_video

from data import public_data
from permissions import restricted

SIZES = [[100, 400], [120, 380], [90, 410]]


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("wb") as file:
        if isinstance(content, int):
            file.truncate(content)
        else:
            file.write(content.encode())


def mpd(inside, levels=("", "")):
    write(
        "v/m.mpd",
        f"""<?xml version="1.0"?>
<MPD xmlns="urn:mpeg:dash:schema:mpd:2011" mediaPresentationDuration="PT0H0M5.5S"><Period>
<AdaptationSet mimeType="audio/mp4"><Representation id="a" bandwidth="1"/></AdaptationSet>
<AdaptationSet mimeType="video/mp4">{inside}
<Representation id="hi" bandwidth="2000000">{levels[1]}</Representation>
<Representation id="lo" bandwidth="500000">{levels[0]}</Representation>
</AdaptationSet></Period></MPD>""",
    )


def segments(names):
    for name, row in zip(names, SIZES, strict=True):
        for level, size in zip(("lo", "hi"), row, strict=True):
            write(f"v/{level}/{name}", size)


def hls(edit=str):
    segments(["0.ts", "1.ts", "2.ts"])
    for level in ("lo", "hi"):
        write(
            f"v/{level}/index.m3u8",
            edit("#EXTM3U\r\n" + "".join(f"#EXTINF:2.0,\r\n{k}.ts\r\n" for k in range(3))),
        )
    variants = "#EXT-X-STREAM-INF:BANDWIDTH=9,AVERAGE-BANDWIDTH=2000000\nhi/index.m3u8\n"
    variants += '#EXT-X-STREAM-INF:BANDWIDTH=64,CODECS="mp4a.40.2"\naudio.m3u8\n'
    write(
        "v/master.m3u8", f"#EXTM3U\n{variants}#EXT-X-STREAM-INF:BANDWIDTH=500000\nlo/index.m3u8\n"
    )


def assert_small(path="v", **options):
    video = read_video(path, **options)
    assert (video.sizes.tolist(), video.bitrates.tolist(), video.chunk_seconds) == (
        SIZES,
        [0.5, 2],
        2,
    )


def test_dash_by_number_on_disk_and_in_an_archive():
    segments(["007.m4s", "008.m4s", "009.m4s"])
    mpd(
        '<SegmentTemplate timescale="10" duration="20" startNumber="7" '
        'media="$RepresentationID$/$Number%03d$.m4s"/>'
    )
    assert_small()
    assert_small("v/m.mpd")
    assert_small(shutil.make_archive("packed", "gztar", ".", "v"))
    Path("v/lo/008.m4s").unlink()
    with pytest.raises(
        InputError, match=r"m.mpd, Representation 'lo': the segment v/lo/008.m4s is missing"
    ):
        read_video("v")


@pytest.mark.parametrize(
    "entries", ['<S t="5" d="2" r="1"/><S d="1"/>', '<S t="5" d="2" r="-1"/><S t="9" d="1"/>']
)
def test_dash_by_timeline(entries):
    segments(["5.m4s", "7.m4s", "9.m4s"])
    timeline = f"<SegmentTimeline>{entries}</SegmentTimeline>"
    template = f'<SegmentTemplate media="$Time$.m4s">{timeline}</SegmentTemplate>'
    mpd(template, ["<BaseURL>lo/</BaseURL>", "<BaseURL>hi/</BaseURL>"])
    assert_small()


def test_dash_by_list_of_ranges():
    levels = []
    for name, sizes in zip(("lo", "hi"), np.transpose(SIZES), strict=True):
        write(f"v/{name}.mp4", 2000)
        urls = "".join(
            f'<SegmentURL mediaRange="{500 * k}-{500 * k + size - 1}"/>'
            for k, size in enumerate(sizes)
        )
        levels.append(
            f'<BaseURL>{name}.mp4</BaseURL><SegmentList duration="2">{urls}</SegmentList>'
        )
    mpd("", levels)
    assert_small()


@pytest.mark.parametrize(
    ("inside", "message"),
    [
        (
            '<BaseURL>https://cdn.invalid/</BaseURL><SegmentTemplate duration="2" media="x"/>',
            "nothing is fetched",
        ),
        ('<SegmentTemplate duration="0.000001" media="m.mpd"/>', "over 20,000 segments"),
        ('<SegmentTemplate duration="0" media="m.mpd"/>', "not a usable number"),
        ("<SegmentBase/>", "no SegmentTemplate or SegmentList"),
        ("<Oops>", "not valid XML"),
    ],
)
def test_bad_manifests(inside, message):
    mpd(inside)
    with pytest.raises(InputError, match=message):
        read_video("v")


def test_no_entity_is_expanded():
    write("m.mpd", '<!DOCTYPE MPD [<!ENTITY a "aaaa">]><MPD>&a;</MPD>')
    with pytest.raises(InputError, match="DOCTYPE is not allowed"):
        read_video("m.mpd")


def test_hls():
    hls()
    assert_small()
    hls(lambda text: text.replace("1.ts", "#EXT-X-BYTERANGE:50@10\n1.ts"))
    assert read_video("v/master.m3u8").sizes[1].tolist() == [50, 50]
    write("v/hi/index.m3u8", "#EXTINF:2,\n0.ts\n#EXTINF:2,\n1.ts\n")
    with pytest.raises(InputError, match=r"master.m3u8, line 3: the ladder is uneven"):
        read_video("v")
    hls(lambda text: text.replace("2.ts", "3.ts"))
    with pytest.raises(InputError, match=r"index.m3u8, line 7: the segment .*3.ts is missing"):
        read_video("v")


def test_pensieve_and_sabre():
    for level, sizes in enumerate(np.transpose(SIZES)[::-1], 1):
        write(
            f"v/video_size_{level}", "\ufeffbytes\r\n" + "\r\n".join(map(str, sizes)) + "\r\n\r\n"
        )
    assert_small(bitrates="500,2000", chunk_seconds=2)
    write("v/video_size_2", "100\n120\n")
    with pytest.raises(InputError, match="video_size_2, line 2: the ladder is uneven"):
        read_video("v")
    movie = {
        "segment_duration_ms": 2000,
        "bitrates_kbps": [500, 2000],
        "segment_sizes_bits": (8 * np.array(SIZES)).tolist(),
    }
    write("movie", json.dumps(movie))
    assert_small("movie")
    movie["segment_sizes_bits"][1].pop()
    write("movie", json.dumps(movie))
    with pytest.raises(InputError, match="segment 2: the ladder is uneven"):
        read_video("movie")


def test_the_real_manifest_gives_the_sizes_of_the_real_folder():
    dash = public_data("streaming", "formats", "dash")
    for row in csv.DictReader((dash / "segment_sizes.csv").read_text().splitlines()):
        write(f"v/{row['path']}", int(row["bytes"]))
    shutil.copy(dash / "Manifest.mpd", "v")
    ours, theirs = (
        read_video("v"),
        read_video(public_data("streaming", "videos", "envivio"), chunks=49),
    )
    np.testing.assert_array_equal(ours.sizes, theirs.sizes)
    np.testing.assert_array_equal(ours.bitrates, theirs.bitrates)
    assert ours.chunk_seconds == pytest.approx(3.993, abs=1e-3)


def test_a_ladder_makes_a_video():
    video = read_video("3000,1000", chunk_seconds=2, chunks=500)
    np.testing.assert_allclose(video.sizes.mean(axis=0), [250_000, 750_000], rtol=0.03)
    with pytest.raises(InputError, match="higher bitrate"):
        read_video("1,1")


@given(st.integers(0, 400), st.integers(0, 9), st.text('0123456789-"<>/$%x', max_size=4))
def test_any_damage_to_a_manifest_is_read_or_refused_clearly(place, length, text):
    segments(["1.m4s", "2.m4s", "3.m4s"])
    mpd('<SegmentTemplate duration="2" media="$RepresentationID$/$Number$.m4s"/>')
    whole = Path("v/m.mpd").read_text()
    write("v/m.mpd", whole[: 50 + place] + text + whole[50 + place + length :])
    with contextlib.suppress(InputError):
        assert read_video("v").levels >= 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r", "\r\r\n"])
def test_encodings_line_ends_and_no_break_spaces_change_nothing(end, encoding):
    hls()
    mpd(
        '<!-- Vidéo --><SegmentTemplate duration="2" startNumber="0" '
        'media="$RepresentationID$/$Number$.ts"/>'
    )
    movie = {"segment_duration_ms": 2000, "bitrates_kbps": [500, 2000]}
    movie["segment_sizes_bits"] = (8 * np.array(SIZES)).tolist()
    write("movie", json.dumps(movie, indent=2))
    for level, sizes in enumerate(np.transpose(SIZES)):
        write(f"p/video_size_{level}", "".join(f" {size}\n" for size in sizes))
        write(f"p/chunk_vmaf{level}", f"{level + 5}0,5\n" * 3)
    for path in Path().rglob("*"):
        if path.is_file() and path.suffix != ".ts":
            text = path.read_text().replace('"1.0"', f'"1.0" encoding="{encoding}"')
            path.write_bytes(text.replace("\n", end).replace(" ", "\xa0").encode(encoding))
    for path in ("v/master.m3u8", "v/m.mpd", "movie"):
        assert_small(path)
    assert_small("p", bitrates="500,2000", chunk_seconds=2)
    assert read_video("p").vmaf.tolist() == [[50.5, 60.5]] * 3


def test_a_tilde_is_the_home_folder(monkeypatch):
    hls()
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert_small("~/v/master.m3u8")


@pytest.mark.parametrize(
    ("path", "locked", "named"),
    [
        ("v", "v/hi", "v/hi"),
        ("v/master.m3u8", "v", "v/master.m3u8"),
        ("v/master.m3u8", "v/hi", "v/hi/index.m3u8"),
        ("v/master.m3u8", "v/hi/index.m3u8", "v/hi/index.m3u8"),
    ],
)
def test_what_may_not_be_read_is_named_and_not_called_missing(path, locked, named):
    hls()
    assert_small(path)
    message = f"Cannot read {named}: Permission denied"
    with restricted(locked), pytest.raises(InputError, match=message):
        read_video(path)


def test_a_segment_with_no_duration_is_refused_and_not_dropped():
    hls(lambda text: text.replace("#EXTINF:2.0,\r\n1.ts", "1.ts"))
    with pytest.raises(InputError, match=r"index.m3u8, line 4: this segment's #EXTINF"):
        read_video("v")


def read_with_notes(path="v", **options):
    notes = []
    return read_video(path, notify=notes.append, **options), " ".join(notes)


def sidx(references, version=0):
    head = struct.pack(">B3xII", version, 1, 1000) + bytes(16 if version else 8)
    body = b"".join(struct.pack(">III", word, duration, 0) for word, duration in references)
    content = head + struct.pack(">2xH", len(references)) + body
    return struct.pack(">I4s", 8 + len(content), b"sidx") + content


@pytest.mark.parametrize("base", ['<SegmentBase indexRange="16-99"/>', "<SegmentBase/>", ""])
@pytest.mark.parametrize(("version", "nested"), [(0, False), (1, True)])
def test_dash_sizes_from_a_segment_index(base, version, nested):
    Path("v").mkdir()
    for name, sizes in zip(("lo", "hi"), np.transpose(SIZES).tolist(), strict=True):
        body = sidx([(size, 2000) for size in sizes], version) + bytes(sum(sizes))
        body = sidx([(1 << 31 | len(body), 6000)]) + body if nested else body
        Path(f"v/{name}.mp4").write_bytes(struct.pack(">I4s8x", 16, b"ftyp") + body)
    mpd("", [f"<BaseURL>{name}.mp4</BaseURL>{base}" for name in ("lo", "hi")])
    assert_small()
    assert_small(shutil.make_archive("packed", "gztar", ".", "v"))
    whole = Path("v/lo.mp4").read_bytes()
    for damaged, message in (
        (whole[:-1], "shorter"),
        (whole[:40], "damaged"),
        (bytes(99), "no sidx"),
    ):
        Path("v/lo.mp4").write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            read_video("v")


@pytest.mark.parametrize(
    ("total", "period", "template"),
    [("60S", "", 'endNumber="3"'), ("15.5S", ' start="PT10S"', ""), ("6.02S", "", "")],
)
def test_where_a_dash_video_ends(total, period, template):
    segments(["1.m4s", "2.m4s", "3.m4s"])
    mpd(f'<SegmentTemplate duration="2" {template} media="$RepresentationID$/$Number$.m4s"/>')
    text = Path("v/m.mpd").read_text().replace("5.5S", total)
    write("v/m.mpd", text.replace("<Period", f"<Period{period}"))
    assert_small()
    Path("v/lo/3.m4s").unlink()
    with pytest.raises(InputError, match=r"3\.m4s is missing"):
        read_video("v")


def test_dash_ladders_by_link_and_by_codec():
    scheme = "urn:mpeg:dash:adaptation-set-switching:2016"
    link = f'<SupplementalProperty schemeIdUri="{scheme}" value="1"/>'
    sets = [
        ("avc1.4d", "", (1, 2)),
        ("avc3", link, (4,)),
        ("avc1", "", (3, 5)),
        ("hev1", "", (6, 7)),
    ]
    text = '<AdaptationSet contentType="audio"><Representation bandwidth="96000"/></AdaptationSet>'
    for number, (codecs, inside, rates) in enumerate(sets, 1):
        text += f'<AdaptationSet id="{number}" codecs="{codecs}">{inside}'
        text += '<SegmentTemplate duration="2" media="x.m4s"/>'
        text += "".join(f'<Representation id="r{x}" bandwidth="{x}000000"/>' for x in rates)
        text += "</AdaptationSet>"
    write("v/x.m4s", 10**6)
    write("v/m.mpd", f'<MPD mediaPresentationDuration="PT4S"><Period>{text}</Period></MPD>')
    video, notes = read_with_notes()
    assert (video.bitrates.tolist(), video.audio) == ([1, 2, 4], 0.096)
    assert "r3, r5 were left out" in notes
    assert "h264 is used, and --codec picks another" in notes
    assert read_video("v", codec="H265").bitrates.tolist() == [6, 7]
    with pytest.raises(InputError, match=r"no ladder for codec='av1'. It has h264"):
        read_video("v", codec="av1")
    with pytest.raises(InputError, match="no codec to choose"):
        read_video("1,2", codec="av1")


def playlist(name, kbps, durations=(2, 2, 2)):
    for index, seconds in enumerate(durations):
        write(f"v/{name}-{index}.ts", round(kbps * 125 * seconds))
    entries = (f"#EXTINF:{x},\n{name}-{index}.ts\n" for index, x in enumerate(durations))
    write(f"v/{name}.m3u8", "#EXTM3U\n" + "".join(entries))


def master(*variants, head=""):
    entries = (f"#EXT-X-STREAM-INF:{attributes}\n{name}.m3u8\n" for name, attributes in variants)
    write("v/master.m3u8", f"#EXTM3U\n{head}{''.join(entries)}")


def test_hls_backups_other_codecs_and_audio_only_variants_are_no_levels():
    for name, kbps in {"a": 500, "b": 1000, "c": 400, "d": 800}.items():
        playlist(name, kbps)
    master(
        ("https://cdn.invalid/a", 'BANDWIDTH=500000,CODECS="avc1.4d,mp4a.40.2"'),
        ("a", 'BANDWIDTH=500000,CODECS="avc1.4d,mp4a.40.2"'),
        ("b", 'CODECS="mp4a.40.2, avc1.64",BANDWIDTH=1000000'),
        ("c", 'BANDWIDTH=400000,CODECS="hvc1.2"'),
        ("d", 'BANDWIDTH=800000,SUPPLEMENTAL-CODECS="dvh1.08/db4h",CODECS="hvc1.2"'),
        ("sound", 'BANDWIDTH=96000,CODECS="ac-4.02.01.01"'),
    )
    video, notes = read_with_notes()
    assert video.bitrates.tolist() == [0.5, 1]
    assert all(word in notes for word in ("1 backup variant", "sound.m3u8", "hevc (2 levels)"))
    assert read_video("v", codec="hevc").bitrates.tolist() == [0.4, 0.8]


def test_a_video_with_an_audio_group_scores_the_same_as_hls_and_as_dash():
    for name, kbps in {"500": 500, "1500": 1500, "sound": 128}.items():
        playlist(name, kbps, [2] * 12)
    group = '#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="a",URI="sound.m3u8"\n'
    master(*((x, f'BANDWIDTH={1100 * (x + 128)},AUDIO="a"') for x in (500, 1500)), head=group)
    levels = "".join(f'<Representation id="{x}" bandwidth="{x}000"/>' for x in (500, 1500))
    write(
        "v/m.mpd",
        '<MPD mediaPresentationDuration="PT24S"><Period><AdaptationSet mimeType="audio/mp4">'
        '<Representation bandwidth="128000"/></AdaptationSet><AdaptationSet><SegmentTemplate '
        f'duration="2" startNumber="0" media="$RepresentationID$-$Number$.ts"/>{levels}'
        "</AdaptationSet></Period></MPD>",
    )
    as_hls, as_dash = (evaluate(None, "synthetic:3", f"v/{x}") for x in ("master.m3u8", "m.mpd"))
    assert (as_hls.video.bitrates.tolist(), as_hls.video.audio) == ([0.5, 1.5], 0.128)
    assert as_hls.qoe == pytest.approx(as_dash.qoe)


def test_uneven_segments_keep_their_durations():
    durations = [5.76, 3.84, 3.84, 1.0]
    for kbps in (500, 1000):
        playlist(kbps, kbps, durations)
    master((500, "BANDWIDTH=500000"), (1000, "BANDWIDTH=1000000"))
    video = read_video("v")
    assert (video.durations.tolist(), video.chunk_seconds) == (durations, pytest.approx(4.48))
    assert evaluate(None, "synthetic:1", video).chunks["rate"].duration[0].tolist() == durations
    playlist(1000, 1000, [3.84, 5.76, 3.84, 1.0])
    with pytest.raises(InputError, match=r"Segment 1 lasts 3\.84 s in this level"):
        read_video("v")


def test_hls_levels_under_two_audio_groups_and_audio_within_the_video():
    for kbps in (100, 164, 300, 64):
        playlist(kbps, kbps)
    head = '#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="64",DEFAULT=YES\n'
    head += '#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="64",URI="64.m3u8"\n'
    listed = [(x, f'BANDWIDTH={x + a}000,AUDIO="{a}"') for x in (100, 164, 300) for a in (64, 128)]
    master(*listed, head=head)
    video = read_video("v")
    assert (video.bitrates.tolist(), video.audio) == ([0.1, 0.164, 0.3], 0)


def test_dash_video_in_another_role_is_left_out_and_a_playout_rate_of_1_is_not():
    segments(["1.m4s", "2.m4s", "3.m4s"])
    mpd('<SegmentTemplate duration="2" media="$RepresentationID$/$Number$.m4s"/>')
    levels = "".join(f'<Representation bandwidth="{x}"/>' for x in (1, 2, 3))
    sign = f'<AdaptationSet><Role value="sign"/>{levels}</AdaptationSet></Period>'
    text = Path("v/m.mpd").read_text().replace('id="hi"', 'id="hi" maxPlayoutRate="1"')
    write("v/m.mpd", text.replace("</Period>", sign))
    assert_small()
    assert "other roles" in read_with_notes()[1]
