// Generated from the server's routes and `server/answers.py` by `make web`. Do not edit.

export interface Routes {
  "GET changes": {
    params: { a: string; b: string; };
    answer: Change[];
  };
  "GET check": {
    params: { limit?: number; offset?: number; rank?: number | null; run: string; step?: number | null; watch: string; };
    answer: CheckPage;
  };
  "GET conditions": {
    params: {  };
    answer: Catalogue;
  };
  "GET diff": {
    params: { a: string; b: string; exact?: boolean; };
    answer: Diff;
  };
  "GET graph": {
    params: { rank?: number | null; run: string; };
    answer: GraphDocument;
  };
  "GET heat-map": {
    params: { measure?: Measure; rank?: number | null; run: string; start?: number | null; stop?: number | null; };
    answer: HeatMapDocument;
  };
  "GET history": {
    params: { call?: number | null; model?: string | null; name: string; rank?: number | null; run: string; start?: number | null; stop?: number | null; };
    answer: GridDocument;
  };
  "GET lineage": {
    params: { run: string; trial?: number | null; };
    answer: Lineage;
  };
  "GET live/cause": {
    params: { rank?: number | null; run: string; };
    answer: Metadata | null;
  };
  "GET live/hits": {
    params: { id?: number | null; limit?: number; offset?: number; rank?: number | null; run: string; step?: number | null; };
    answer: HitPage;
  };
  "GET live/modules": {
    params: { rank?: number | null; run: string; };
    answer: ModulesReply;
  };
  "GET live/order": {
    params: { ticket: string; };
    answer: OrderReply;
  };
  "GET live/recheck": {
    params: { rank?: number | null; run: string; };
    answer: HitPage;
  };
  "GET live/stacks": {
    params: { run: string; };
    answer: StacksReply;
  };
  "GET live/tensor": {
    params: { call?: number | null; compare?: boolean; name: string; rank?: number | null; run: string; slice?: string | null; tolerance?: number; };
    answer: TensorDocument;
  };
  "GET live/tensors": {
    params: { rank?: number | null; run: string; };
    answer: TensorsReply;
  };
  "GET live/watches": {
    params: { rank?: number | null; run: string; };
    answer: WatchesReply;
  };
  "GET pace": {
    params: { rank?: number | null; run: string; };
    answer: PaceDocument;
  };
  "GET run": {
    params: { rank?: number | null; run: string; };
    answer: Overview;
  };
  "GET runs": {
    params: { limit?: number | null; offset?: number | null; search?: string; sort?: string[]; where?: string[]; };
    answer: Listing;
  };
  "GET runs/importance": {
    params: { metric: string; search?: string; where?: string[]; };
    answer: Importance;
  };
  "GET runs/plot": {
    params: { brush?: string[]; search?: string; where?: string[]; };
    answer: Plot;
  };
  "GET sample": {
    params: { batch: string; row: number; run: string; };
    answer: SampleDocument;
  };
  "GET scalars": {
    params: { rank?: number | null; run: string; start?: number | null; stop?: number | null; };
    answer: ScalarsDocument;
  };
  "GET tensor": {
    params: { against?: number | null; call?: number; compare?: boolean; model?: string | null; name: string; rank?: number | null; run: string; slice?: string | null; step: number; tolerance?: number; };
    answer: TensorDocument;
  };
  "GET tensor.npy": {
    params: { call?: number; model?: string | null; name: string; rank?: number | null; run: string; step: number; };
    answer: unknown;
  };
  "GET tensors": {
    params: { call?: number | null; rank?: number | null; run: string; step?: number | null; };
    answer: StepDocument;
  };
  "POST labels": {
    params: { run: string; };
    answer: Labels;
    body: LabelChange;
  };
  "POST live/order": {
    params: { rank?: number | null; run: string; };
    answer: OrderReply;
    body: Order;
  };
  "SOCKET live/events": {
    params: { pos?: number; rank?: number | null; run: string; };
    answer: JobStatus | Refusal;
  };
}

export type Order =
  | { action: "pause"; }
  | { action: "continue"; }
  | { action: "step"; count: number; }
  | { action: "next"; }
  | { action: "until"; module: string; }
  | { action: "skip"; }
  | { action: "terminate"; }
  | { action: "watch"; text: string; }
  | { action: "edit"; id: number; text: string; }
  | { action: "narrow"; id: number; globs: string[]; }
  | { action: "unwatch"; id: number | null; };

export type Float = "-inf" | "inf" | "nan" | number;

export type JobEvent = DumpEvent | FindingEvent | HitEvent | NoticeEvent | StateEvent | WatchesEvent;

export type JobState = "ending" | "failed" | "finished" | "halted" | "killed" | "mismatch" | "pending" | "running" | "sending" | "waiting";

export type Measure = "activation" | "dead" | "gradient" | "non_finite" | "update";

export type RunState = "failed" | "finished" | "halted" | "killed" | "running";

export type Severity = "error" | "info" | "warning";

export interface BatchRows {
  rows: number[];
  samples: number[];
  axes: Record<string, number>;
}

export interface Bins {
  edges: number[];
  counts: number[];
}

export interface BriefFinding {
  kind: string;
  severity: Severity;
  step: number;
  message: string;
}

export interface Catalogue {
  conditions: Condition[];
  recommended: Recommendation[];
  problems: string[];
}

export interface Change {
  group: "code" | "dataset" | "hardware" | "packages" | "settings";
  name: string;
  a: unknown;
  b: unknown;
  patch: string[];
}

export interface Check {
  kind: string;
  outcome: "found" | "not_applicable" | "not_run" | "passed";
  reason: string | null;
}

export interface CheckPage {
  hits: Hit[];
  total: number;
  notes?: string[];
  not_kept?: number;
  score: Score;
}

export interface Checkpoint {
  action: "loaded" | "saved";
  path: string;
  step: number | null;
  size: number | null;
  fingerprint: string | null;
}

export interface Condition {
  id: string;
  target: "activation" | "gradient" | "tensor" | "weight";
  summary: string;
  needs_chip: boolean;
  parameters: Parameter[];
}

export interface Cost {
  share: Float;
  recorded_steps: number;
  has_budget: boolean;
}

export interface Dependence {
  row_axis: string;
  column_axis: string;
  rows: number[];
  columns: number[];
  moved: string[];
  forbidden: string[];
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
  starts: [number, number];
}

export interface Difference {
  step: number;
  rank: number;
  phase: "backward" | "forward" | "input" | "optimizer";
  model: string | null;
  module: string | null;
  tensor: string;
  call: number;
  op: string | null;
  node: string | null;
  kind: "computation" | "data" | "drift" | "initialization" | "loss" | "update";
  message: string;
  causes: string[];
  source: Source | null;
}

export interface DumpEvent {
  pos: number;
  time: number;
  kind: "dump";
  dump: DumpSettings;
}

export interface DumpSettings {
  enabled: boolean;
}

export interface Effect {
  name: string;
  importance: number | null;
  correlation: number | null;
  chance: number | null;
  reason: string | null;
  same_as: string[];
}

export interface EndpointState {
  name: string;
  policy: string;
  action: string;
  depth: number;
  byte_budget: number;
  fill: number;
  fill_bytes: number;
  waits: number;
  drops: number;
}

export interface Entry {
  path: string;
  state: "damaged" | RunState;
  problems: string[];
  started: number | null;
  updated: number | null;
  command: string[];
  hyperparameters: Record<string, unknown>;
  metrics: Record<string, unknown>;
  user_defined: Record<string, unknown>;
  arguments: Record<string, unknown>;
  seed: number | null;
  git: Git | null;
  checkpoints: Checkpoint[];
  parents: Parent[];
  dataset_graph: Record<string, unknown> | null;
  eval_dataset_graph: Record<string, unknown> | null;
  dataset_mark: string;
  trials: TrialOutline[];
  tags: string[];
  remark: string;
}

export interface Finding {
  key: string;
  kind: string;
  severity: Severity;
  step: number;
  message: string;
  advice: string;
  rank: number;
  last_step: number | null;
  occurrences: number;
  phase: "backward" | "forward" | "input" | "optimizer" | null;
  model: string | null;
  module: string | null;
  op: string | null;
  node: string | null;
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
  shown_as: Record<string, string>;
  doubt: number;
  dependence: Dependence | null;
  traceback: Raised[];
  stacks: Stack[];
  batch_rows: BatchRows | null;
  trial: number | null;
  id: string;
  ranks: number[];
  whereabouts: string;
  explain: string | null;
}

export interface FindingEvent {
  pos: number;
  time: number;
  kind: "finding";
  finding: BriefFinding;
}

export interface Frame {
  file: string;
  line: number;
  function: string;
  text: string;
  is_users: boolean;
}

export interface Gap {
  part: string;
  step: number;
  reason: string;
  traceback: string;
}

export interface Git {
  commit: string | null;
  branch: string | null;
  remote: string | null;
  is_dirty: boolean | null;
}

export interface GraphDocument {
  nodes: ([string | null, string, string, string | null, number | null, number[], number[]])[];
  sources: Source[];
  tied: ([string | null, string, string])[];
  skipped: string[];
}

export interface GridDocument {
  start: number;
  stop: number;
  width: number;
  unread: number;
  skipped: string[];
  labels: ([string | null, string])[];
  steps: number[];
  dtype: "float32" | "float64";
  low: string;
  high: string;
  marks: string;
}

export interface HeatMapDocument {
  start: number;
  stop: number;
  width: number;
  unread: number;
  skipped: string[];
  labels: ([string | null, string])[];
  steps: number[];
  dtype: "float32" | "float64";
  low: string;
  high: string;
  marks: string;
  measure: Measure;
  is_bound: boolean;
  flags: (string | null)[];
}

export interface HeldTensor {
  model: string | null;
  name: string;
  step: number;
  calls: number;
  dtype: string;
  shape: number[];
}

export interface Hit {
  condition: string;
  watch: string;
  step: number;
  model: string | null;
  tensor: string;
  call: number;
  values: Record<string, Float | null>;
  limits?: Record<string, Float>;
  crossed: string[];
}

export interface HitEvent {
  pos: number;
  time: number;
  kind: "hit";
  id: number;
  count: number;
  first: Hit;
}

export interface HitPage {
  hits: Hit[];
  total: number;
  notes?: string[];
  not_kept?: number;
}

export interface Hop {
  op: string;
  module: string | null;
  file: string | null;
  line: number | null;
}

export interface Importance {
  runs: number;
  parameters: Effect[];
  notes: string[];
}

export interface JobStatus {
  metadata: Metadata;
  endpoints: EndpointState[];
  watches: JobWatch[];
  events: JobEvent[];
  pos: number;
  missed: number;
}

export interface JobWatch {
  hits: number;
  first_step: number | null;
  last_step: number | null;
  id: number;
  text: string;
  globs: string[];
  by_text?: TextScore[];
}

export interface KeptAxis {
  axis: number;
  start: number;
  step: number;
}

export interface LabelChange {
  add: string[];
  remove: string[];
  remark: string | null;
  replaces: string | null;
}

export interface Labels {
  tags: string[];
  remark: string;
}

export interface Lineage {
  path: string;
  state: "damaged" | RunState;
  problems: string[];
  started: number | null;
  updated: number | null;
  command: string[];
  hyperparameters: Record<string, unknown>;
  metrics: Record<string, unknown>;
  user_defined: Record<string, unknown>;
  arguments: Record<string, unknown>;
  seed: number | null;
  git: Git | null;
  checkpoints: Checkpoint[];
  parents: Parent[];
  dataset_graph: Record<string, unknown> | null;
  eval_dataset_graph: Record<string, unknown> | null;
  dataset_mark: string;
  trials: TrialOutline[];
  tags: string[];
  remark: string;
  is_foreign: boolean;
  packages: Record<string, string>;
  hardware: Record<string, unknown>;
  sources: Record<string, string>;
  source_texts: Record<string, string>;
  diff: string | null;
}

export interface Listed {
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
  holds?: string;
  model: string | null;
  name: string;
  call: number;
  module: string | null;
  role: "input" | "output" | "output_grad" | "weight" | "weight_grad" | null;
  dtype: string | null;
  shape: number[] | null;
  is_dumped: boolean;
  histogram?: Bins;
}

export interface Listing {
  runs: Entry[];
  rows: RunFields[];
  count: number;
  paths: string[];
  total: number;
  trials: number;
  trials_passed: number;
  updated: number;
  columns: string[];
  differing: string[];
}

export interface Metadata {
  state: JobState;
  step: number;
  device_name: string | null;
  ip: string | null;
  node_name: string | null;
  full_name: string | null;
  backend: string | null;
  pos: number;
  reason: "fault" | "module" | "order" | "rank" | "start" | "step" | "watch" | null;
  place: string | null;
  cause: string | null;
  loss: Float | null;
  rank: number;
  ranks: number;
  host: string | null;
  enable_recheck: boolean;
  can_skip: boolean;
  stalled: Float | null;
}

export interface Metrics {
  cosine: Float | null;
  euclidean_distance: Float;
  max_abs_error: Float;
  max_relative_error: Float;
  one_thousandth_ratio: Float;
  five_thousandths_ratio: Float;
  is_accurate: boolean;
}

export interface Module {
  model: string;
  name: string;
  is_leaf: boolean;
}

export interface ModulesReply {
  modules: Module[];
}

export interface NonFinite {
  count: number;
  first: Spot[];
}

export interface NoticeEvent {
  pos: number;
  time: number;
  kind: "notice";
  message: string;
}

export interface Operand {
  label: string;
  dtype: string;
  shape: number[];
  stats: Stats;
  holds: string;
}

export interface OrderReply {
  ticket?: string;
  notes?: string[];
}

export interface Overview {
  trials: TrialChoice[];
  name: string;
  state: RunState;
  steps: number;
  ranks: number[];
  command: string;
  findings: Finding[];
  checks: Check[];
  experiments: string[];
  cost: Cost | null;
  gaps: Gap[];
}

export interface PaceDocument {
  phases: string[];
  ranks: RankPace[];
  total: number;
  windows: WindowPace[];
}

export interface Pair {
  step: number;
  rank: number;
  phase: "backward" | "forward" | "input" | "optimizer";
  model: string | null;
  module: string | null;
  tensor: string;
  call: number;
  op: string | null;
  node: string | null;
  a: PairSide;
  b: PairSide;
  error: Float;
  tolerance: Float;
  is_origin: boolean;
  verdict: "error" | "pass" | "warning";
  reasons: string[];
  metrics: Metrics | null;
}

export interface PairSide {
  stats: Statistics;
}

export interface Pairs {
  step: number;
  total: number;
  tensors: Pair[];
}

export interface Parameter {
  name: string;
  default: boolean | number | null;
  valid: string;
  is_check: boolean;
  required: string[];
}

export interface Parent {
  path: string;
  checkpoint: string;
  step: number | null;
}

export interface Picture {
  width: number;
  pixels: string;
}

export interface Place {
  step: number;
  rank: number;
  phase: "backward" | "forward" | "input" | "optimizer";
  model: string | null;
  module: string | null;
  tensor: string;
  call: number;
  op: string | null;
  node: string | null;
}

export interface Plot {
  settings: string[];
  results: string[];
  rows: RunFields[];
  brushed: RunFields[];
}

export interface Raised {
  type: string;
  message: string;
  frames: Frame[];
}

export interface RankPace {
  rank: number;
  seconds: number[];
}

export interface Recommendation {
  condition: string;
  values: Record<string, number>;
  activation: string | null;
}

export interface Refusal {
  error: string;
}

export interface RunFields {
  path: string;
  trial?: number;
  [field: string]: unknown;
}

export interface SampleDocument {
  parts: SamplePart[];
  total: number;
}

export interface SamplePart {
  model: string;
  name: string;
  dtype: string;
  shape: number[];
  slice: string;
  statistics: Statistics;
  first: number;
  values: (boolean | number | string)[];
  picture: Picture | null;
}

export interface ScalarsDocument {
  start: number;
  stop: number;
  width: number;
  unread: number;
  skipped: string[];
  labels: ([string | null, string])[];
  steps: number[];
  dtype: "float32" | "float64";
  low: string;
  high: string;
  marks: string;
  last: Record<string, Float>;
}

export interface Score {
  hits: number;
  first_step: number | null;
  last_step: number | null;
}

export interface Source {
  file: string;
  line: number;
  function: string;
  first_line: number;
  text: string[];
  columns: [number, number] | null;
}

export interface Spot {
  index: number[];
  value: number | string;
}

export interface Stack {
  frames: Frame[];
  ranks: number[];
  step: number;
  worker: number | null;
  thread: string | null;
  phase: "backward" | "forward" | "input" | "optimizer" | null;
  model: string | null;
  module: string | null;
  collective: string | null;
  samples: number[];
  handling: string | null;
  is_routine: boolean;
  source: Source | null;
}

export interface StacksReply {
  stacks: Stack[];
  silent: number[];
}

export interface StateEvent {
  pos: number;
  time: number;
  kind: "state";
  state: "ending" | "pending" | "running" | "sending" | "waiting";
  step: number;
  place: string | null;
}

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
  holds?: string;
}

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

export interface StepDocument {
  step: number;
  tensors: Listed[];
  recorded: [number, number] | null;
  nearest: number | null;
  dumped_steps: number[];
}

export interface TensorChange {
  threshold: Float;
  changed: number;
  largest: Float;
  largest_at: number[] | null;
  values: unknown;
  previous_values: unknown;
}

export interface TensorDocument {
  dtype: string;
  shape: number[];
  slice: string | null;
  sliced_shape: number[];
  axes: KeptAxis[];
  statistics: Statistics;
  histogram: Bins;
  non_finite: NonFinite | null;
  values: unknown;
  max_values: number;
  previous_step: number | null;
  other_steps?: number[];
  change: TensorChange | null;
  notes?: string[];
}

export interface TensorsReply {
  tensors: HeldTensor[];
}

export interface TextScore {
  hits: number;
  first_step: number | null;
  last_step: number | null;
  text: string;
}

export interface TrialChoice {
  trial: number;
  label: string | null;
  state: "pruned" | RunState;
  first_step: number;
  steps: number;
  findings: string[];
  settings: Record<string, unknown>;
}

export interface TrialOutline {
  trial: number;
  label: string | null;
  state: "pruned" | RunState;
  first_step: number;
  steps: number;
  findings: string[];
}

export interface WatchesEvent {
  pos: number;
  time: number;
  kind: "watches";
  watches: JobWatch[];
}

export interface WatchesReply {
  conditions: Condition[];
  unmatched?: Record<string, string>;
}

export interface WindowPace {
  step: number;
  seconds: number[];
}
