// Small pieces that every screen uses.
import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import type { Refusal } from "../api";
import { number, plural, relative } from "../format";
import { amended } from "../router";
import { standingOf } from "../standing";
import type { Failure, Page, Thread } from "../types";

export interface Parent {
  children?: ComponentChildren;
}

export function Status({ thread }: { thread: Thread }) {
  const [word, tone] = standingOf(thread);
  return <span class={`status ${tone} ${thread.stuck ? "loud" : ""}`}>{word}</span>;
}

export function Time({ at }: { at: string }) {
  const [, redraw] = useState({});
  useEffect(() => {
    const timer = setInterval(() => redraw({}), 5000);
    return () => clearInterval(timer);
  }, []);
  return (
    <time dateTime={at} title={new Date(at).toLocaleString()}>
      {relative(at)}
    </time>
  );
}

export function Empty({ title, children }: Parent & { title: string }) {
  return (
    <div class="empty">
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export function Problem({ error }: { error?: Refusal | string }) {
  if (!error) return null;
  return (
    <p class="notice bad" role="alert">
      {typeof error === "string" ? error : error.message}
    </p>
  );
}

export const Loading = () => <p class="loading">Loading…</p>;

const OWN_FRAMES = /^  File ".*[\\/]perdure[\\/]_\w+[\\/].*\n(    .*\n)*/gm;

export function Traceback({ failure, open }: { failure: Failure; open?: boolean }) {
  const [whole, setWhole] = useState(false);
  if (!failure.traceback) return <p class="notice bad">{failure.summary}</p>;
  const own = failure.traceback.match(OWN_FRAMES)?.length;
  // The end of a traceback says most.
  const toEnd = (pre: HTMLElement | null) => pre?.scrollTo(0, pre.scrollHeight);
  return (
    <details
      class="notice bad"
      open={open}
      onToggle={(e) => toEnd(e.currentTarget.querySelector("pre"))}
    >
      <summary>{failure.summary}</summary>
      <pre tabIndex={0}>
        {whole ? failure.traceback : failure.traceback.replace(OWN_FRAMES, "")}
      </pre>
      {own && !whole && (
        <button class="link more" onClick={() => setWhole(true)}>
          Show {plural(own, "frame")} of Perdure
        </button>
      )}
    </details>
  );
}

/** Text of any length: the start of it, and the rest on request. */
export function Long({ text, room = 2000 }: { text: string; room?: number }) {
  const [whole, setWhole] = useState(false);
  if (whole || text.length <= room) return <>{text}</>;
  return (
    <>
      {text.slice(0, room)}…{" "}
      <button type="button" class="link" onClick={() => setWhole(true)}>
        Show all {number(text.length)} characters
      </button>
    </>
  );
}

/** A list of any length, a part at a time. */
export function Some<T>(props: { of: T[]; show: (item: T) => ComponentChildren; atOnce?: number }) {
  const { of, show, atOnce = 100 } = props;
  const [count, setCount] = useState(atOnce);
  return (
    <>
      {of.slice(0, count).map(show)}
      {of.length > count && (
        <button type="button" class="link more" onClick={() => setCount(count * 3)}>
          Show more ({number(of.length - count)} left)
        </button>
      )}
    </>
  );
}

/** The server pages in one direction, so the tab remembers which page led to which. */
export function Pager({ page, after }: { page: Page<unknown>; after?: string }) {
  if (!after && !page.after) return null;
  const older = page.after?.join(" ");
  const newer = after ? sessionStorage.getItem(`perdure.before ${after}`) : null;
  const remember = () => sessionStorage.setItem(`perdure.before ${older}`, after ?? "");
  const link = (label: string, after: string, onClick?: () => void) => (
    <a key={label} class="button" href={amended({ after })} onClick={onClick}>
      {label}
    </a>
  );
  return (
    <nav class="pager" aria-label="Pages">
      {after && link("Newest", "")}
      {newer !== null && link("Newer", newer)}
      {older && link("Older", older, remember)}
    </nav>
  );
}

export function Dialog(props: Parent & { title: string; onClose: () => void; wide?: boolean }) {
  const dialog = useRef<HTMLDialogElement>(null);
  useEffect(() => {
    const opener = document.activeElement as HTMLElement | null;
    dialog.current!.showModal();
    return () => opener?.focus();
  }, []);
  return (
    <dialog
      ref={dialog}
      class={props.wide ? "wide" : ""}
      aria-label={props.title}
      onClose={props.onClose}
    >
      <h2>{props.title}</h2>
      {props.children}
      <button class="quiet close" aria-label="Close" onClick={props.onClose}>
        ×
      </button>
    </dialog>
  );
}
