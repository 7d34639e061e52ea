// Ramps that stay ordered under each kind of colour blindness. None holds the crimson of non-finite values.
import { cssToken, type Theme } from "../theme";

export type Ramp = "sequential" | "diverging";

const STOPS: Record<Theme, Record<Ramp, string[]>> = {
  light: {
    sequential: ["#f1f7ee", "#bfe2d2", "#7cc2c4", "#4496bb", "#2d62a6", "#1b2a63"],
    diverging: ["#1c4a96", "#7da9dd", "#f1f2f4", "#eeb651", "#8f5200"],
  },
  dark: {
    sequential: ["#1b2236", "#263f73", "#2c6c9e", "#3b9db1", "#79cdb9", "#e0f5dc"],
    diverging: ["#a5cbff", "#3a6cb5", "#222731", "#a8741f", "#ffd98a"],
  },
};

export const cssGradient = (theme: Theme, ramp: Ramp): string => `linear-gradient(90deg, ${STOPS[theme][ramp].join()})`;

/** Gives the pixel, as `ImageData` holds it, for a level from 0 to 1. */
export function pixels(theme: Theme, ramp: Ramp): (level: number) => number {
  const stops = STOPS[theme][ramp].map((hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
  const bytes = Uint8ClampedArray.from({ length: 257 * 4 }, (_, index) => {
    const [position, channel] = [((index >> 2) / 256) * (stops.length - 1), index & 3];
    const [below, above] = [stops[Math.floor(position)]![channel], stops[Math.ceil(position)]![channel]];
    return channel === 3 ? 255 : below! + (above! - below!) * (position % 1);
  });
  const table = new Uint32Array(bytes.buffer);
  return (level) => table[Math.round(Math.min(1, Math.max(0, level)) * 256)]!;
}

/** NaN is cross-hatched and Inf is striped, so neither is told by its colour alone. */
export function nonFiniteFill(context: CanvasRenderingContext2D, kind: "nan" | "inf"): CanvasPattern {
  const tile = new OffscreenCanvas(6, 6);
  const pen = tile.getContext("2d")!;
  pen.fillStyle = cssToken("non-finite");
  pen.fillRect(0, 0, 6, 6);
  pen.strokeStyle = "#ffffffcc";
  pen.stroke(new Path2D(kind === "nan" ? "M0 0L6 6M6 0L0 6" : "M6 0L0 6"));
  return context.createPattern(tile, "repeat")!;
}

/** Sizes a canvas for the screen's density, and returns a context that counts in CSS pixels. */
export function prepareCanvas(canvas: HTMLCanvasElement, width: number, height: number): CanvasRenderingContext2D {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d")!;
  context.scale(devicePixelRatio, devicePixelRatio);
  context.imageSmoothingEnabled = false;
  return context;
}

/** Stretches `columns` by `rows` pixels over a rectangle at the origin. */
export function drawPixels(
  context: CanvasRenderingContext2D,
  image: Uint32Array<ArrayBuffer>,
  columns: number,
  width: number,
  height: number,
): void {
  const source = new OffscreenCanvas(columns, image.length / columns);
  source.getContext("2d")!.putImageData(new ImageData(new Uint8ClampedArray(image.buffer), columns), 0, 0);
  context.drawImage(source, 0, 0, width, height);
}
