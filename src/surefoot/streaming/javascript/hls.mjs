/**
 * A class for hls.js's `abrController` setting. It extends the player's own, which still estimates
 * the bandwidth, abandons slow requests, and chooses whenever this controller cannot.
 */
export function hlsAbrController(Hls) {
  const { Events } = Hls;
  const isMedia = (frag) => frag.sn !== "initSegment";

  return class extends Hls.DefaultConfig.abrController {
    constructor(hls) {
      super(hls);
      const state = (this.surefoot = { playback: new Playback() });
      const reset = () => {
        state.playback.reset();
        Object.assign(state, { lastLevel: null, chosen: -1, forced: -1, videoBytes: 0, videoSeconds: 0, declaredBytes: 0, audioBytes: 0, audioSeconds: 0 });
      };
      reset();
      const onSeeking = () => state.playback.forgetAbandoned();
      hls.on(Events.MANIFEST_LOADING, reset);
      hls.on(Events.LEVELS_UPDATED, () => (state.chosen = state.forced = -1));
      hls.on(Events.AUDIO_TRACK_SWITCHING, () => (state.audioBytes = state.audioSeconds = 0));
      hls.on(Events.MEDIA_ATTACHED, (_, { media }) => (state.media = media).addEventListener("seeking", onSeeking));
      hls.on(Events.MEDIA_DETACHING, () => state.media?.removeEventListener("seeking", onSeeking));
      hls.on(Events.FRAG_LOAD_EMERGENCY_ABORTED, (_, { stats }) => {
        state.abandoned = stats;
        state.playback.abandon(stats.loaded, (performance.now() - stats.loading.start) / 1000);
      });
      hls.on(Events.FRAG_LOADED, (_, { frag, part }) => {
        const { stats, duration } = part ?? frag;
        if (frag.type === "audio" && isMedia(frag)) {
          state.audioBytes += stats.loaded;
          state.audioSeconds += duration;
        } else if (frag.type === "main" && isMedia(frag) && hls.levels[frag.level]) {
          if (stats === state.abandoned) state.playback.forgetAbandoned(); // It arrived after all.
          state.playback.add(stats.loaded, (stats.loading.end - stats.loading.start) / 1000, duration);
          state.lastLevel = hls.levels[frag.level];
          state.forced = -1;
          state.videoBytes += stats.loaded;
          state.videoSeconds += duration;
          state.declaredBytes += (state.lastLevel.averageBitrate * duration) / 8;
        }
      });
    }

    get nextAutoLevel() {
      const state = this.surefoot;
      const level = this.hls && state.forced < 0 ? hlsChoice(this.hls, state) : null;
      state.isOurs = level !== null;
      state.chosen = level ?? super.nextAutoLevel;
      return state.chosen;
    }

    // hls.js hands each choice back. Any other level is an order: the start level, or one after an
    // abandoned request or an error. That holds until a segment has loaded.
    set nextAutoLevel(level) {
      const state = this.surefoot;
      if (level !== state.chosen) state.forced = level;
      // The player's own logic would take our choice for an order too, when its turn came.
      if (level !== state.chosen || !state.isOurs) super.nextAutoLevel = level;
    }
  };
}

function hlsChoice(hls, state) {
  const { levels, config } = hls;
  const last = state.lastLevel;
  const details = hls.latestLevelDetails ?? last?.details;
  const buffered = hls.mainForwardBufferInfo;
  if (!last || !details || !buffered) return null;
  // Like hls.js, it stays within one codec and dynamic range.
  const ladder = levels.filter((level) => level.codecSet === last.codecSet && level.videoRange === last.videoRange);

  // With a separate audio track, BANDWIDTH covers that too, and often a margin. Both are measured.
  const audioRate = state.audioSeconds ? state.audioBytes / state.audioSeconds : 0;
  const measured = (state.videoBytes + audioRate * state.videoSeconds) / state.declaredBytes;
  const share = audioRate ? Math.min(Math.max(measured, 0.5), 1.2) : 1;
  const videoRate = ({ averageBitrate }) => Math.max((share * averageBitrate) / 8 - audioRate, averageBitrate / 80);

  const chunkSeconds = details.averagetargetduration ?? details.targetduration;
  const speed = Math.abs(hls.media?.playbackRate) || 1;
  const toLiveEdge = buffered.len + details.edge - buffered.end;
  const cap = Math.min(hls.maxBufferLength || config.maxBufferLength, details.live ? Math.max(toLiveEdge, hls.targetLatency - chunkSeconds || 0, chunkSeconds) : Infinity);
  const index = state.playback.choose({
    bitrates: ladder.map((level) => videoRate(level) / BYTES_PER_MEGABIT),
    audioBitrate: audioRate / BYTES_PER_MEGABIT,
    chunkSeconds,
    speed,
    secondsLeft: details.live ? Infinity : details.edge - buffered.end,
    buffer: buffered.len,
    bufferCap: cap,
    lastLevel: ladder.indexOf(last),
  });
  if (index === null) return null;

  const isSmooth = (level) => !level.supportedResult?.decodingInfoResults?.some(({ smooth }) => smooth === false);
  const isForgiven = (level) => config.errorPenaltyExpireMs > 0 && level.loadErrorTime > 0 && performance.now() - level.loadErrorTime >= config.errorPenaltyExpireMs;
  const isHealthy = (level) => level === last || !(level.loadError || level.fragmentError) || isForgiven(level);
  const isAllowed = (i) => i >= hls.minAutoLevel && i <= hls.maxAutoLevel && isSmooth(levels[i]) && isHealthy(levels[i]);
  return nearestAllowed(ladder.map((level) => levels.indexOf(level)), index, isAllowed);
}
