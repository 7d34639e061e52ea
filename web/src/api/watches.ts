import type { Call } from "./client";
import type { Float } from "./run";

export interface Parameter {
  name: string;
  /** A boolean makes it a switch. */
  default: number | boolean | null;
  /** The values that it takes, in words. */
  valid: string;
  /** Whether it is a limit. Any other only feeds a statistic. */
  is_check: boolean;
  required: string[];
}

export interface Condition {
  id: string;
  target: "tensor" | "weight" | "activation" | "gradient";
  summary: string;
  needs_chip: boolean;
  parameters: Parameter[];
}

export interface Catalogue {
  conditions: Condition[];
  recommended: { condition: string; values: Record<string, number>; activation: string | null }[];
  /** Why a package's condition could not be loaded. */
  problems: string[];
}

export interface Score {
  hits: number;
  first_step: number | null;
  last_step: number | null;
}

export interface Hit {
  condition: string;
  step: number;
  model: string | null;
  tensor: string;
  call: number;
  /** By limit, the statistic that it was held against. */
  values: Record<string, Float | null>;
  crossed: string[];
}

export interface HitPage {
  hits: Hit[];
  total: number;
  notes?: string[];
  /** How many a live job had no room for. */
  not_kept?: number;
}

export type HitRange = { step?: number; offset?: number; limit: number };

export const catalogue: Call<Catalogue> = { route: "conditions" };

export const check = (run: string, rank: number, watch: string, range: HitRange): Call<HitPage & { score: Score }> => ({
  route: "check",
  params: { run, rank, watch, ...range },
});
