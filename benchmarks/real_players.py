"""Playing a video in hls.js and dash.js, in headless Chromium, over links that follow traces.

It needs chromium, ffmpeg and npm. Every server is on loopback, and the browser resolves no name.
"""

import asyncio
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from surefoot.streaming import PlayerConfig, Trace

FILES = Path(__file__).parent / "browser"
KBPS, CHUNK_SECONDS, VIDEO_SECONDS = (300, 750, 1200, 1850, 2850, 4300), 2, 100
HLS_FACTORS = (1.1, 1.0)
"""hls.js's own rule scores higher with these than with its defaults, of 0.95 and 0.7."""
LIVE_HEAD_START = 20
TICK = 0.025
FLUSH_SECONDS = 0.095
_TYPES = {".mjs": "text/javascript", ".js": "text/javascript", ".html": "text/html"}
_FLAGS = (
    "--headless --disable-gpu --mute-audio --no-first-run --no-proxy-server --disable-quic "
    "--disable-background-networking --disable-component-update --disable-sync "
    "--disable-background-timer-throttling --autoplay-policy=no-user-gesture-required "
    "--audio-buffer-size=8192 --window-size=200,200"
)


def set_up():
    """Install the players and encode the video, once. Returns the DASH manifest."""
    if not (FILES / "node_modules" / "dashjs").is_dir():
        options = ["--silent", "--no-package-lock", "--no-audit", "--ignore-scripts"]
        subprocess.run(["npm", "install", *options], cwd=FILES, check=True)
    manifest = FILES / "video" / "manifest.mpd"
    if not manifest.exists():
        with tempfile.TemporaryDirectory(dir=FILES) as folder:
            _encode(Path(folder, "video"))
            Path(folder, "video").rename(manifest.parent)
    return manifest


def _encode(folder):
    """The picture is tiny, and padded to its bitrate, so that many can be decoded at once.

    The audio ends a little early: hls.js can hang before a last audio segment of one frame.
    """
    folder.mkdir()
    line = f"ffmpeg -v error -f lavfi -i testsrc2=s=64x36:r=10:d={VIDEO_SECONDS} "
    line += f"-f lavfi -i anoisesrc=d={VIDEO_SECONDS - 0.05}:r=48000:a=0.1 "
    for index, kbps in enumerate(KBPS):
        limits = (f"-{name}:v:{index} {kbps}k" for name in ("b", "minrate", "maxrate"))
        line += f"-map 0:v {' '.join(limits)} -bufsize:v:{index} {kbps // 2}k "
    line += "-map 1:a -c:a aac -aac_coder fast -ac 2 -b:a 128k -c:v libx264 -preset ultrafast "
    line += f"-pix_fmt yuv420p -g {10 * CHUNK_SECONDS} -sc_threshold 0 -x264-params nal-hrd=cbr "
    line += f"-f dash -seg_duration {CHUNK_SECONDS} -use_timeline 0 -hls_playlist 1"
    sets = ["-adaptation_sets", "id=0,streams=v id=1,streams=a"]
    subprocess.run([*line.split(), *sets, folder / "manifest.mpd"], check=True)


@dataclass
class Job:
    player: str
    trace: Trace
    controller: Path | None = None
    """An exported module; None for the player's own logic."""
    buffer_cap: float = 30
    seconds: float = VIDEO_SECONDS - 1
    """Of video to play."""
    seek: tuple[float, float] | None = None
    """After so many seconds of video, to where."""
    max_level: int | None = None
    live: bool = False
    hls_factors: tuple[float, float] = HLS_FACTORS


@dataclass(eq=False)
class _Download:
    writer: asyncio.StreamWriter
    body: bytes
    arrived: float = 0.0
    written: int = 0
    flushed_at: float = 0.0
    done: asyncio.Event = field(default_factory=asyncio.Event)


class _Server:
    """One playback's. From its first segment on, all downloads of video share the trace's rate."""

    def __init__(self, job, everyone_ready, delay):
        self.job, self.result = job, asyncio.get_running_loop().create_future()
        self._everyone_ready, self._delay = everyone_ready, delay
        rates = job.trace.rates[1:] * 125_000 * PlayerConfig.payload
        self._carried = np.append(0, np.cumsum(np.diff(job.trace.times) * rates))
        self._downloads, self._zero, self._spent, self._on_air = [], None, 0.0, 0.0
        self.page = b""

    def tick(self):
        if self._zero is None:
            return
        now, trace = time.monotonic(), self.job.trace
        loops, rest = divmod(now - self._zero, trace.seconds)
        carried = loops * self._carried[-1] + np.interp(rest, trace.times, self._carried)
        budget, self._spent = carried - self._spent, carried
        waiting = sorted(self._downloads, key=lambda each: len(each.body) - each.arrived)
        for index, each in enumerate(waiting):
            share = min(budget / (len(waiting) - index), len(each.body) - each.arrived)
            budget, each.arrived = budget - share, each.arrived + share
            is_complete = each.arrived > len(each.body) - 0.5
            if not each.writer.is_closing() and (
                is_complete or now > each.flushed_at + FLUSH_SECONDS
            ):
                end = len(each.body) if is_complete else int(each.arrived)
                each.writer.write(each.body[each.written : end])
                each.written, each.flushed_at = end, now
            if is_complete:
                self._downloads.remove(each)
                each.done.set()

    async def serve(self, reader, writer):
        """Requests on one connection. The browser closes it to abandon a download."""
        sending = None
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = re.search(r"(?i)content-length: (\d+)", head)
                posted = await reader.readexactly(int(length[1])) if length else b""
                path = head.split()[1].partition("?")[0]
                sending = asyncio.create_task(self._respond(path, posted, writer))
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            self._downloads = [each for each in self._downloads if each.writer is not writer]
            if sending:
                sending.cancel()
            writer.close()

    async def _respond(self, path, posted, writer):
        if path == "/ready":
            await self._everyone_ready.wait()
            await asyncio.sleep(self._delay)
            self._on_air = time.time() - LIVE_HEAD_START
        elif path == "/result":
            self.result.set_result(json.loads(posted))
        elif path.startswith("/video/"):
            if "chunk" in path and self._zero is None:
                self._zero = time.monotonic()
            await asyncio.sleep(PlayerConfig.round_trip)
        body = self._content(path)
        writer.write(
            f"HTTP/1.1 {'404 Not Found' if body is None else '200 OK'}\r\n"
            f"Content-Type: {_TYPES.get(Path(path).suffix, 'application/octet-stream')}\r\n"
            f"Content-Length: {len(body or b'')}\r\nCache-Control: no-store\r\n"
            "Origin-Agent-Cluster: ?0\r\n\r\n".encode()
        )
        if body and path.startswith("/video/") and self._zero is not None:
            self.tick()
            self._downloads.append(download := _Download(writer, body))
            await download.done.wait()
        else:
            writer.write(body or b"")

    def _content(self, path):
        job = self.job
        if path == "/job":
            settings = {"controller": job.controller is not None, "trace": None, "kbps": KBPS}
            settings |= {"chunk_seconds": CHUNK_SECONDS, "deadline": 1.6 * job.seconds + 20}
            return json.dumps(asdict(job) | settings).encode()
        pages = {
            "/all.html": self.page,
            "/one.html": b"<script type=module src=playback.mjs></script>",
        }
        if path in (*pages, "/ready", "/result"):
            return pages.get(path, b"")
        file = job.controller if path == "/controller.mjs" else FILES / path.lstrip("/")
        if ".." in path or not Path(file).is_file():
            return None
        if job.live and path.endswith((".mpd", ".m3u8")):
            return self._as_live(file.read_text()).encode()
        return Path(file).read_bytes()

    def _as_live(self, text):
        """The manifest of a broadcast that began a little before the playback."""
        if "<MPD" in text:
            began = datetime.fromtimestamp(self._on_air, UTC).isoformat(timespec="milliseconds")
            live = f'type="dynamic" availabilityStartTime="{began}" timeShiftBufferDepth="PT60S" '
            live += 'minimumUpdatePeriod="PT500S" suggestedPresentationDelay="PT8S"'
            return re.sub(r'mediaPresentationDuration="\w+\.?\w*"', "", text).replace(
                'type="static"', live
            )
        head, *segments = text.replace("#EXT-X-ENDLIST", "").split("#EXTINF")
        aired = int((time.time() - self._on_air) / CHUNK_SECONDS)
        return "#EXTINF".join([head, *segments[:aired]])


def play(jobs):
    """Play them all at once. Two cores manage over thirty: distrust a `lag` of over a second."""
    set_up()
    return asyncio.run(_play(jobs))


async def _play(jobs):
    ready = asyncio.Barrier(len(jobs))
    servers = [_Server(job, ready, delay=0.3 * index) for index, job in enumerate(jobs)]
    listeners = [await asyncio.start_server(each.serve, "127.0.0.1", 0) for each in servers]
    origins = [f"http://127.0.0.1:{each.sockets[0].getsockname()[1]}" for each in listeners]
    frames = (
        f'<iframe src="{x}/one.html" allow=autoplay width=1 height=1></iframe>' for x in origins
    )
    servers[0].page = "".join(frames).encode()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        line = [
            shutil.which("chromium") or "google-chrome",
            *_FLAGS.split(),
            f"--user-data-dir={profile}",
        ]
        line += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        line += ["--no-sandbox"] * (os.geteuid() == 0)
        browser = subprocess.Popen([*line, f"{origins[0]}/all.html"], stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + 1.6 * max(job.seconds for job in jobs) + 90
        try:
            while not all(each.result.done() for each in servers):
                if time.monotonic() > deadline or browser.poll() is not None:
                    raise RuntimeError("The browser did not finish its playbacks.")
                await asyncio.sleep(TICK)
                for each in servers:
                    each.tick()
        finally:
            browser.terminate()
            browser.wait()
            for each in listeners:
                each.close()
    return [each.result.result() for each in servers]


def levels_played(result):
    """By segment. One that was downloaded again counts only if that was done before it played."""
    levels = {}
    for segment in result["segments"]:
        index = round(segment["start"] / CHUNK_SECONDS)
        if index not in levels or segment["position"] < segment["start"]:
            levels[index] = segment["level"]
    return [levels[index] for index in sorted(levels)]


def linear_qoe(result):
    bitrates = np.take(KBPS, levels_played(result)) / 1000
    earned = bitrates[1:].sum() - np.abs(np.diff(bitrates)).sum()
    return (earned - 4.3 * max(result["stall"], 0)) / (len(bitrates) - 1)
