import { useEffect, useState } from "preact/hooks";
import { events, path } from "../api";
import { refresh } from "../load";
import type { Thread } from "../types";
import { isChunk, type Message, messagesOf } from "./messages";

/** The messages of the server's run on this thread, as far as its models have come. */
export function useStream({ thread_id, runs }: Thread): Message[] {
  const [messages, setMessages] = useState<Message[]>([]);
  const run = runs?.find((run) => run.due)?.id;
  useEffect(() => {
    if (!run) {
      // They stay until the state that holds them has been read.
      const timer = setTimeout(setMessages, 600, []);
      return () => clearTimeout(timer);
    }
    const abort = new AbortController();
    follow(thread_id, run, abort.signal, setMessages)
      .catch(() => {}) // polling still shows each step as it closes
      .finally(() => abort.signal.aborted || refresh());
    return () => abort.abort();
  }, [thread_id, run]);
  return messages;
}

async function follow(
  id: string,
  run: string,
  signal: AbortSignal,
  show: (all: Message[]) => void,
) {
  const growing = new Map<string, Message>();
  for await (const { name, data } of events(path`threads/${id}/runs/${run}/stream`, signal)) {
    const [kind] = name.split("|");
    if (!Array.isArray(data) || !kind!.startsWith("messages")) continue;
    // "messages" is a piece and its metadata. "messages/..." lists whole messages.
    for (const one of kind === "messages" ? data.slice(0, 1) : data) {
      const [piece] = messagesOf(one);
      if (!piece?.role) continue;
      const before = isChunk(one) ? growing.get(piece.id) : undefined;
      growing.set(piece.id, before ? joined(before, piece) : piece);
    }
    show([...growing.values()]);
  }
}

/** A call is named in one piece only. All its arguments come with the step. */
const joined = (before: Message, piece: Message): Message => ({
  ...piece,
  text: before.text + piece.text,
  calls: [...before.calls, ...piece.calls],
});
