// Each open scope is laid out on its own, from the inside out, so the work depends only on what is open.
import { graphlib, layout } from "@dagrejs/dagre";
import type { GraphNode } from "./node";

export interface Point {
  x: number;
  y: number;
}
export interface Size {
  width: number;
  height: number;
}
export interface Box extends Point, Size {
  node: GraphNode;
  isOpen: boolean;
}
export interface Wire {
  from: GraphNode;
  to: GraphNode;
  points: Point[];
}
export interface Drawing extends Size {
  boxes: Box[];
  wires: Wire[];
}

interface Arrangement extends Size {
  corners: Point[];
  wires: Wire[];
}

const LABEL_LENGTH = 30;
const [HEIGHT, HEADER, PADDING, GAP, CHARACTER] = [28, 30, 14, 18, 7.3];
const arrangements = new WeakMap<GraphNode, { sizes: string; arrangement: Arrangement }>();

export function draw(root: GraphNode, isOpen: (node: GraphNode) => boolean): Drawing {
  const inside = new Map<GraphNode, { sizes: Size[]; arrangement: Arrangement }>();

  function measure(node: GraphNode): Size {
    const [label, kind] = captionOf(node);
    const width = Math.max(96, CHARACTER * label.length + 6.4 * kind.length + (node.children.length ? 70 : 58));
    if (node !== root && !(node.children.length && isOpen(node))) return { width, height: HEIGHT };
    const sizes = node.children.map(measure);
    const arrangement = remembered(node, sizes);
    inside.set(node, { sizes, arrangement });
    return { width: Math.max(width, arrangement.width + 2 * PADDING), height: arrangement.height + HEADER + PADDING };
  }

  const drawing: Drawing = { ...measure(root), boxes: [], wires: [] };

  function place(node: GraphNode, box: Point & Size): void {
    const content = inside.get(node);
    if (node !== root) drawing.boxes.push({ ...box, node, isOpen: !!content });
    if (!content) return;
    const { sizes, arrangement } = content;
    const moved = ({ x, y }: Point) => ({ x: x + box.x + (box.width - arrangement.width) / 2, y: y + box.y + HEADER });
    for (const wire of arrangement.wires) drawing.wires.push({ ...wire, points: wire.points.map(moved) });
    node.children.forEach((child, index) => place(child, { ...moved(arrangement.corners[index]!), ...sizes[index]! }));
  }

  place(root, { x: 0, y: 0, width: drawing.width, height: drawing.height });
  return drawing;
}

/** The label, and the kind unless the label says it already. */
export function captionOf({ label, kind }: GraphNode): [string, string] {
  const short = (text: string) => (text.length > LABEL_LENGTH ? `…${text.slice(1 - LABEL_LENGTH)}` : text);
  return [short(label), label.includes(kind) ? "" : short(kind)];
}

function remembered(scope: GraphNode, sizes: Size[]): Arrangement {
  const key = JSON.stringify(sizes);
  if (arrangements.get(scope)?.sizes !== key)
    arrangements.set(scope, { sizes: key, arrangement: arrange(scope.children, sizes) });
  return arrangements.get(scope)!.arrangement;
}

function arrange(nodes: GraphNode[], sizes: Size[]): Arrangement {
  const graph = new graphlib.Graph();
  graph.setGraph({ nodesep: GAP, ranksep: 22, edgesep: 10 });
  const names = new Map(nodes.map((node, index) => [node, String(index)]));
  const fed = new Set(nodes.flatMap((node) => [...node.feeds]));
  nodes.forEach(
    (node, index) => (node.feeds.size || fed.has(node)) && graph.setNode(String(index), { ...sizes[index] }),
  );
  const pairs = nodes.flatMap((from) => [...from.feeds].map((to) => ({ from, to })));
  for (const { from, to } of pairs) graph.setEdge(names.get(from)!, names.get(to)!, {});
  if (pairs.length) layout(graph);

  // Nodes without edges go in rows below the others.
  let { width = 0, height = 0 } = graph.graph() as Partial<Size>;
  const next = { x: 0, y: height && height + GAP };
  const rowWidth = Math.max(width, 480);
  const corners = sizes.map((size, index) => {
    const centre = graph.node(String(index)) as Point | undefined;
    if (centre) return { x: centre.x - size.width / 2, y: centre.y - size.height / 2 };
    if (next.x && next.x + size.width > rowWidth) Object.assign(next, { x: 0, y: height + GAP / 2 });
    const corner = { ...next };
    [width, height] = [Math.max(width, next.x + size.width), Math.max(height, next.y + size.height)];
    next.x += size.width + GAP / 2;
    return corner;
  });
  const wires = pairs.map((pair) => ({
    ...pair,
    points: graph.edge(names.get(pair.from)!, names.get(pair.to)!).points as Point[],
  }));
  return { width, height, corners, wires };
}
