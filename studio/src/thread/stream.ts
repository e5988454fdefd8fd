import { useEffect, useState } from "preact/hooks";
import { events, path } from "../api";
import { refresh } from "../hooks";
import { isObject } from "../json";
import type { Json, Thread } from "../types";
import { type Message, messageOf } from "./messages";

/** The messages of the server's run on this thread, as far as its models have come. */
export function useStream({ thread_id, runs }: Thread): Message[] {
  const [messages, setMessages] = useState<Message[]>([]);
  const run = runs?.[0];
  useEffect(() => {
    if (!run) {
      // They stay until the state that holds them has been read.
      const timer = setTimeout(setMessages, 600, []);
      return () => clearTimeout(timer);
    }
    const abort = new AbortController();
    (async () => {
      const growing = new Map<string, Message>();
      const url = path`threads/${thread_id}/runs/${run}/stream`;
      for await (const { name, data } of events(url, abort.signal)) {
        for (const piece of piecesIn(name.split("|")[0]!, data)) {
          const before = piece.partial ? growing.get(piece.id) : undefined;
          growing.set(piece.id, { ...piece, text: (before?.text ?? "") + piece.text });
          setMessages([...growing.values()]);
        }
      }
    })()
      .catch(() => {}) // polling still shows each step as it closes
      .finally(() => abort.signal.aborted || refresh());
    return () => abort.abort();
  }, [thread_id, run]);
  return messages;
}

function piecesIn(event: string, data: Json): Message[] {
  if (!Array.isArray(data) || !event.startsWith("messages")) return [];
  const given = event === "messages" ? data.slice(0, 1) : data;
  return given.filter(isObject).flatMap((one) => messageOf(one) ?? []);
}
