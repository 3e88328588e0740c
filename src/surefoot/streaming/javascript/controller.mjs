// A video bitrate controller, written by Surefoot. It needs no other module.
//
//   const level = chooseLevel({
//     buffer: 12.5,                       // seconds of video
//     lastLevel: 1,
//     chunksLeft: 40,                     // counting this one; Infinity for a live stream
//     chunkSeconds: 4,
//     downloadBytes: [450283, 155580],    // of recent chunks, the newest last; ten are used
//     downloadSeconds: [0.89, 0.38],
//     bitrates: [0.3, 0.75, 1.2],         // Mbit/s, from the lowest level up
//     nextSizes: [139857, 350812, 571051] // bytes
//   });
//
// A controller that was trained on VMAF also takes nextVmaf and lastVmaf.

const POLICY = /* policy */ null;

const log = (x, limit = 4) => Math.min(Math.max(Math.log(x + 1e-9), -limit), limit);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const lastTen = (values) => [...Array(10).fill(0), ...values].slice(-10);

function features(player) {
  const { buffer, lastLevel, chunksLeft, chunkSeconds } = player;
  const bitrates = Array.from(player.bitrates).filter((bitrate) => bitrate > 0);
  if (bitrates.length > POLICY.levels) {
    throw new RangeError(`This controller takes at most ${POLICY.levels} levels.`);
  }
  const byLevel = (value, absent = 0) =>
    Array.from({ length: POLICY.levels }, (_, i) => (i < bitrates.length ? value(i) : absent));
  const top = Math.max(...bitrates);
  const seconds = lastTen(player.downloadSeconds);
  const rates = lastTen(player.downloadBytes).map((b, i) => (b * 8e-6) / Math.max(seconds[i], 1e-9));
  const recent = rates.slice(5).filter((_, i) => seconds[5 + i] > 0);
  const slowness = sum(recent.map((rate) => 1 / Math.max(rate, 1e-9)));
  const usual = Math.max(recent.length, 1) / Math.max(slowness, 1e-9);
  const wait = (i) => (player.nextSizes[i] * 8e-6) / usual;
  const ifSeen = (value) => seconds.map((s, i) => (s > 0 ? value(i) : 0));

  const vmaf = POLICY.qoe === "vmaf";
  const logs = bitrates.map((bitrate) => Math.log(bitrate / bitrates[0]));
  const qualities = vmaf ? player.nextVmaf : POLICY.qoe === "log" ? logs : bitrates;
  const best = vmaf ? 100 : Math.max(...qualities);
  const last = vmaf ? player.lastVmaf : qualities[lastLevel];
  return [
    Math.min(buffer / 20, 3) - 1,
    log((buffer + 1) / 12),
    Math.min((chunksLeft * chunkSeconds) / 100, 1),
    Math.min(chunksLeft / 5, 1),
    log(chunkSeconds / 4),
    log(POLICY.stallWeight / best) / 2,
    (2 * last) / best - 1,
    log((usual * 3) / top),
    ...ifSeen((i) => 1.5 * log(rates[i] / usual, 2)).slice(-8),
    ...ifSeen((i) => log(seconds[i] / chunkSeconds, 2)).slice(-4),
    sum(ifSeen(() => 1)) / 10,
    ...byLevel((i) => log(wait(i) / chunkSeconds, 3)),
    ...byLevel((i) => Math.min(wait(i) / (buffer + 1), 2) - 0.5),
    ...byLevel((i) => (2 * qualities[i]) / best - 1),
    ...byLevel((i) => (i === lastLevel ? 1 : 0)),
  ];
}

/** A score for each of the video's levels. The highest is the one to choose. */
export function scoreLevels(player) {
  let x = features(player);
  if (!x.every(Number.isFinite)) {
    throw new TypeError("A field of the player is missing, or is not a number.");
  }
  POLICY.layers.forEach(({ weights, biases }, layer) => {
    const input = layer ? x.map((value) => Math.max(value, 0)) : x;
    x = weights.map((row, i) => row.reduce((total, w, j) => total + w * input[j], biases[i]));
  });
  return x.slice(0, Array.from(player.bitrates).filter((bitrate) => bitrate > 0).length);
}

/** The level of the next chunk, where 0 is the lowest. */
export function chooseLevel(player) {
  const scores = scoreLevels(player);
  return scores.indexOf(Math.max(...scores));
}

export default chooseLevel;
