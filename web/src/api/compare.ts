import type { Call } from "./client";
import type { Float, Phase, Source } from "./run";
import type { Statistics } from "./tensors";

/** In A's names. */
export interface Place {
  step: number;
  rank: number;
  phase: Phase;
  model: string | null;
  module: string | null;
  tensor: string;
  call: number;
  node: string | null;
}

export interface Difference extends Place {
  kind: string;
  message: string;
  causes: string[];
  source: Source | null;
}

export interface Pair extends Place {
  a: { stats: Statistics };
  b: { stats: Statistics };
  error: Float;
  tolerance: Float;
  is_origin: boolean;
  verdict: "pass" | "warning" | "error";
  reasons: string[];
  metrics: { cosine: Float | null; max_abs_error: Float } | null;
}

export interface Pairs {
  step: number;
  total: number;
  tensors: Pair[];
}

export interface Diff {
  steps_compared: number;
  first_difference: Difference | null;
  first_inexact: Place | null;
  differing: Pairs | null;
  dumped: Pairs | null;
  only_in_a: string[];
  only_in_b: string[];
  notes: string[];
}

export interface Change {
  group: "settings" | "code" | "packages" | "hardware" | "dataset";
  name: string;
  a: unknown;
  b: unknown;
  patch: string[];
}

export const diff = (a: string, b: string, exact: boolean): Call<Diff> => ({ route: "diff", params: { a, b, exact } });

export const changes = (a: string, b: string): Call<Change[]> => ({ route: "changes", params: { a, b } });
