import { type Box, captionOf } from "./layout";
import type { Marks } from "./marks";
import { fullName } from "./node";
import "./NodeBox.css";

interface Props {
  box: Box;
  marks: Marks;
  isSelected: boolean;
  isFound: boolean;
  onSelect: (isOpen?: boolean) => void;
  onFocus: () => void;
}

export function NodeBox({
  box: { node, x, y, width, height, isOpen },
  marks,
  isSelected,
  isFound,
  onSelect,
  onFocus,
}: Props) {
  const isScope = node.children.length > 0;
  const [label, kind] = captionOf(node);
  // An open scope leaves the marks to what is in it.
  const severity = isOpen ? marks.findings.get(node)?.[0]?.severity : marks.severity.get(node);
  const isLit = !isOpen && marks.lit.has(node);
  const hasNonFinite = !isOpen && marks.nonFinite.has(node);
  const states = {
    open: isOpen,
    op: node.op !== null || node.role === "fault",
    selected: isSelected,
    found: isFound && !isOpen,
    lit: isLit,
  };
  const classes = Object.entries(states).flatMap(([name, holds]) => (holds ? [`node-${name}`] : []));
  const remarks = [severity, isLit && "on the fault's path", hasNonFinite && "holds NaN or Inf"].filter(Boolean);
  const radius = states.op && !isScope ? 14 : 6;
  const toggle = (event: Event) => {
    event.stopPropagation();
    if (isScope) onSelect(!isOpen);
  };
  return (
    <g
      class={["node", ...classes].join(" ")}
      transform={`translate(${x} ${y})`}
      tabindex={0}
      role="button"
      aria-label={[fullName(node), node.kind, ...remarks].join(", ")}
      aria-expanded={isScope ? isOpen : undefined}
      onClick={() => onSelect()}
      onDblClick={toggle}
      onFocus={onFocus}
      onKeyDown={(event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        onSelect(isScope && event.key === " " ? !isOpen : undefined);
      }}
    >
      <title>{[fullName(node), ...remarks].join(", ")}</title>
      {node.role === "group" &&
        !isOpen &&
        [6, 3].map((shift) => <rect class="node-body" x={shift} y={shift} width={width} height={height} rx={radius} />)}
      <rect class="node-body" width={width} height={height} rx={radius} />
      <text x={isScope ? 28 : width / 2} y={18} text-anchor={isScope ? "start" : "middle"}>
        {label}
        {kind && (
          <tspan class="node-kind" dx={7}>
            {kind}
          </tspan>
        )}
      </text>
      {isScope && (
        <g class="node-toggle" onClick={toggle} onDblClick={(event) => event.stopPropagation()}>
          <rect width={26} height={28} />
          <path d={isOpen ? "M10 12l4 4l4 -4" : "M12 10l4 4l-4 4"} />
        </g>
      )}
      {hasNonFinite && <path class="node-non-finite" d={`M${width - 19} 10l8 8m0 -8l-8 8`} />}
      {severity && (
        <g class={`node-hit node-hit-${severity}`} transform={`translate(${width - 2} 1)`}>
          <circle r={8} />
          <text y={4} text-anchor="middle">
            {severity === "info" ? "i" : "!"}
          </text>
        </g>
      )}
    </g>
  );
}
