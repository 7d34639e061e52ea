import type { Call } from "./client";
import type { Source } from "./run";

/** Numbers are positions in the document's lists. */
export type NodeEntry = [
  model: string | null,
  name: string,
  kind: string,
  op: string | null,
  parent: number | null,
  inputs: number[],
  stack: number[],
];

export interface GraphDocument {
  nodes: NodeEntry[];
  sources: Source[];
  skipped: string[];
}

export const graph = (run: string, rank: number): Call<GraphDocument> => ({ route: "graph", params: { run, rank } });
