// Everything that Studio changes.
import { get, path, post, studio } from "./api";
import { graphOf } from "./format";
import { isObject } from "./json";
import { refresh } from "./load";
import type { Asked, Asker, Json, JsonObject } from "./types";

const VERDICT = 10_000; // milliseconds within which a graph usually refuses an answer

async function change(url: string, body?: unknown) {
  await post(url, body);
  refresh();
}

/** A run that streams its messages, with the options of the thread's last. */
async function orderFor(thread: Asker, order: JsonObject) {
  const earlier = thread.guest
    ? {}
    : await get<JsonObject>(studio("options", { id: thread.thread_id }));
  const streams = { stream_mode: ["messages-tuple"], stream_subgraphs: true };
  return { assistant_id: graphOf(thread), ...earlier, ...streams, ...order };
}

/** Queues a run. The thread's page finds it, and follows its stream. */
export async function run(thread: Asker, order: JsonObject = {}) {
  await change(path`threads/${thread.thread_id}/runs`, await orderFor(thread, order));
}

/** Continues from the checkpoint that was shown, so that a second press is refused. */
export function goOn(thread: Asker) {
  return run(thread, { checkpoint_seen: thread.head ?? null });
}

/** Runs a graph on a new thread, and returns its id. */
export async function start(graph_id: string, order: JsonObject): Promise<string> {
  const { thread_id } = await post<{ thread_id: string }>("threads", { metadata: { graph_id } });
  await run({ thread_id, graph: graph_id, graph_id }, order);
  return thread_id;
}

/**
 * Only the graph can tell whether an answer fits, so this waits for a while to hear from it, and
 * then for the page to learn whether the question is still asked.
 */
export async function answer({ id, thread }: Asked, value: Json) {
  const url = path`threads/${thread.thread_id}/runs/wait`;
  const order = await orderFor(thread, { command: { resume: { [id]: value } } });
  const patience = AbortSignal.timeout(VERDICT);
  setTimeout(refresh, 200); // to find the run, and follow its stream
  const outcome = await post<Json>(url, order, patience).catch((error) => {
    if (!patience.aborted) throw error;
  });
  await refresh();
  if (isObject(outcome) && isObject(outcome.__error__)) {
    throw new Error(`${outcome.__error__.message || outcome.__error__.error}`);
  }
}

export async function raiseBudget(thread: Asker, limit: string, amount: number) {
  await post(studio("budget", { id: thread.thread_id }), { limit, amount });
  await goOn(thread);
}

export function edit(thread: Asker, checkpoint_id: string, values: Json, as_node?: string) {
  return change(path`threads/${thread.thread_id}/state`, { values, as_node, checkpoint_id });
}

export function signal(thread: Asker, name: string, payload: Json) {
  return change(path`threads/${thread.thread_id}/signals`, { name, payload });
}

export function cancel(thread: Asker) {
  return change(studio("cancel", { id: thread.thread_id }));
}
