import type { Call } from "./client";

/** JSON has no NaN or infinity, so they come as text. */
export type Float = number | "nan" | "inf" | "-inf";
export type RunState = "running" | "finished" | "halted" | "failed" | "killed";
export type Severity = "error" | "warning" | "info";
export type Phase = "input" | "forward" | "backward" | "optimizer";

export interface Stats {
  size: Float;
  nan: Float;
  pos_inf: Float;
  neg_inf: Float;
  zeros: Float;
  min: Float;
  max: Float;
  mean: Float;
  abs_mean: Float;
  rms: Float;
}

export interface Source {
  file: string;
  line: number;
  function: string;
  first_line: number;
  text: string[];
  columns: [number, number] | null;
}

export interface Hop {
  op: string;
  module: string | null;
  file: string | null;
  line: number | null;
}

export interface Operand {
  label: string;
  dtype: string;
  shape: number[];
  stats: Stats;
  holds: string;
}

export interface Finding {
  key: string;
  kind: string;
  severity: Severity;
  step: number;
  last_step: number | null;
  rank: number;
  phase: Phase | null;
  model: string | null;
  module: string | null;
  op: string | null;
  node: string | null;
  message: string;
  advice: string;
  /** Such as "step 12, forward pass, in head of Net". */
  whereabouts: string;
  source: Source | null;
  library_source: Source | null;
  samples: number[];
  parameters: string[];
  operands: Operand[];
  path: Hop[];
  path_end: string | null;
  notes: string[];
  trend: string[];
  saved: Record<string, string>;
}

export interface Overview {
  name: string;
  state: RunState;
  steps: number;
  ranks: number[];
  command: string;
  /** The likeliest root cause is first. */
  findings: Finding[];
  gaps: { part: string; step: number; reason: string }[];
}

export const overview = (run: string): Call<Overview> => ({ route: "run", params: { run } });

/** Stays the same while a running job finds more. */
export const findingId = ({ key, rank }: Finding): string => `${rank}:${key}`;
