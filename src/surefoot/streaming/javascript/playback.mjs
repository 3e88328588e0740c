/** What both plug-ins share: one playback's downloads, and the choice of its next level. */
class Playback {
  constructor() {
    this.reset();
  }

  reset() {
    this.downloads = [];
    this.trainedLevel = null;
    this.forgetAbandoned();
  }

  forgetAbandoned() {
    this.abandoned = { bytes: 0, seconds: 0 };
  }

  /** As in the simulator, an abandoned request counts towards the one that replaces it. */
  abandon(bytes, seconds) {
    if (bytes >= 0 && seconds > 0) {
      this.abandoned = { bytes: this.abandoned.bytes + bytes, seconds: this.abandoned.seconds + seconds };
    }
  }

  /** `duration` is the seconds of video, which may be those of a low-latency part. */
  add(bytes, seconds, duration) {
    const { abandoned } = this;
    this.forgetAbandoned();
    // What arrives within a few milliseconds came from a cache.
    if (bytes > 0 && seconds > 0.004 && duration > 0) {
      const download = { bytes: bytes + abandoned.bytes, seconds: seconds + abandoned.seconds, duration };
      this.downloads = [...this.downloads.slice(-9), download];
    }
  }

  /**
   * An index into `stream.bitrates`, or null to leave the choice to the player: at start-up, after
   * a seek to where nothing is buffered, and on any error.
   */
  choose(stream) {
    if (!this.downloads.length || !(stream.buffer > 0) || stream.lastLevel < 0) return null;
    try {
      return stream.bitrates.length === 1 ? 0 : this.ask(stream);
    } catch (error) {
      if (!this.hasWarned) console.warn(`Surefoot leaves the choice of level to the player: ${error.message}`);
      this.hasWarned = true;
      return null;
    }
  }

  /**
   * A network knows the ladder and the chunk duration that it was trained on. So any other stream
   * is scaled to those in rate and in time, and each trained level stands for the nearest real one.
   */
  ask({ bitrates, audioBitrate, chunkSeconds, speed, secondsLeft, buffer, bufferCap, lastLevel }) {
    const rises = bitrates.every((bitrate, i) => !(bitrate <= bitrates[i - 1]));
    const isKnown = TRAINED_FOR.anyLadder && rises && bitrates.length >= 4 && bitrates.length <= POLICY.levels;
    const ladder = isKnown ? bitrates : TRAINED_FOR.bitrates;
    const rateScale = isKnown ? 1 : ladder[ladder.length - 1] / this.highestInReach(bitrates);
    const timeScale = isKnown ? 1 : TRAINED_FOR.chunkSeconds / chunkSeconds;
    const realLevels = ladder.map((bitrate) => nearest(bitrates, bitrate / rateScale));
    const isUnchanged = realLevels[this.trainedLevel] === lastLevel;
    const bytesFor = (megabits) => megabits * BYTES_PER_MEGABIT * chunkSeconds * timeScale * rateScale;
    const cap = Math.min(bufferCap * timeScale, Math.max(POLICY.maxCap ?? 0, TRAINED_FOR.bufferCap));
    const standsForLast = realLevels.indexOf(lastLevel);
    const level = chooseLevel({
      buffer: Math.min(buffer * timeScale, cap),
      bufferCap: cap,
      lastLevel: isUnchanged ? this.trainedLevel : standsForLast < 0 ? nearest(ladder, bitrates[lastLevel] * rateScale) : standsForLast,
      chunksLeft: Math.max(Math.round(secondsLeft / chunkSeconds), 1),
      chunkSeconds: chunkSeconds * timeScale,
      downloadBytes: this.downloads.map(({ bytes, duration }) => bytesFor(bytes / duration / BYTES_PER_MEGABIT + audioBitrate)),
      downloadSeconds: this.downloads.map(({ seconds, duration }) => (seconds / duration) * chunkSeconds * timeScale * speed),
      bitrates: ladder,
      nextSizes: realLevels.map((real) => bytesFor(bitrates[real] + audioBitrate)),
    });
    this.trainedLevel = level;
    return realLevels[level];
  }

  /** Of a ladder with a wider range than the trained one, the part around the throughput is used. */
  highestInReach(bitrates) {
    const trained = TRAINED_FOR.bitrates;
    const recent = this.downloads.slice(-5);
    const throughput = sum(recent.map(({ bytes }) => bytes)) / sum(recent.map(({ seconds }) => seconds)) / BYTES_PER_MEGABIT;
    const least = Math.max(2 * throughput, (0.8 * Math.min(...bitrates) * trained[trained.length - 1]) / trained[0]);
    return Math.min(...bitrates.filter((bitrate) => bitrate >= least), Math.max(...bitrates));
  }
}

/** The index of the value with the smallest ratio to `target`, either way. */
function nearest(values, target) {
  const distances = values.map((value) => Math.abs(Math.log(value / target)));
  return distances.indexOf(Math.min(...distances));
}

/** Under a level cap: the highest allowed level up to `ladder[index]`, or else the next above. */
function nearestAllowed(ladder, index, isAllowed) {
  return [...ladder.slice(0, index + 1).reverse(), ...ladder.slice(index + 1)].find(isAllowed) ?? null;
}
