// How the page follows the server: each part polls for its own JSON.
import { useEffect, useRef, useState } from "preact/hooks";
import { getText, Refusal } from "./api";
import { parse } from "./json";

const RETRY = 2000; // milliseconds

export interface Loaded<T> {
  data?: T;
  error?: Refusal;
  /** Whether this is of the present address, and not left from the one before. */
  fresh?: boolean;
}

interface Reading<T> extends Omit<Loaded<T>, "fresh"> {
  url?: string;
  text?: string;
}

interface Options<T> {
  /** Milliseconds between two readings, or 0 for none. */
  every?: (data?: T) => number;
  /** A change of it calls for a new reading. */
  version?: string;
}

const pollers = new Set<() => Promise<void>>();

/** Has everything that polls look again now, and tells when it has. */
export const refresh = () => Promise.all([...pollers].map((load) => load()));

/** The JSON at `url`. The last answer stays until the next has come, so that nothing flickers. */
export function useLoad<T>(url: string | null, { every, version }: Options<T> = {}): Loaded<T> {
  const [reading, setReading] = useState<Reading<T>>({});
  const wanted = useRef(url);
  wanted.current = url;
  const [load] = useState(() => {
    let last = reading;
    return inTurn(async () => {
      if (wanted.current !== null) setReading((last = await read(wanted.current, last)));
    });
  });
  useEffect(() => void load(), [url, version]);

  const pause = reading.error?.mayPass ? RETRY : (every?.(reading.data) ?? 0);
  useEffect(() => (pause ? poll(load, pause) : undefined), [pause]);
  if (url === null) return {};
  return { data: reading.data, error: reading.error, fresh: reading.url === url };
}

async function read<T>(url: string, last: Reading<T>): Promise<Reading<T>> {
  try {
    const text = await getText(url);
    if (text !== last.text) return { url, text, data: parse(text) as T };
    return last.url === url && !last.error ? last : { url, text, data: last.data };
  } catch (caught) {
    const error = caught instanceof Refusal ? caught : new Refusal(0, "The answer broke off.");
    // What is shown outlasts an outage, and so does what has been typed into it.
    return error.mayPass && last.url === url ? { ...last, error } : { url, error };
  }
}

/**
 * Calls made while `work` runs share one more run of it. The server finishes even a request that
 * was given up, so a key that is held down must not start one for each step that it passes.
 */
function inTurn(work: () => Promise<void>): () => Promise<void> {
  let last = Promise.resolve();
  let queued = false;
  return () => {
    if (queued) return last;
    queued = true;
    return (last = last.then(() => {
      queued = false;
      return work();
    }));
  };
}

/** Returns the function that stops it. */
function poll(load: () => Promise<void>, pause: number): () => void {
  let stopped = false;
  const again = async () => {
    if (!stopped && !document.hidden) await load();
    if (!stopped) setTimeout(again, pause);
  };
  setTimeout(again, pause);
  pollers.add(load);
  return () => {
    stopped = true;
    pollers.delete(load);
  };
}
