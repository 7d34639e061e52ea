import type { ComponentChildren } from "preact";
import "./Tooltip.css";

/** Beside a point of its positioned parent, on the side that has more room. */
export function Tooltip({
  x,
  y,
  within,
  children,
}: {
  x: number;
  y: number;
  within: number;
  children: ComponentChildren;
}) {
  const side = x > within / 2 ? { right: `${within - x + 12}px` } : { left: `${x + 12}px` };
  return (
    <div class="tooltip" role="status" style={{ ...side, top: `${y}px` }}>
      {children}
    </div>
  );
}
