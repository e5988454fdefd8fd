import { useRef, useState } from "preact/hooks";
import * as actions from "../actions";
import type { Asked, Json } from "../types";

export interface Open {
  key: string;
  asked: Asked;
  reply: (answer: Json) => Promise<void>;
  /** What went wrong after it was answered, if it is no longer asked. */
  failure?: string;
}

type Fate = "tried" | "taken" | Error;

const keyOf = ({ id, thread }: Asked) => `${id} ${thread.thread_id}`;

/**
 * The questions to show. While a run tries an answer, the server lists neither that question nor,
 * in the inbox, the thread's others. They stay, so that their forms keep what was typed.
 */
export function useAnswering(listed: Asked[]): Open[] {
  const fates = useRef(new Map<string, Fate>()).current;
  const shown = useRef<Asked[]>([]);
  const [, redraw] = useState({});

  const keys = new Set(listed.map(keyOf));
  for (const key of keys) if (fates.get(key) !== "tried") fates.delete(key);
  const tried = shown.current.filter((asked) => fates.get(keyOf(asked)) === "tried");
  const stays = (asked: Asked) => {
    const fate = fates.get(keyOf(asked));
    if (keys.has(keyOf(asked)) || fate === "taken") return false;
    return !!fate || tried.some(({ thread }) => thread.thread_id === asked.thread.thread_id);
  };
  shown.current = [...listed, ...shown.current.filter(stays)].sort(urgentFirst);

  return shown.current.map((asked) => {
    const key = keyOf(asked);
    const reply = async (answer: Json) => {
      fates.set(key, "tried");
      try {
        await actions.answer(asked, answer);
        fates.set(key, "taken");
      } catch (error) {
        fates.set(key, error as Error);
        throw error;
      } finally {
        redraw({});
      }
    };
    const fate = fates.get(key);
    return { key, asked, reply, failure: fate instanceof Error ? fate.message : undefined };
  });
}

/** Among those without a deadline the oldest come first, so that a new one moves no button. */
function urgentFirst(a: Asked, b: Asked): number {
  const rank = ({ until, over, since, id }: Asked) =>
    `${until && !over ? `0${until}` : `1${since}`} ${id}`;
  return rank(a).localeCompare(rank(b), "en");
}
