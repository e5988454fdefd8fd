import { createContext } from "preact";
import { useContext, useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import type { About } from "./types";

export const AboutContext = createContext<About>(null!);
export const useAbout = () => useContext(AboutContext);

export function useEvent<E extends Event>(name: string, handler: (event: E) => void) {
  const latest = useRef(handler);
  latest.current = handler;
  useLayoutEffect(() => {
    const listener = (event: Event) => latest.current(event as E);
    addEventListener(name, listener);
    return () => removeEventListener(name, listener);
  }, [name]);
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
    const typing = (event.target as Element).closest("input, textarea, select");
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

const scrolled = new Map<string, number>();

/** Props for a box that is scrolled as it was when it last showed `what`, once that is `ready`. */
export function useScrollMemory(what: string, ready?: boolean) {
  const ref = useRef<HTMLElement>(null);
  useLayoutEffect(() => {
    if (ready) ref.current!.scrollTop = scrolled.get(what) ?? 0;
  }, [what, ready]);
  return { ref, onScroll: () => ready && ref.current && scrolled.set(what, ref.current.scrollTop) };
}

/** A choice that this browser keeps. */
export function useSetting(name: string) {
  const [value, setValue] = useState(localStorage.getItem(`perdure.${name}`));
  const choose = (next: string | null) => {
    if (next === null) localStorage.removeItem(`perdure.${name}`);
    else localStorage.setItem(`perdure.${name}`, next);
    setValue(next);
  };
  return [value, choose] as const;
}
