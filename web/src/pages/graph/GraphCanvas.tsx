import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import "./GraphCanvas.css";
import type { Box, Drawing, Point } from "./layout";
import { type Marks, wireId } from "./marks";
import type { GraphNode } from "./node";
import { NodeBox } from "./NodeBox";

const PANS: Record<string, [number, number]> = {
  ArrowUp: [0, 60],
  ArrowDown: [0, -60],
  ArrowLeft: [60, 0],
  ArrowRight: [-60, 0],
};
const LEAST_READABLE = 0.8;

interface Props {
  drawing: Drawing;
  marks: Marks;
  selected?: GraphNode;
  found: Set<GraphNode>;
  onSelect: (node: GraphNode, isOpen?: boolean) => void;
  children?: ComponentChildren;
}

export function GraphCanvas({ drawing, marks, selected, found, onSelect, children }: Props) {
  const [frame, sheet] = [useRef<SVGSVGElement>(null), useRef<SVGGElement>(null)];
  // Not state: moving the view must not render every node again.
  const view = useRef({ x: 0, y: 0, scale: 1 }).current;
  const previous = useRef<Drawing | null>(null);
  const dragged = useRef(0);

  function move(x: number, y: number, scale = view.scale) {
    Object.assign(view, { x, y, scale });
    sheet.current!.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }

  function zoom(factor: number, at?: Point) {
    const { x, y } = at ?? { x: frame.current!.clientWidth / 2, y: frame.current!.clientHeight / 2 };
    const change = Math.min(2.5, Math.max(0.05, view.scale * factor)) / view.scale;
    move(x - (x - view.x) * change, y - (y - view.y) * change, view.scale * change);
  }

  function fit(least = 0) {
    const { clientWidth: width, clientHeight: height } = frame.current!;
    const scale = Math.max(least, Math.min(1.1, width / drawing.width, height / (drawing.height + 16)));
    move((width - drawing.width * scale) / 2, Math.max(0, (height - (drawing.height + 16) * scale) / 2), scale);
  }

  function reveal(box?: Box) {
    if (!box) return;
    const { clientWidth: width, clientHeight: height } = frame.current!;
    const [x, y] = [(box.x + Math.min(box.width / 2, 150)) * view.scale, (box.y + 14) * view.scale];
    const isOutside = (at: number, length: number, margin: number) => at < margin || at > length - margin;
    move(
      isOutside(view.x + x, width, 80) ? width / 2 - x : view.x,
      isOutside(view.y + y, height, 16) ? height / 2.5 - y : view.y,
    );
  }

  useLayoutEffect(() => {
    const [was, now] = [previous.current, drawing].map((each) =>
      each?.boxes.find(({ node }) => node.id === selected?.id),
    );
    // A scope that opens or folds stays under the pointer.
    if (was && now)
      move(
        view.x + (was.x + was.width / 2 - now.x - now.width / 2) * view.scale,
        view.y + (was.y - now.y) * view.scale,
      );
    if (!previous.current) fit(LEAST_READABLE);
    if (!was && view.scale < LEAST_READABLE) zoom(LEAST_READABLE / view.scale);
    previous.current = drawing;
    reveal(now);
  }, [drawing, selected]);

  function turnWheel(event: WheelEvent) {
    event.preventDefault();
    const { left, top } = frame.current!.getBoundingClientRect();
    // A pinch arrives as a wheel with Ctrl.
    if (event.ctrlKey || event.metaKey)
      zoom(2 ** (-Math.max(-30, Math.min(30, event.deltaY)) / 100), {
        x: event.clientX - left,
        y: event.clientY - top,
      });
    else move(view.x - event.deltaX, view.y - event.deltaY);
  }

  function drag(event: PointerEvent) {
    if (event.buttons !== 1) return;
    dragged.current += Math.abs(event.movementX) + Math.abs(event.movementY);
    if (dragged.current < 4) return;
    frame.current!.setPointerCapture(event.pointerId); // From here on, the release is no click on a node.
    move(view.x + event.movementX, view.y + event.movementY);
  }

  function press(event: KeyboardEvent) {
    const pan = PANS[event.key];
    if (!pan) return;
    event.preventDefault();
    move(view.x + pan[0], view.y + pan[1]);
  }

  return (
    <div class="graph-canvas">
      <svg
        ref={frame}
        role="group"
        aria-label="Graph. Tab moves between nodes, Enter selects, Space opens or folds, and the arrow keys pan."
        onWheel={turnWheel}
        onPointerDown={() => (dragged.current = 0)}
        onPointerMove={drag}
        onKeyDown={press}
      >
        {["plain", "lit"].map((kind) => (
          <marker
            id={`arrow-${kind}`}
            class={`arrow-${kind}`}
            viewBox="0 0 8 8"
            refX="7"
            refY="4"
            markerWidth="8"
            markerHeight="8"
            markerUnits="userSpaceOnUse"
            orient="auto"
          >
            <path d="M0 0.5L8 4L0 7.5z" />
          </marker>
        ))}
        <g ref={sheet}>
          {drawing.wires.map(({ from, to, points }) => {
            const kind = marks.litWires.has(wireId(from, to)) ? "lit" : "plain";
            return (
              <path
                key={wireId(from, to)}
                class={`wire wire-${kind}`}
                d={curve(points)}
                marker-end={`url(#arrow-${kind})`}
              />
            );
          })}
          {drawing.boxes.map((box) => (
            <NodeBox
              key={box.node.id}
              box={box}
              marks={marks}
              isSelected={box.node === selected}
              isFound={found.has(box.node)}
              onSelect={(isOpen) => onSelect(box.node, isOpen)}
              onFocus={() => frame.current!.querySelector(":focus-visible") && reveal(box)}
            />
          ))}
        </g>
      </svg>
      <div class="graph-zoom row">
        <button aria-label="Zoom in" onClick={() => zoom(1.3)}>
          +
        </button>
        <button aria-label="Zoom out" onClick={() => zoom(1 / 1.3)}>
          −
        </button>
        <button onClick={() => fit()}>Fit</button>
      </div>
      {children}
    </div>
  );
}

/** Through the ends, and bending at the points between. */
function curve(points: Point[]): string {
  const bends = points.slice(1, -1).map(({ x, y }, index) => {
    const next = points[index + 2]!;
    return `Q${x} ${y} ${(x + next.x) / 2} ${(y + next.y) / 2}`;
  });
  return `M${points[0]!.x} ${points[0]!.y}${bends.join("")}L${points.at(-1)!.x} ${points.at(-1)!.y}`;
}
