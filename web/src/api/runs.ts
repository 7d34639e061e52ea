import type { Call } from "./client";
import type { RunState } from "./run";

/** A run's fields by the names that filters use. Most values are the user's own. */
export type Row = { path: string } & Record<string, unknown>;

export interface Stage {
  children?: unknown;
  [parameter: string]: unknown;
}

export interface Entry {
  path: string;
  state: RunState | "damaged";
  problems: string[];
  started: number | null;
  updated: number | null;
  command: string[];
  hyperparameters: Record<string, unknown>;
  metrics: Record<string, unknown>;
  user_defined: Record<string, unknown>;
  arguments: Record<string, unknown>;
  seed: number | null;
  git: { commit: string | null; branch: string | null; remote: string | null } | null;
  checkpoints: { action: "saved" | "loaded"; path: string; step: number | null; size: number | null }[];
  parents: { path: string; checkpoint: string; step: number | null }[];
  dataset_graph: Stage | null;
  eval_dataset_graph: Stage | null;
  dataset_mark: string;
  tags: string[];
  remark: string;
}

export interface Listing {
  /** One page. */
  runs: Entry[];
  rows: Row[];
  /** Of the runs that pass the filters, and of all. */
  count: number;
  total: number;
  columns: string[];
  differing: string[];
}

export interface Plot {
  settings: string[];
  results: string[];
  rows: Row[];
  brushed: string[];
}

export interface Importance {
  runs: number;
  parameters: {
    name: string;
    importance: number | null;
    correlation: number | null;
    chance: number | null;
    reason: string | null;
    same_as: string[];
  }[];
  notes: string[];
}

export interface Lineage extends Entry {
  packages: Record<string, string>;
  hardware: Record<string, unknown>;
  sources: Record<string, string>;
  source_texts: Record<string, string>;
  diff: string | null;
}

export const listing = (params: {
  where?: string[];
  sort?: string | null;
  limit?: number;
  offset?: number;
}): Call<Listing> => ({ route: "runs", params });

export const plot = (where: string[], brush: string[]): Call<Plot> => ({
  route: "runs/plot",
  params: { where, brush },
});

export const importance = (metric: string, where: string[]): Call<Importance> => ({
  route: "runs/importance",
  params: { metric, where },
});

export const lineage = (run: string): Call<Lineage> => ({ route: "lineage", params: { run } });

export const labels = (run: string): Call<Pick<Entry, "tags" | "remark">> => ({ route: "labels", params: { run } });
