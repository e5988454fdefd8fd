// How a thread or a task stands, in a word and a colour.
import type { Row, Task, Thread, Wait } from "./types";

export type Tone = "ok" | "live" | "wait" | "bad" | "idle";
export type Standing = [word: string, tone: Tone];

export const TROUBLES = {
  crashed: "Its process died, and no worker has taken it up.",
  overdue: "It is due, but no worker has taken it up. Is one running for its graph?",
  parked: "Workers died on it again and again, so they leave it alone.",
  stalled: "It is running, but has finished no step for over ten minutes.",
  damaged: "Its newest record cannot be read.",
};

/** Whether it has a run, under way or queued. */
export const isLive = (thread: Thread) =>
  ["queued", "running"].includes(thread.status) || !!thread.runs?.some((run) => run.due);

export const takesNoAnswer = ({ kind }: Wait) =>
  ["sleep", "signal", "children", "limit"].includes(kind);

export function standingOf(thread: Thread): Standing {
  if (thread.stuck) return [thread.stuck, "bad"];
  if (thread.status === "running") return [thread.cancelled ? "stopping" : "running", "live"];
  if (isLive(thread)) return ["queued", "live"];
  if (thread.status === "new" && thread.parent_id) return ["cancelled", "idle"];
  if (thread.status === "error") return ["failed", "bad"];
  if (thread.status !== "paused") return [thread.status, thread.status === "done" ? "ok" : "idle"];
  if (thread.cancelled) return ["cancelled", "idle"];
  const kinds = thread.waits.map((wait) => wait.kind);
  if (!kinds.length) return thread.stopped ? ["stopped", "idle"] : ["paused", "wait"];
  if (kinds.every((kind) => kind === "sleep")) return ["sleeping", "idle"];
  if (thread.waits.every(takesNoAnswer)) return ["waiting", "idle"];
  return ["paused", "wait"];
}

/** Of a step that has not closed. One subgraph may have failed while another waits or runs. */
export function standingOfStep({ halt, current, nested }: Row, thread: Thread): Standing {
  if (current && (!nested || thread.stuck)) return standingOf(thread);
  if (current && thread.status === "running") return ["running", "live"];
  if (halt === "error") return ["failed", "bad"];
  if (current && thread.status === "paused") return standingOf(thread);
  return current && halt ? ["paused", "wait"] : ["unfinished", "idle"];
}

export function standingOfTask(task: Task, running: boolean): Standing {
  if (task.status === "done") return task.handled ? ["error handled", "wait"] : ["done", "ok"];
  if (task.status === "error") return ["failed", "bad"];
  if (task.status === "paused") return ["paused", "wait"];
  if (running) return ["running", "live"];
  return task.begun ? ["outcome unknown", "wait"] : ["not finished", "idle"];
}
