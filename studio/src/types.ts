// What the routes under /studio/api answer.

export type Json = null | boolean | number | string | Json[] | JsonObject;
export type JsonObject = { [key: string]: Json };

export interface About {
  version: string;
  read_only: boolean;
  user: string | null;
  operator: boolean;
  graphs: string[];
}

export interface Page<Item> {
  items: Item[];
  after: [number, string] | null;
}

export interface Failure {
  summary: string;
  traceback: string;
}

export interface Wait {
  id: string;
  kind: "answer" | "unknown_outcome" | "budget" | "sleep" | "signal" | "children" | "limit";
  value: Json;
  response_schema: Schema | null;
  signal: string | null;
  since: string | null;
  until: string | null;
  over: boolean;
  allowed: string[] | null;
}

/** As much of a thread as it takes to answer it. */
export interface Asker {
  thread_id: string;
  graph: string;
  /** Its graph, if the server has the code. */
  graph_id: string | null;
  /** Its newest checkpoint. */
  head?: string | null;
  updated_at?: string;
  cancelled?: boolean;
  owner?: string | null;
  /** Whether the user may only answer a question on it, and not read it. */
  guest?: boolean;
}

export interface Asked extends Wait {
  thread: Asker;
}

export interface Thread extends Asker {
  status: "new" | "queued" | "running" | "paused" | "done" | "error" | "crashed";
  created_at: string;
  active_at: string;
  metadata: JsonObject;
  waits: Wait[];
  stuck?: "damaged" | "crashed" | "parked" | "overdue" | "stalled" | null;
  damage?: string | null;
  error?: Failure | null;
  stopped?: boolean;
  failed_to_start: boolean;
  /** The nodes that have failed. */
  halted_in: string[];
  /** How many of its runs have not begun. */
  queued: number;
  parent_id: string | null;
  children: { done: number; failed: number; waiting: number };
  withheld?: string[];
  step?: number | null;
  next?: string[];
  gist?: string;
  /** The server's unfinished runs, oldest first. Only for a single thread. */
  runs?: { id: string; begun: boolean; due: boolean; says: string }[];
  /** Why the last of its runs failed, if the thread itself does not say. */
  refused?: string | null;
}

export interface Usage {
  input: number;
  output: number;
  cost: number | null;
  models: string[];
}

export type Counted = [name: string, count: number][];

export interface Row {
  id: string;
  source: "input" | "loop" | "update" | "fork" | "open" | "damaged";
  step: number | null;
  at: string;
  seconds: number | null;
  waited: boolean;
  nodes: Counted;
  children: Counted;
  retries: number;
  usage: Usage | null;
  /** Why an open step has not closed. */
  halt: "error" | "paused" | null;
  /** Whether the thread stands here. */
  current: boolean;
  nested: boolean;
}

export interface Branch {
  parent: number | null;
  leaves_at: number;
  last: number;
  lane: number;
  tip: string;
}

export interface Rows {
  total: number;
  offset: number;
  selected: { index: number; branch: number } | null;
  branches: Branch[];
  rows: (Row & { branch: number })[];
}

export interface Diff {
  changes: { path: (string | number)[]; before?: Json; after?: Json }[];
  more_changes: number;
}

export interface Answer {
  question: Json;
  answer: Json;
  by: string | null;
  at: string;
  source: "resume" | "signal" | "timer" | "default" | "timeout";
}

export interface Task {
  name: string;
  kind: "task" | "tool" | "effect";
  status: "done" | "error" | "paused" | "pending";
  /** The start of the argument, if a Send began it. */
  sent: string | null;
  result: Json;
  error: Failure | null;
  handled: boolean;
  begun: number | null;
  retries: string[];
  usage: Usage | null;
  answers: Answer[];
  children: Task[];
  subgraphs: { ns: string; step: string | null }[];
}

export interface Step extends Row, Diff {
  checkpoint_id: string;
  newest: boolean;
  next: string[];
  input: Json;
  values: Json;
  /** What finished tasks wrote that is not in `values`, for want of the graph's reducers. */
  unmerged: [node: string, update: Json][];
  tasks: Task[];
  callers: [ns: string, step: string][];
  metadata: JsonObject;
}

export interface Path {
  visits: Counted;
  edges: [from: string, to: string][];
  usage: Usage | null;
}

export interface Comparison extends Diff {
  parted: Row | null;
  sides: { steps: number; rows: Row[]; usage: Usage | null }[];
}

/** Those of a thread's last run. */
export interface Options {
  context?: JsonObject;
  config?: { configurable?: JsonObject };
}

/** What has become of a question. */
export interface Fate {
  open: boolean;
  /** Whether the thread has left the step that asked. */
  moved: boolean;
  answer: Answer | null;
}

/** The same, with how the run stands that brought an answer. */
export interface Verdict extends Fate {
  over: boolean;
  cancelled: boolean;
  error: { error: string; message: string } | null;
}

export interface ChatInput {
  key: "messages" | "prompt" | null;
  /** Whether a reducer adds it to the conversation. */
  adds: boolean;
}

export interface Turn {
  checkpoint_id: string;
  input: Json;
  /** The tools and effects that have run since. */
  calls: string[];
}

/** A step, which has `step` and `nodes`, or a call, which has `name` and is found by the rest. */
export interface Span {
  kind: string;
  ns: string;
  depth: number;
  /** In seconds since 1970. */
  at: number;
  seconds: number;
  usage: Usage | null;
  failed: boolean;
  paused: boolean;
  step?: string;
  nodes?: Counted;
  name?: string;
  checkpoint?: string;
  number?: number;
}

export interface Spans {
  spans: Span[];
  recorded: boolean;
  cut: boolean;
}

export interface RecordedCall {
  node: string;
  error: { type: string; message: string } | null;
  /** Of a model. */
  messages?: Json[];
  tools?: Json[];
  parameters?: Json;
  reply?: Json;
  /** Of anything else. */
  request?: Json;
  result?: Json;
}

export interface Figures {
  runs: number;
  failures: number;
  median: number | null;
  p95: number | null;
  cost: number;
  unpriced: boolean;
}

export interface Series {
  total: Figures;
  bars: Figures[];
}

export interface Activity {
  /** When each bar begins, and how long it lasts, in seconds. */
  edges: number[];
  width: number;
  threads: number;
  read: number;
  reading: boolean;
  all: Series;
  graphs: (Series & { name: string })[];
}

/** Of an experiment. */
export interface Summary {
  name: string;
  target: string;
  created_at: string;
  total: number;
  ended: number;
  failed: number;
  scores: Record<string, number>;
  cost: number | null;
  latency: number | null;
}

/** Of one case in one experiment. The scores are the means of its trials. */
export interface Outcome {
  scores: Record<string, number>;
  trials: {
    thread_id: string;
    outputs: Json;
    comments: Record<string, string>;
    error: string | null;
  }[];
}

export interface Case {
  number: number;
  inputs: Json;
  expected: Json;
  now: Outcome;
  before: Outcome;
}

export interface Experiment {
  summary: Summary;
  earlier: Summary | null;
  differences: Record<
    string,
    Record<"before" | "after" | "difference" | "low" | "high", number> &
      Record<"better" | "worse", number[]>
  >;
  count: number;
  cases: Case[];
}

export interface Limit {
  name: string;
  per: number;
  amounts: { kind: "concurrency" | "rate" | "tokens" | "cost"; most: number; used: number }[];
  tenants: number;
  in_line: number;
  closed_for: number;
}

export interface LimitUse {
  limits: Limit[];
  paused: { thread_id: string; limit: string; until: string }[];
  more_paused: boolean;
}

// What the server's own API answers.

export interface Drawing {
  nodes: { id: string }[];
  edges: { source: string; target: string; conditional?: boolean }[];
}

export interface Schema {
  $ref?: string;
  $defs?: Record<string, Schema>;
  type?: string | string[];
  description?: string;
  default?: Json;
  const?: Json;
  enum?: Json[];
  format?: string;
  anyOf?: Schema[];
  properties?: Record<string, Schema>;
  additionalProperties?: unknown;
  required?: string[];
  minimum?: number;
  maximum?: number;
}

export interface Schemas {
  input_schema: Schema | null;
  state_schema: Schema | null;
  context_schema: Schema | null;
}
