// Everything that Studio changes. Each action names what was shown, and is refused if that is past.
import { get, path, post, Refusal, studio } from "./api";
import { graphOf } from "./format";
import { isObject } from "./json";
import { refresh } from "./load";
import type { Asked, Asker, Json, JsonObject, Options, Thread, Verdict } from "./types";

async function change<T>(url: string, body?: unknown): Promise<T> {
  return post<T>(url, body).finally(() => void refresh());
}

/** Queues a run that streams its messages, with the options of the thread's last. */
async function queue(thread: Asker, order: JsonObject, seen?: string) {
  const url = path`threads/${thread.thread_id}/runs`;
  const { context, config, ...earlier }: Options = thread.guest
    ? {}
    : await get(studio("options", { id: thread.thread_id, seen }));
  // The server puts a context into the config too, where the old one would outrank the new.
  for (const key in isObject(order.context) ? { ...context, ...order.context } : {}) {
    delete config?.configurable?.[key];
  }
  return change<{ run_id: string }>(url, {
    assistant_id: graphOf(thread),
    ...earlier,
    config,
    context: "input" in order ? context : undefined,
    stream_mode: ["messages-tuple"],
    stream_subgraphs: true,
    ...order,
  });
}

/** Runs on a thread that is at rest, if it still stands as it was shown. */
export const run = (thread: Asker, order: JsonObject = {}) =>
  queue(thread, { checkpoint_seen: thread.head ?? null, ...order }, thread.updated_at);

/** Runs after whatever the thread is doing. */
export const runLater = (thread: Asker, order: JsonObject) => queue(thread, order);

export const runFrom = (thread: Asker, checkpoint_seen: string) =>
  queue(thread, { checkpoint_seen });

/** Makes a thread for a graph and, given an order, runs it. Returns its id. */
export async function start(graph_id: string, order?: JsonObject): Promise<string> {
  const { thread_id } = await post<{ thread_id: string }>("threads", { metadata: { graph_id } });
  if (order) await queue({ thread_id, graph: graph_id, graph_id }, order);
  return thread_id;
}

export const questionUrl = ({ id, thread }: Asked, run?: string) =>
  studio("question", { id: thread.thread_id, head: thread.head, question: id, run });

/** Queues an answer. Only the graph can tell whether it fits, so this goes on to report on it. */
export async function* answer(asked: Asked, value: Json): AsyncGenerator<Verdict> {
  const { run_id } = await queue(asked.thread, { command: { resume: { [asked.id]: value } } });
  for (let pause = 50; ; pause = Math.min(pause * 1.5, 2000)) {
    await new Promise((done) => setTimeout(done, pause));
    const verdict = await get<Verdict>(questionUrl(asked, run_id)).catch((error) => {
      if (error instanceof Refusal && !error.mayPass) throw error;
    });
    if (verdict) yield verdict;
    if (verdict?.over) return;
  }
}

export async function raiseBudget(thread: Asker, limit: string, amount: number) {
  const query = { id: thread.thread_id, seen: thread.updated_at };
  await post(studio("budget", query), { limit, amount });
  await runFrom(thread, thread.head!);
}

/** Returns the checkpoint that it has made. */
export async function edit(thread: Asker, step: string, changed: Json, as_node?: string) {
  const url = studio("edit", { id: thread.thread_id });
  return (await change<{ checkpoint_id: string }>(url, { step, changed, as_node })).checkpoint_id;
}

export function signal(thread: Asker, name: string, payload: Json) {
  return change(path`threads/${thread.thread_id}/signals`, { name, payload });
}

export function cancel({ thread_id, runs = [] }: Thread) {
  return change(studio("cancel", { id: thread_id }), { runs: runs.map((run) => run.id) });
}

export function cancelRun(thread: Asker, run: string) {
  return change(path`threads/${thread.thread_id}/runs/${run}/cancel`);
}
