import { createContext } from "preact";
import { useContext, useEffect, useRef, useState } from "preact/hooks";
import { getText, type Refusal } from "./api";
import { parse } from "./json";
import type { About } from "./types";

export const AboutContext = createContext<About>(null!);
export const useAbout = () => useContext(AboutContext);

/** Has everything that polls look again now. */
export const refresh = () => dispatchEvent(new Event("refresh"));

export function useEvent<E extends Event>(name: string, handler: (event: E) => void) {
  const latest = useRef(handler);
  latest.current = handler;
  useEffect(() => {
    const listener = (event: Event) => latest.current(event as E);
    addEventListener(name, listener);
    return () => removeEventListener(name, listener);
  }, [name]);
}

export interface Loaded<T> {
  data?: T;
  error?: Refusal;
  /** Whether `data` is of the present address, and not left from the one before. */
  fresh?: boolean;
}

/**
 * The JSON at `url`, read again `every` so many milliseconds and whenever `version` changes.
 * The last answer stays until the next has come, so that nothing flickers.
 */
export function useLoad<T>(url: string | null, every = 0, version = ""): Loaded<T> {
  const [state, setState] = useState<Loaded<T> & { url?: string; text?: string }>({});
  const again = useRef(() => {});
  const pace = useRef(every);
  pace.current = every;

  useEffect(() => {
    if (url === null) return;
    const abort = new AbortController();
    let [timer, busy, owed] = [0, false, false];
    const load = async () => {
      owed = busy; // one at a time, or a slow answer would never be shown
      if (busy) return;
      busy = true;
      clearTimeout(timer);
      let failed = false;
      try {
        const text = await getText(url, abort.signal);
        setState((old) => {
          if (old.text !== text) return { url, text, data: parse(text) as T };
          return old.error || old.url !== url ? { url, text, data: old.data } : old;
        });
      } catch (caught) {
        const error = caught as Refusal;
        if (abort.signal.aborted) return;
        failed = !error.status;
        setState((old) => (failed ? { ...old, error } : { url, error }));
      }
      busy = false;
      if (abort.signal.aborted) return;
      if (owed) load();
      else if (pace.current || failed) timer = setTimeout(poll, pace.current || 2000);
    };
    const poll = () => (document.hidden ? (timer = setTimeout(poll, 500)) : load());
    again.current = load;
    load();
    return () => {
      again.current = () => {};
      abort.abort();
      clearTimeout(timer);
    };
  }, [url]);

  const seen = useRef({ url, version });
  useEffect(() => {
    if (seen.current.url === url && seen.current.version !== version) again.current();
    seen.current = { url, version };
  }, [url, version]);
  useEvent("refresh", () => every && again.current());

  return url === null ? {} : { data: state.data, error: state.error, fresh: state.url === url };
}

/** Runs one action at a time, and keeps what went wrong for the form to show. */
export function useAction() {
  const [state, setState] = useState<{ busy?: boolean; error?: string }>({});
  const busy = useRef(false);
  const perform = async (action: () => unknown) => {
    if (busy.current) return;
    busy.current = true;
    setState({ busy: true });
    try {
      await action();
      setState({});
    } catch (error) {
      setState({ error: (error as Error).message });
    }
    busy.current = false;
  };
  return { ...state, perform };
}

/** Single-key shortcuts, which rest while the user types or a dialog is open. */
export function useKeys(keys: Record<string, (() => unknown) | false | undefined>) {
  useEvent<KeyboardEvent>("keydown", (event) => {
    const typing = (event.target as Element).closest?.("input, textarea, select");
    if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
    const action = keys[event.key];
    if (!action || event.defaultPrevented || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    action();
  });
}

/** `j` and `k` move the focus among the elements that match. */
export function useListKeys(selector: string) {
  const move = (by: number) => () => {
    const all = [...document.querySelectorAll<HTMLElement>(selector)];
    const at = all.findIndex((one) => one.contains(document.activeElement));
    all[Math.max(at + by, 0)]?.focus();
  };
  useKeys({ j: move(1), k: move(-1) });
}

export function useTitle(title: string) {
  useEffect(() => void (document.title = `${title} · Perdure Studio`), [title]);
}
