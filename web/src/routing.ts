// All that a view shows is in the address after "#", such as #/run/graph?run=a&node=fc1, so its link restores it.
import { useEffect, useState } from "preact/hooks";
import { snapshot } from "./api/snapshot";
import { type Params, toQuery } from "./query";

export interface Route {
  path: string[];
  params: URLSearchParams;
}

const listeners = new Set<() => void>();
let hash = location.hash;

function moveTo(next: string): void {
  hash = next;
  listeners.forEach((listener) => listener());
}

addEventListener("hashchange", () => moveTo(location.hash));

// A notebook's frame has no address of its own: following a link there would load the notebook into it.
const isFramed = snapshot !== null && location.protocol === "about:";
if (isFramed) {
  addEventListener("click", (event) => {
    const target = (event.target as Element).closest("a")?.getAttribute("href");
    if (!target?.startsWith("#")) return;
    event.preventDefault();
    moveTo(target);
  });
}

function current(): Route {
  const [path = "", ...query] = hash.slice(1).split("?");
  return { path: path.split("/").filter(Boolean), params: new URLSearchParams(query.join("?")) };
}

export function useRoute(): Route {
  const [, setSeen] = useState(hash);
  useEffect(() => {
    const listener = () => setSeen(hash);
    listeners.add(listener);
    listener();
    return () => void listeners.delete(listener);
  }, []);
  return current();
}

export function href(path: string, params?: Params): string {
  return `#/${path}${toQuery(params)}`;
}

/** The present view with some parameters changed. Null removes one. */
export function hrefWith(changes: Params): string {
  const { path, params } = current();
  const kept = Object.fromEntries([...params.keys()].map((key) => [key, params.getAll(key)]));
  return href(path.join("/"), { ...kept, ...changes });
}

/** "push" adds a stop for the Back button. */
export function go(target: string, how: "push" | "replace" = "push"): void {
  if (!isFramed) history[how === "push" ? "pushState" : "replaceState"](null, "", target);
  moveTo(target);
}

export function setParams(changes: Params, how: "push" | "replace" = "replace"): void {
  go(hrefWith(changes), how);
}

export function integerParam(params: URLSearchParams, key: string): number | undefined {
  const text = params.get(key);
  return text && /^-?\d+$/.test(text) ? Number(text) : undefined;
}
