import type { GraphNode } from "./node";

const texts = new WeakMap<GraphNode, string>();

/** The nodes whose name, kind or source line holds every word. Those named so come first. */
export function search(nodes: Iterable<GraphNode>, query: string): GraphNode[] {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return [];
  const holdsAll = (text: string) => words.every((word) => text.includes(word));
  const [named, others]: [GraphNode[], GraphNode[]] = [[], []];
  for (const node of nodes) {
    if (node.role !== "group" && holdsAll(textOf(node)))
      (holdsAll(node.name.toLowerCase()) ? named : others).push(node);
  }
  return [...named, ...others];
}

function textOf(node: GraphNode): string {
  if (!texts.has(node)) {
    // Not the folders, which all of a project's nodes share.
    const lines = node.stack.map(
      ({ file, line, text, first_line }) => `${file.split("/").at(-1)}:${line} ${text[line - first_line] ?? ""}`,
    );
    texts.set(node, [node.name, node.label, node.kind, ...lines].join("\n").toLowerCase());
  }
  return texts.get(node)!;
}
