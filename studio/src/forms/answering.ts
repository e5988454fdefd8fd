import { useEffect, useRef, useState } from "preact/hooks";
import * as actions from "../actions";
import { refresh, useLoad } from "../load";
import type { Asked, Fate, Json, Verdict } from "../types";
import { toast } from "../ui/Toasts";

/** Why a card stays though its question is not listed: it is in use, or its answer is tried. */
type Hold = "used" | "tried";

export interface Open {
  key: string;
  asked: Asked;
  listed: boolean;
  held?: Hold;
  hold: (why?: Hold) => void;
}

const keyOf = ({ id, thread }: Asked) => `${id} ${thread.thread_id}`;

/**
 * The questions to show. While a run tries an answer, the server lists neither that question nor,
 * in the inbox, the thread's others. They stay, and so does any that something was typed into.
 */
export function useAnswering(listed: Asked[]): Open[] {
  const holds = useRef(new Map<string, Hold | undefined>()).current;
  const shown = useRef<Asked[]>([]);
  const [, redraw] = useState({});

  const keys = new Set(listed.map(keyOf));
  const tried = shown.current.filter((asked) => holds.get(keyOf(asked)) === "tried");
  const stays = (asked: Asked) =>
    !keys.has(keyOf(asked)) &&
    (holds.get(keyOf(asked)) ||
      tried.some(({ thread }) => thread.thread_id === asked.thread.thread_id));
  shown.current = [...listed, ...shown.current.filter(stays)].sort(urgentFirst);

  return shown.current.map((asked) => {
    const key = keyOf(asked);
    const hold = (why?: Hold) => {
      holds.set(key, why);
      if (!why) shown.current = shown.current.filter((one) => keyOf(one) !== key);
      redraw({});
    };
    return { key, asked, listed: keys.has(key), held: holds.get(key), hold };
  });
}

/** Among those without a deadline the oldest come first, so that a new one moves no button. */
function urgentFirst(a: Asked, b: Asked): number {
  const rank = ({ until, over, since, id }: Asked) =>
    `${until && !over ? `0${until}` : `1${since}`} ${id}`;
  return rank(a).localeCompare(rank(b), "en");
}

/** How to answer one question. `closed` tells what became of it, if it takes no answer any more. */
export function useReply({ asked, listed, held, hold }: Open, subject: string) {
  const [refused, setRefused] = useState(false); // the list may be older than that
  const url = (listed && !refused) || held === "tried" ? null : actions.questionUrl(asked);
  const { data } = useLoad<Fate>(url, { every: (fate) => (fate?.open === false ? 0 : 2000) });
  const [accepted, setAccepted] = useState(false);
  const mounted = useRef(true);
  useEffect(() => () => void (mounted.current = false), []);
  const tell = (tone: "ok" | "bad", what: string) =>
    toast({
      tone,
      text: `Your answer to “${subject}” ${what}`,
      thread: asked.thread.guest ? undefined : asked.thread.thread_id,
    });

  /** The card goes if `action` succeeds, and otherwise keeps its form. */
  const attempt = async (action: () => Promise<unknown>) => {
    hold("tried");
    try {
      await action().finally(refresh);
      hold();
    } catch (error) {
      hold("used");
      setRefused(true);
      if (!mounted.current) tell("bad", `was not taken: ${(error as Error).message}`);
      throw error;
    } finally {
      setAccepted(false);
    }
  };

  const report = ({ error, cancelled }: Verdict) => {
    if (error) tell("bad", `was taken, but the run then failed: ${error.message || error.error}`);
    else if (cancelled) tell("bad", "was taken, but the run was then cancelled.");
  };

  const send = async (value: Json) => {
    const verdicts = actions.answer(asked, value);
    let verdict: Verdict;
    do {
      verdict = (await verdicts.next()).value;
      setAccepted(true);
    } while (!verdict.over && !(verdict.moved && verdict.answer));
    const { error, cancelled, open, over } = verdict;
    if (
      open ||
      ((error || cancelled) && !verdict.answer) ||
      error?.error === "UnknownInterruptError"
    ) {
      const why = cancelled ? "The run was cancelled." : "The thread did not take it.";
      throw new Error(error ? error.message || error.error : why);
    }
    if (!error && !cancelled) tell("ok", "was taken.");
    if (over) report(verdict);
    else void lastOf(verdicts).then(report, () => {}); // the thread may be deleted meanwhile
  };

  const reply = (value: Json) => attempt(() => send(value));
  return { reply, attempt, accepted, closed: url && data && !data.open ? data : undefined };
}

async function lastOf<T>(items: AsyncIterable<T>): Promise<T> {
  let last: T;
  for await (last of items);
  return last!;
}
