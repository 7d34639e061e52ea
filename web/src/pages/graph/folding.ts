// Which scopes are open. The address holds only what the user changed.
import { setParams } from "../../routing";
import { ancestry, type GraphNode } from "./node";

const AT_FIRST_SIGHT = 16;

export function openScopes(
  root: GraphNode,
  origin: GraphNode | undefined,
  selected: GraphNode | undefined,
  params: URLSearchParams,
): Set<string> {
  const open = new Set(
    origin
      ? ancestry(origin)
          .slice(0, -1)
          .map(({ id }) => id)
      : [],
  );
  let shown = root.children.length;
  const waiting = [...root.children];
  for (const node of waiting) {
    const members = node.children.filter(({ role }) => role !== "fault");
    const isOnlyChild = node.parent!.children.length === 1;
    const fits = node.role !== "group" && members.length > 0 && shown + members.length <= AT_FIRST_SIGHT;
    if (open.has(node.id) || isOnlyChild || fits) {
      open.add(node.id);
      shown += members.length;
      waiting.push(...members);
    }
  }
  for (const id of params.getAll("open")) open.add(id);
  for (const id of params.getAll("fold")) open.delete(id);
  for (const { id } of selected ? ancestry(selected).slice(0, -1) : []) open.add(id);
  return open;
}

/** Selects a node, and opens or folds it if told. What is open around the previous selection stays so. */
export function select(
  node: GraphNode,
  previous: GraphNode | undefined,
  params: URLSearchParams,
  isOpen?: boolean,
): void {
  const [open, fold] = [new Set(params.getAll("open")), new Set(params.getAll("fold"))];
  const set = ({ id }: GraphNode, opens: boolean) => {
    (opens ? open : fold).add(id);
    (opens ? fold : open).delete(id);
  };
  for (const scope of previous ? ancestry(previous).slice(1, -1) : []) set(scope, true);
  if (isOpen !== undefined) set(node, isOpen);
  setParams({ node: node.id, open: [...open], fold: [...fold] });
}
