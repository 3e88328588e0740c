// A video bitrate controller, written by Surefoot. It needs no other module.
//
//   const hls = new Hls({ abrController: hlsAbrController(Hls) });   // hls.js 1
//   useInDash(dashjs, player);                                       // dash.js 5
//
// Any other player calls this before each chunk:
//
//   const level = chooseLevel({
//     buffer: 12.5,                       // seconds of video
//     lastLevel: 1,
//     chunksLeft: 40,                     // counting this one; Infinity for a live stream
//     chunkSeconds: 4,
//     downloadBytes: [450283, 155580],    // of recent chunks, the newest last; ten are used
//     downloadSeconds: [0.89, 0.38],
//     bitrates: [0.3, 0.75, 1.2],         // Mbit/s, from the lowest level up
//     nextSizes: [139857, 350812, 571051] // bytes; leave them out if they are unknown
//   });
//
// It also takes bufferCap, and one that was trained on VMAF needs nextVmaf and lastVmaf.

/** The player, the QoE and the ladder that this controller was trained for. */
export const TRAINED_FOR = Object.freeze(/* trained for */ null);

const POLICY = /* policy */ null;
const BYTES_PER_MEGABIT = 125000;

const log = (x, limit = 4) => Math.min(Math.max(Math.log(x + 1e-9), -limit), limit);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const lastTen = (values) => [...Array(10).fill(0), ...values].slice(-10);

function number(name, value, least, most, unit) {
  if (typeof value !== "number" || Number.isNaN(value)) {
    throw new TypeError(`${name} must be a number, and is ${typeof value === "string" ? `"${value}"` : value}.`);
  }
  if (value < least || value > most) {
    throw new RangeError(`${name} is ${value}, which is implausible: it must be ${unit}.`);
  }
  return value;
}

function list(name, values) {
  if (!Array.isArray(values) && !ArrayBuffer.isView(values)) {
    throw new TypeError(`${name} must be an array of numbers, and is ${values}.`);
  }
  return Array.from(values);
}

/** The player with every field checked, without padding, and with unknown sizes estimated. */
function checked(player) {
  if (typeof player !== "object" || player === null) {
    throw new TypeError(`The player must be an object, and is ${player}.`);
  }
  const mostMegabits = Math.max(200, 20 * Math.max(...TRAINED_FOR.bitrates));
  const bitrates = list("bitrates", player.bitrates);
  while (bitrates[bitrates.length - 1] === 0) bitrates.pop();
  bitrates.forEach((bitrate, i) => {
    number(`bitrates[${i}]`, bitrate, 1e-3, mostMegabits, "in Mbit/s");
    if (bitrate <= bitrates[i - 1]) throw new RangeError("bitrates must rise from the lowest level.");
  });
  if (bitrates.length < 1 || bitrates.length > POLICY.levels) {
    throw new RangeError(`bitrates has ${bitrates.length} levels. This controller takes at most ${POLICY.levels} levels.`);
  }
  const mostSeconds = Math.max(60, 2 * TRAINED_FOR.chunkSeconds);
  const chunkSeconds = number("chunkSeconds", player.chunkSeconds, 1e-3, mostSeconds, "in seconds");
  const bufferCap = number("bufferCap", player.bufferCap ?? TRAINED_FOR.bufferCap, 0.1, Infinity, "in seconds");
  const mostBuffer = Math.max(1000, 2 * bufferCap);
  const buffer = number("buffer", player.buffer, 0, mostBuffer, "in seconds");
  const chunksLeft = number("chunksLeft", player.chunksLeft, 0, Infinity, "a count, or Infinity");

  const implied = bitrates.map((bitrate) => (bitrate + TRAINED_FOR.audioBitrate) * chunkSeconds * BYTES_PER_MEGABIT);
  const given = list("nextSizes", player.nextSizes ?? []);
  if (given.length && given.length < bitrates.length) {
    throw new RangeError(`nextSizes has ${given.length} sizes for ${bitrates.length} levels.`);
  }
  const nextSizes = implied.map((size, i) => number(`nextSizes[${i}]`, given[i] ?? size, 0, 1e13, "in bytes") || size);
  const ratios = nextSizes.map((size, i) => size / implied[i]);
  if (Math.min(...ratios) > 6 || Math.max(...ratios) < 1 / 300) {
    throw new RangeError(`nextSizes[0] is ${nextSizes[0]}, which is implausible at ${bitrates[0]} Mbit/s: it must be in bytes.`);
  }

  const downloadBytes = list("downloadBytes", player.downloadBytes ?? []);
  const downloadSeconds = list("downloadSeconds", player.downloadSeconds ?? []);
  if (downloadBytes.length !== downloadSeconds.length) {
    throw new RangeError(`downloadBytes has ${downloadBytes.length} entries, and downloadSeconds ${downloadSeconds.length}.`);
  }
  downloadBytes.forEach((bytes, i) => number(`downloadBytes[${i}]`, bytes, 0, 1e13, "in bytes"));
  const times = downloadSeconds.map((s, i) => number(`downloadSeconds[${i}]`, s, 0, 1e9, "in seconds")).filter((s) => s > 0);
  const hasHistory = times.length > 0;
  if (hasHistory) {
    // One outage can make a download slow, but not all of them.
    number("The shortest of downloadSeconds", Math.min(...times), 0, Math.max(120, 30 * chunkSeconds), "in seconds");
    number("The largest of downloadBytes", Math.max(...downloadBytes) || 1e13, implied[0] / 100, 1e13, "in bytes");
    const level = number("lastLevel", player.lastLevel, 0, bitrates.length - 1, "an index into bitrates");
    if (!Number.isInteger(level)) throw new RangeError(`lastLevel is ${level}, and must be a whole number.`);
  }
  if (POLICY.qoe === "vmaf" && hasHistory) {
    const scores = list("nextVmaf", player.nextVmaf);
    bitrates.forEach((_, i) => number(`nextVmaf[${i}]`, scores[i], 0, 110, "from 0 to 100"));
    number("lastVmaf", player.lastVmaf, 0, 110, "from 0 to 100");
  }
  return { ...player, buffer, bufferCap, chunksLeft, chunkSeconds, bitrates, nextSizes, downloadBytes, downloadSeconds, hasHistory };
}

function features(player) {
  const { buffer, lastLevel, chunksLeft, chunkSeconds, bitrates } = player;
  const byLevel = (value) => Array.from({ length: POLICY.levels }, (_, i) => (i < bitrates.length ? value(i) : 0));
  const top = Math.max(...bitrates);
  const seconds = lastTen(player.downloadSeconds);
  const rates = lastTen(player.downloadBytes).map((b, i) => (b * 8e-6) / Math.max(seconds[i], 1e-9));
  const recent = rates.slice(5).filter((_, i) => seconds[5 + i] > 0);
  const reciprocals = sum(recent.map((rate) => 1 / Math.max(rate, 1e-9)));
  const harmonicMean = Math.max(recent.length, 1) / Math.max(reciprocals, 1e-9);
  const expectedDelay = (i) => (player.nextSizes[i] * 8e-6) / harmonicMean;
  const byDownload = (value) => seconds.map((s, i) => (s > 0 ? value(i) : 0));
  const downloads = sum(byDownload(() => 1));
  const deviations = byDownload((i) => log(rates[i] / harmonicMean, 2));

  const vmaf = POLICY.qoe === "vmaf";
  const logs = bitrates.map((bitrate) => Math.log(bitrate / bitrates[0]));
  const qualities = vmaf ? player.nextVmaf : POLICY.qoe === "log" ? logs : bitrates;
  const best = vmaf ? 100 : Math.max(...qualities);
  const last = vmaf ? player.lastVmaf : qualities[lastLevel];
  const cap = Math.min(player.bufferCap, POLICY.maxCap);
  const room = Math.max(cap - buffer, 0);
  return [
    Math.min(buffer / 20, 3) - 1,
    log((buffer + 1) / 12),
    Math.min((chunksLeft * chunkSeconds) / 100, 1),
    Math.min(chunksLeft / 5, 1),
    log(chunkSeconds / 4),
    log(POLICY.stallWeight / best) / 2,
    (2 * last) / best - 1,
    log((harmonicMean * 3) / top),
    ...deviations.slice(-8).map((deviation) => 1.5 * deviation),
    ...byDownload((i) => log(seconds[i] / chunkSeconds, 2)).slice(-4),
    downloads / 10,
    ...byLevel((i) => log(expectedDelay(i) / chunkSeconds, 3)),
    ...byLevel((i) => Math.min(expectedDelay(i) / (buffer + 1), 2) - 0.5),
    ...byLevel((i) => (2 * qualities[i]) / best - 1),
    ...byLevel((i) => (i === lastLevel ? 1 : 0)),
    ...(POLICY.maxCap === null ? [] : [
      log(cap / 30),
      Math.min(room / cap, 1) * 2 - 1,
      Math.min(room / chunkSeconds / 3, 1),
      log(sum(deviations.map(Math.abs)) / downloads + 0.02) / 2 + 1,
      -Math.min(...deviations),
    ]),
  ];
}

/** A score for each of the video's levels. The highest is the one to choose. */
export function scoreLevels(given) {
  const player = checked(given);
  if (!player.hasHistory || player.bitrates.length === 1) return player.bitrates.map((_, i) => 0 - i);
  let x = features(player);
  POLICY.layers.forEach(({ weights, biases }, layer) => {
    const input = layer ? x.map((value) => Math.max(value, 0)) : x;
    x = weights.map((row, i) => row.reduce((total, w, j) => total + w * input[j], biases[i]));
  });
  return x.slice(0, player.bitrates.length);
}

/** The level of the next chunk, where 0 is the lowest. With no downloads yet, it is 0. */
export function chooseLevel(player) {
  const scores = scoreLevels(player);
  return scores.indexOf(Math.max(...scores));
}

export default chooseLevel;
