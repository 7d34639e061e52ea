import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { Legend } from "../../charts/Legend";
import { drawPixels, nonFiniteFill, pixels, prepareCanvas } from "../../charts/palette";
import { useWidth } from "../../components/useWidth";
import { formatNumber } from "../../format";
import { useTheme } from "../../theme";
import { describeElement, type Plane } from "./plane";
import "./ValueImage.css";

const [MOST_HEIGHT, MOST_CELL, LEAST_MARK] = [370, 44, 6];

export function ValueImage({ plane }: { plane: Plane }) {
  const [box, canvas] = [useRef<HTMLDivElement>(null), useRef<HTMLCanvasElement>(null)];
  const [room, theme] = [useWidth(box), useTheme()];
  const [pointed, setPointed] = useState("");
  // One long row is wrapped.
  const columns =
    plane.rows === 1 && plane.columns > 64 ? 2 ** Math.ceil(Math.log2(2 * plane.columns) / 2) : plane.columns;
  const rows = Math.ceil(plane.numbers.length / columns);
  const [across, down] = [Math.min(room / columns, MOST_CELL), Math.min(MOST_HEIGHT / rows, MOST_CELL)];
  // Square, unless that would leave a sliver.
  const side = Math.min(across, down);
  const [cellWidth, cellHeight] = [across, down].map((most) => Math.min(most, Math.max(side, 8))) as [number, number];
  const [width, height] = [Math.round(columns * cellWidth), Math.round(rows * cellHeight)];

  useLayoutEffect(() => {
    if (!width) return;
    const context = prepareCanvas(canvas.current!, width, height);
    const [pixel, image] = [pixels(theme, "diverging"), new Uint32Array(rows * columns)];
    plane.numbers.forEach((value, at) => (image[at] = pixel(0.5 + value / (plane.reach || 1) / 2)));
    drawPixels(context, image, columns, width, height);
    const fills = { nan: nonFiniteFill(context, "nan"), inf: nonFiniteFill(context, "inf") };
    const [markWidth, markHeight] = [Math.max(cellWidth, LEAST_MARK), Math.max(cellHeight, LEAST_MARK)];
    plane.numbers.forEach((value, at) => {
      if (Number.isFinite(value)) return;
      context.fillStyle = Number.isNaN(value) ? fills.nan : fills.inf;
      const [x, y] = [((at % columns) + 0.5) * cellWidth, (Math.floor(at / columns) + 0.5) * cellHeight];
      context.fillRect(
        Math.floor(x - markWidth / 2),
        Math.floor(y - markHeight / 2),
        Math.ceil(markWidth),
        Math.ceil(markHeight),
      );
    });
  }, [plane, width, height, theme]);

  function point({ offsetX, offsetY }: PointerEvent) {
    const at = Math.floor(offsetY / cellHeight) * columns + Math.min(columns - 1, Math.floor(offsetX / cellWidth));
    setPointed(at in plane.elements ? describeElement(plane, Math.floor(at / plane.columns), at % plane.columns) : "");
  }

  return (
    <div ref={box} class="value-image">
      <canvas
        ref={canvas}
        role="img"
        aria-label="The slice as an image"
        style={{ width: `${width}px`, height: `${height}px` }}
        onPointerMove={point}
        onPointerLeave={() => setPointed("")}
      />
      <div class="row">
        <Legend ramp="diverging" ends={[formatNumber(-plane.reach), formatNumber(plane.reach)]} />
        <code>{pointed}</code>
      </div>
    </div>
  );
}
