// The types of a video bitrate controller that Surefoot wrote.

/** What a player knows when it has to choose a level. */
export interface Player {
  /** Seconds of video in the buffer. */
  buffer: number;
  /** The seconds above which the player stops downloading. The default is the trained one. */
  bufferCap?: number;
  /** An index into `bitrates`. It is needed once there is a download. */
  lastLevel?: number | null;
  /** This counts the chunk that is being chosen. It is `Infinity` for a live stream. */
  chunksLeft: number;
  chunkSeconds: number;
  /** Of recent chunks with their audio, the newest last. Ten are used. */
  downloadBytes?: ArrayLike<number>;
  downloadSeconds?: ArrayLike<number>;
  /** In Mbit/s, from the lowest level up. */
  bitrates: ArrayLike<number>;
  /** The next chunk's bytes at each level, with its audio. Unknown ones follow from `bitrates`. */
  nextSizes?: ArrayLike<number | null> | null;
  /** Only for a controller that was trained on VMAF. */
  nextVmaf?: ArrayLike<number>;
  lastVmaf?: number;
}

/** The player, the QoE and the ladder that this controller was trained for. */
export const TRAINED_FOR: Readonly<{
  client: "pensieve" | "hls.js" | "dash.js";
  bufferCap: number;
  roundTrip: number;
  qoe: "linear" | "log" | "vmaf";
  stallWeight: number;
  switchWeight: number;
  bitrates: readonly number[];
  audioBitrate: number;
  chunkSeconds: number;
  /** Whether it was trained on several videos, and on variants of their ladders. */
  anyLadder: boolean;
}>;

/** The level of the next chunk, where 0 is the lowest. It throws if a field is bad. */
export function chooseLevel(player: Player): number;

/** A score for each level. The highest is the one to choose. */
export function scoreLevels(player: Player): number[];

/** A class for hls.js: `new Hls({ abrController: hlsAbrController(Hls) })`. */
export function hlsAbrController<AbrController>(Hls: {
  DefaultConfig: { abrController: AbrController };
  Events: object;
}): AbrController;

/** Let this controller choose the video's level in a dash.js player. */
export function useInDash(dashjs: { MediaPlayer: unknown }, player: { addABRCustomRule: Function }): void;

export default chooseLevel;
