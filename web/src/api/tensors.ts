import type { Call } from "./client";
import type { Float } from "./run";

/** Another tool's dump may lack any of them. The last five cover the finite values. */
export interface Statistics {
  count: number | null;
  nan: number | null;
  pos_inf: number | null;
  neg_inf: number | null;
  zeros: number | null;
  min: Float | null;
  max: Float | null;
  mean: Float | null;
  abs_mean: Float | null;
  rms: Float | null;
  /** Such as "nan", where a dump tells of non-finite values without counting them. */
  holds?: string;
}

export const nonFiniteCount = (stats: Statistics): number =>
  (stats.nan ?? 0) + (stats.pos_inf ?? 0) + (stats.neg_inf ?? 0);

export const hasNonFinite = (stats: Statistics): boolean => nonFiniteCount(stats) > 0 || !!stats.holds;

export interface Listed extends Statistics {
  model: string | null;
  name: string;
  call: number;
  module: string | null;
  role: "input" | "output" | "output_grad" | "weight" | "weight_grad" | null;
  dtype: string | null;
  shape: number[] | null;
  /** Whether it was saved whole. */
  is_dumped: boolean;
  /** Where a summary file recorded one. */
  histogram?: TensorDocument["histogram"];
}

export interface StepDocument {
  step: number;
  /** In execution order. */
  tensors: Listed[];
  dumped_steps: number[];
}

/** A complex number comes as text. */
export type Element = Float | boolean | (string & {});
export type Nested = Element | Nested[];

export interface TensorDocument {
  dtype: string;
  shape: number[];
  slice: string | null;
  sliced_shape: number[];
  /** Those that the slice keeps. */
  axes: { axis: number; start: number; step: number }[];
  statistics: Statistics;
  histogram: { edges: number[]; counts: number[] };
  non_finite: { count: number; first: { index: number[]; value: Element }[] } | null;
  /** Null for more than `max_values`. */
  values: Nested | null;
  max_values: number;
  previous_step: number | null;
  /** A paused job's remarks on it. */
  notes?: string[];
  change: {
    threshold: Float;
    changed: number;
    largest: Float;
    largest_at: number[] | null;
    values: Nested | null;
    previous_values: Nested | null;
  } | null;
}

/** Which part of a tensor to describe. Without a slice, its values are not wanted. */
export interface TensorView {
  slice?: string;
  compare?: boolean;
  tolerance?: number;
}

export type TensorAddress = {
  run: string;
  rank: number;
  model: string | null;
  name: string;
  step: number;
  call: number;
};

export const tensorsAt = (run: string, rank: number, step?: number): Call<StepDocument> => ({
  route: "tensors",
  params: { run, rank, step },
});

export const tensor = (address: TensorAddress, view: TensorView): Call<TensorDocument> => ({
  route: "tensor",
  params: { ...address, ...view },
});

export const tensorFile = (address: TensorAddress): Call<never> => ({ route: "tensor.npy", params: address });
