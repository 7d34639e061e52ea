// Keeps every scope small enough to read, and to lay out at once.
import { counted } from "../../format";
import { type GraphNode, newNode } from "./node";

const LONGEST_PERIOD = 4;
const MOST_CHILDREN = 40;
const STRETCH = 24;

/** Folds repeated blocks, and then cuts what is still too long into stretches. Returns the groups that it made. */
export function groupChildren(root: GraphNode): GraphNode[] {
  const groups: GraphNode[] = [];
  const shapes = new Map<string, number>();

  function group(children: GraphNode[], label: string, kind: string): GraphNode {
    const made = newNode({
      id: `${children[0]!.id}+`,
      role: "group",
      label,
      kind,
      parent: children[0]!.parent,
      children,
    });
    for (const child of children) child.parent = made;
    groups.push(made);
    return made;
  }

  function foldRepeats(children: GraphNode[], shape: number[]): GraphNode[] {
    const kept: GraphNode[] = [];
    for (let start = 0; start < children.length;) {
      const { period, count } = repeatAt(children, shape, start);
      const members = children.slice(start, start + period * count);
      const isWorthIt =
        count >= 3 && (members.length >= 8 || members[0]!.children.length > 0) && members.length < children.length;
      const kinds = members
        .slice(0, period)
        .map(({ kind }) => kind)
        .join(", ");
      kept.push(
        isWorthIt
          ? group(members, spanOf(members), `${period > 1 ? `(${kinds})` : kinds} × ${count}`)
          : children[start]!,
      );
      start += isWorthIt ? members.length : 1;
    }
    return kept;
  }

  function shorten(node: GraphNode): void {
    for (let size = STRETCH, total = node.children.length; node.children.length > MOST_CHILDREN; size *= STRETCH) {
      const { children } = node;
      node.children = Array.from({ length: Math.ceil(children.length / STRETCH) }, (_, index) => {
        const [first, last] = [index * size + 1, Math.min((index + 1) * size, total)];
        return group(
          children.slice(index * STRETCH, (index + 1) * STRETCH),
          `${first} to ${last}`,
          `of ${counted(total, "node")}`,
        );
      });
    }
  }

  /** Returns a number that nodes of the same kind and structure share. */
  function visit(node: GraphNode): number {
    const shape = node.children.map(visit);
    node.children = foldRepeats(node.children, shape);
    for (const child of node.children) if (child.role === "group") shorten(child);
    shorten(node);
    const key = `${node.kind}(${shape})`;
    if (!shapes.has(key)) shapes.set(key, shapes.size);
    return shapes.get(key)!;
  }

  visit(root);
  return groups;
}

/** The longest run of numbered modules that repeats from `start`. Four Linears named q, k, v and o are none. */
function repeatAt(children: GraphNode[], shape: number[], start: number): { period: number; count: number } {
  let best = { period: 1, count: 1 };
  for (let period = 1; period <= LONGEST_PERIOD; period++) {
    let end = start;
    const continues = (node?: GraphNode) =>
      node?.op === null && /\d/.test(node.label) && (end - start < period || shape[end] === shape[end - period]);
    while (continues(children[end])) end++;
    const count = Math.floor((end - start) / period);
    if (count >= 3 && period * count > best.period * best.count) best = { period, count };
  }
  return best;
}

/** Such as "h.0 … 11". */
function spanOf(members: GraphNode[]): string {
  const [first, last] = [members[0]!.label, members.at(-1)!.label];
  const stem = first.replace(/\d+$/, "");
  return `${first} … ${last.startsWith(stem) ? last.slice(stem.length) : last}`;
}
