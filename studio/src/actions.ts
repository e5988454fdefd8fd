// What Studio changes, it changes through the server's own API.
import { get, path, post, studio } from "./api";
import { refresh } from "./hooks";
import { isObject } from "./json";
import type { Asker, Json, JsonObject, Thread } from "./types";

async function change<T>(url: string, body?: unknown): Promise<T> {
  const answer = await post<T>(url, body);
  refresh();
  return answer;
}

type Target = Pick<Asker, "thread_id" | "graph_id" | "guest">;

const VERDICT = 10_000; // milliseconds within which a graph usually refuses an answer

/** A run that streams its messages, with the options of the thread's last. */
async function orderFor(thread: Target, order: JsonObject) {
  const earlier = thread.guest
    ? {}
    : await get<JsonObject>(studio("options", { id: thread.thread_id }));
  const streams = { stream_mode: ["messages-tuple"], stream_subgraphs: true };
  return { assistant_id: thread.graph_id, ...earlier, ...streams, ...order };
}

/** Queues a run. The thread's page finds it, and follows its stream. */
export async function run(thread: Target, order: JsonObject = {}) {
  await change(path`threads/${thread.thread_id}/runs`, await orderFor(thread, order));
}

export async function start(graph_id: string, order: JsonObject): Promise<string> {
  const { thread_id } = await post<Target>("threads", { metadata: { graph_id } });
  await run({ thread_id, graph_id }, order);
  return thread_id;
}

/** The ids of the questions whose answers the graph may yet refuse. */
export const answering = new Set<string>();

/** Only the graph can tell whether an answer fits, so this waits for a while to hear from it. */
export async function answer(thread: Target, question: string, value: Json) {
  const order = await orderFor(thread, { command: { resume: { [question]: value } } });
  const url = path`threads/${thread.thread_id}/runs/wait`;
  const patience = AbortSignal.timeout(VERDICT);
  answering.add(question);
  setTimeout(refresh, 200);
  const outcome = await post<Json>(url, order, patience).catch((error) => {
    if (!patience.aborted) throw error;
  });
  const refusal = isObject(outcome) && isObject(outcome.__error__) && outcome.__error__;
  if (!refusal) answering.delete(question);
  refresh();
  if (refusal) throw new Error(`${refusal.message}`);
}

export async function raise(thread: Target, limit: string, amount: number) {
  await post(studio("budget", { id: thread.thread_id }), { limit, amount });
  await run(thread);
}

/** Returns the checkpoint that holds the edit. */
export async function edit(thread: Target, checkpoint_id: string, values: Json, as_node?: string) {
  const body = { values, as_node, checkpoint_id };
  const url = path`threads/${thread.thread_id}/state`;
  return (await change<{ checkpoint: { checkpoint_id: string } }>(url, body)).checkpoint
    .checkpoint_id;
}

export function signal(thread: Target, name: string, payload: Json) {
  return change(path`threads/${thread.thread_id}/signals`, { name, payload });
}

export function cancel(thread: Thread) {
  return change(studio("cancel", { id: thread.thread_id }));
}
