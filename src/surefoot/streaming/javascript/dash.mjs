const DASH_DEFAULTS = { multiplier: 1.8, timeout: 10000 };

/**
 * Let this controller choose the video's level in a dash.js `player`. The player's own rules stay
 * on: they abandon slow requests, choose the audio, and choose whenever this controller cannot.
 */
export function useInDash(dashjs, player) {
  const { events } = dashjs.MediaPlayer;
  const playback = new Playback();
  const isVideo = (request) => request?.mediaType === "video" && request.type === "MediaSegment";
  let started = 0;
  let last = null;

  player.on(events.STREAM_TEARDOWN_COMPLETE, () => {
    playback.reset();
    last = null;
  });
  player.on(events.PLAYBACK_SEEKING, () => playback.forgetAbandoned());
  player.on(events.FRAGMENT_LOADING_STARTED, ({ request }) => {
    if (isVideo(request)) started = performance.now();
  });
  player.on(events.FRAGMENT_LOADING_ABANDONED, ({ request }) => {
    if (isVideo(request) && !player.isSeeking()) playback.abandon(request.bytesLoaded || 0, (performance.now() - started) / 1000);
  });
  player.on(events.FRAGMENT_LOADING_COMPLETED, ({ request, response, error }) => {
    if (!isVideo(request) || !response || error) return;
    playback.add(request.bytesLoaded || response.byteLength, (performance.now() - started) / 1000, request.duration);
    last = request;
  });

  function choose(context) {
    // In low-latency mode a download lasts as long as its segment, and says nothing of the network.
    if (context.getMediaType() !== "video" || !last || player.getLowLatencyModeEnabled()) return null;
    const mediaInfo = context.getMediaInfo();
    const abr = context.getAbrController();
    const ladder = abr.getPossibleVoRepresentations(mediaInfo, true).sort((a, b) => a.bandwidth - b.bandwidth);
    const allowed = new Set(abr.getPossibleVoRepresentationsFilteredBySettings(mediaInfo, true).map(({ id }) => id));
    const current = context.getRepresentation();
    const chunkSeconds = Math.max(current.segmentDuration || 0, 0) || last.duration;
    const { start, duration, manifestInfo } = context.getStreamInfo();
    const target = context.getScheduleController().getBufferTarget();
    const latency = manifestInfo.isDynamic ? player.getCurrentLiveLatency() || Infinity : Infinity;
    const end = Number.isFinite(manifestInfo.duration) ? Math.max(manifestInfo.duration, start + duration) : Infinity;
    const index = playback.choose({
      bitrates: ladder.map(({ bandwidth }) => bandwidth / 1e6),
      audioBitrate: (player.getCurrentRepresentationForType("audio")?.bandwidth || 0) / 1e6,
      chunkSeconds,
      speed: Math.abs(player.getPlaybackRate()) || 1,
      secondsLeft: manifestInfo.isDynamic ? Infinity : end - last.startTime - last.duration,
      buffer: player.getDashMetrics().getCurrentBufferLevel("video"),
      bufferCap: Math.max(Math.min(target, latency) - chunkSeconds, chunkSeconds),
      lastLevel: ladder.findIndex(({ id }) => id === current.id),
    });
    return index === null ? null : nearestAllowed(ladder, index, ({ id }) => allowed.has(id));
  }

  // dash.js abandons a request that would take 1.8 segments' time, however full its buffer is, and
  // then does not switch up for 10 s. For the controller's choices, it does so only if the request
  // would also outlast the buffer. Settings that you have changed are left as they are.
  const ours = { multiplier: DASH_DEFAULTS.multiplier, timeout: DASH_DEFAULTS.timeout };
  function setAbandonment(segmentsBuffered) {
    const { abr, abandonLoadTimeout } = player.getSettings().streaming;
    const { abandonDurationMultiplier } = abr.rules.abandonRequestsRule.parameters;
    if (abandonDurationMultiplier === ours.multiplier) {
      ours.multiplier = Math.max(DASH_DEFAULTS.multiplier, segmentsBuffered);
      const parameters = { abandonDurationMultiplier: ours.multiplier };
      player.updateSettings({ streaming: { abr: { rules: { abandonRequestsRule: { parameters } } } } });
    }
    if (abandonLoadTimeout === ours.timeout) {
      ours.timeout = segmentsBuffered ? 0 : DASH_DEFAULTS.timeout;
      player.updateSettings({ streaming: { abandonLoadTimeout: ours.timeout } });
    }
  }

  function getSwitchRequest(context) {
    const representation = choose(context);
    // BOLA may have asked for a pause, which suits only its own choice.
    if (representation) context.getScheduleController().setTimeToLoadDelay(0);
    if (context.getMediaType() === "video") setAbandonment(representation ? player.getDashMetrics().getCurrentBufferLevel("video") / last.duration : 0);
    return { representation, priority: 1, reason: { message: "Surefoot" }, rule: "SurefootRule" };
  }

  const rule = { getSwitchRequest, getClassName: () => "SurefootRule" };
  player.addABRCustomRule("qualitySwitchRules", "SurefootRule", () => ({ create: () => rule }));
  const { buffer, abr } = player.getSettings().streaming;
  player.updateSettings({
    streaming: {
      // Fast switching downloads buffered segments again, which the controller does not plan for.
      buffer: { fastSwitchEnabled: buffer.fastSwitchEnabled ?? false },
      // Setting any rule makes a player that is already running look for new ones.
      abr: { rules: { throughputRule: { active: abr.rules.throughputRule.active } } },
    },
  });
}
