// One playback in a real player. It fetches its job from its server, and posts back what happened.
const job = await (await fetch("/job")).json();
const ours = job.controller && (await import("/controller.mjs"));
const video = Object.assign(document.createElement("video"), { muted: true });
const now = () => performance.now() / 1000;
const record = { segments: [], abandoned: [], errors: [], warnings: [], lag: 0, stall: 0 };
console.warn = (message) => String(message).includes("Surefoot") && record.warnings.push(message);
addEventListener("error", ({ message }) => record.errors.push(message));
let begun;
const note = (start, level) => ({ start, level, at: now() - begun, position: video.currentTime });

async function openHls() {
  const { default: Hls } = await import("/node_modules/hls.js/dist/hls.mjs");
  const own = { abrBandWidthFactor: job.hls_factors[0], abrBandWidthUpFactor: job.hls_factors[1] };
  const hls = new Hls({
    enableWorker: false,
    startLevel: 1,
    maxBufferLength: job.buffer_cap,
    maxMaxBufferLength: job.buffer_cap,
    ...(ours ? { abrController: ours.hlsAbrController(Hls) } : own),
  });
  hls.on(Hls.Events.FRAG_LOADED, (_, { frag }) => {
    if (frag.type === "main" && frag.sn !== "initSegment") record.segments.push(note(frag.start, frag.level));
  });
  hls.on(Hls.Events.FRAG_LOAD_EMERGENCY_ABORTED, (_, { frag }) => record.abandoned.push(note(frag.start, frag.level)));
  hls.on(Hls.Events.ERROR, (_, { fatal, details }) => fatal && record.errors.push(details));
  hls.on(Hls.Events.MANIFEST_PARSED, () => {
    if (job.max_level !== null) hls.autoLevelCapping = job.max_level;
    video.play();
  });
  return () => {
    hls.attachMedia(video);
    hls.loadSource("/video/master.m3u8");
  };
}

async function openDash() {
  const dashjs = await import("/node_modules/dashjs/dist/modern/esm/dash.all.min.js");
  const player = dashjs.MediaPlayer().create();
  const { events } = dashjs.MediaPlayer;
  // dash.js asks for a segment when that would still fit in its buffer; hls.js, when there is room.
  const target = job.buffer_cap + job.chunk_seconds;
  const clock = { scheme: "urn:mpeg:dash:utc:direct:2014", value: new Date().toISOString() };
  player.updateSettings({
    streaming: {
      utcSynchronization: { enabled: false, defaultTimingSource: clock },
      lastBitrateCachingInfo: { enabled: false },
      lastMediaSettingsCachingInfo: { enabled: false },
      abr: {
        initialBitrate: { video: job.kbps[1] + 1 },
        maxBitrate: { video: job.max_level === null ? -1 : job.kbps[job.max_level] + 1 },
      },
      buffer: { bufferTimeDefault: target, bufferTimeAtTopQuality: target },
    },
  });
  if (ours) ours.useInDash(dashjs, player);
  const into = (list) => ({ request, error }) => {
    if (request.mediaType === "video" && request.type === "MediaSegment" && !error) {
      list.push(note(request.startTime, job.kbps.indexOf(Math.round(request.representation.bandwidth / 1000))));
    }
  };
  player.on(events.FRAGMENT_LOADING_COMPLETED, into(record.segments));
  player.on(events.FRAGMENT_LOADING_ABANDONED, into(record.abandoned));
  player.on(events.ERROR, ({ error }) => record.errors.push(error?.message));
  return () => player.initialize(video, "/video/manifest.mpd", true);
}

const start = await (job.player === "hls.js" ? openHls() : openDash());
await fetch("/ready");
begun = now();
start();

// A stall is any time by which the playhead falls behind the clock, once it has begun to move.
let played = 0;
let previous = null;
let seeks = job.seek ? [job.seek] : [];
video.addEventListener("playing", () => {
  record.startup ??= now() - begun;
  previous ??= { clock: now(), position: video.currentTime };
});
const timer = setInterval(() => {
  if (previous) {
    const [elapsed, advanced] = [now() - previous.clock, video.currentTime - previous.position];
    record.lag = Math.max(record.lag, elapsed - 0.25);
    record.stall += elapsed - advanced;
    played += advanced;
    if (seeks.length && played > seeks[0][0]) video.currentTime = seeks.pop()[1];
    previous = { clock: now(), position: video.currentTime };
  }
  if (played < job.seconds && now() - begun < job.deadline) return;
  clearInterval(timer);
  video.pause();
  fetch("/result", { method: "POST", body: JSON.stringify({ ...record, played, position: video.currentTime }) });
}, 250);
