import { type Call, send } from "./client";
import type { Finding, Float, RunState } from "./run";
import type { TensorDocument, TensorView } from "./tensors";
import type { Condition, Hit, HitPage, HitRange, Score } from "./watches";

export type Job = { run: string; rank: number };
export type JobState = RunState | "pending" | "sending" | "waiting" | "ending" | "mismatch";

export interface Metadata {
  state: JobState;
  step: number;
  loss: Float | null;
  /** Where it is paused, in words that follow "paused". */
  place: string | null;
  reason: "start" | "order" | "step" | "module" | "watch" | "fault" | "rank" | null;
  cause: string | null;
  full_name: string | null;
  can_skip: boolean;
  enable_recheck: boolean;
  device_name: string | null;
  backend: string | null;
  host: string | null;
  ip: string | null;
  rank: number;
  ranks: number;
}

export interface Endpoint {
  name: string;
  policy: string;
  depth: number;
  byte_budget: number;
  fill: number;
  fill_bytes: number;
  waits: number;
  drops: number;
}

export interface JobWatch extends Score {
  id: number;
  text: string;
  globs: string[];
}

export interface JobStatus {
  metadata: Metadata;
  endpoints: Endpoint[];
  watches: JobWatch[];
}

export type JobEvent = { pos: number; time: number } & (
  | ({ kind: "state" } & Pick<Metadata, "state" | "step" | "place">)
  | { kind: "hit"; id: number; count: number; first: Hit }
  | { kind: "finding"; finding: Pick<Finding, "kind" | "severity" | "step" | "message"> }
  | { kind: "watches"; watches: JobWatch[] }
  | { kind: "dump"; dump: { enabled: boolean } }
  | { kind: "notice"; message: string }
);

export type JobMessage = (JobStatus & { events: JobEvent[]; pos: number; missed: number }) | { error: string };

export type Order =
  | { action: "pause" | "continue" | "next" | "skip" | "terminate" }
  | { action: "step"; count: number }
  | { action: "until"; module: string }
  | { action: "watch"; text: string }
  | { action: "edit"; id: number; text: string }
  | { action: "narrow"; id: number; globs: string[] }
  | { action: "unwatch"; id: number };

export interface Reply {
  notes?: string[];
}

export interface HeldTensor {
  model: string | null;
  name: string;
  step: number;
  dtype: string;
  shape: number[];
}

export const giveOrder = (job: Job, order: Order): Promise<Reply> =>
  send("POST", { route: "live/order", params: job }, order);

export const events = (job: Job, pos: number): Call<JobMessage> => ({ route: "live/events", params: { ...job, pos } });

/** Its `conditions` are those that the script has registered. */
export const jobWatches = (job: Job): Call<{ conditions: Condition[] }> => ({ route: "live/watches", params: job });

export const jobHits = (job: Job, id: number | undefined, range: HitRange): Call<HitPage> => ({
  route: "live/hits",
  params: { ...job, id, ...range },
});

export const recheck = (job: Job): Call<HitPage> => ({ route: "live/recheck", params: job });

export const modules = (job: Job): Call<{ modules: { model: string; name: string; is_leaf: boolean }[] }> => ({
  route: "live/modules",
  params: job,
});

export const heldTensors = (job: Job): Call<{ tensors: HeldTensor[] }> => ({ route: "live/tensors", params: job });

export const heldTensor = (job: Job, name: string, view: TensorView): Call<TensorDocument> => ({
  route: "live/tensor",
  params: { ...job, name, ...view },
});
