// The address is the state: #/threads?status=paused, #/threads/ID?ns=...&step=...&tab=..., #/inbox.
import { useState } from "preact/hooks";
import { type Query, withQuery } from "./api";
import { useEvent } from "./hooks";

export interface Route {
  screen: string;
  id?: string;
  query: Record<string, string | undefined>;
}

function current(): Route {
  const [, screen, id, search] = /^#?\/?([^/?]*)(?:\/([^?]+))?\/?\??(.*)$/s.exec(location.hash)!;
  const query = Object.fromEntries(new URLSearchParams(search));
  try {
    return { screen: screen || "threads", id: id && decodeURIComponent(id), query };
  } catch {
    return { screen: "malformed", query };
  }
}

export function useRoute(): Route {
  const [route, setRoute] = useState(current);
  useEvent("hashchange", () => setRoute(current()));
  return route;
}

export const threadLink = (id: string, query?: Query) =>
  withQuery(`#/threads/${encodeURIComponent(id)}`, query);

/** The present address, with some of its query changed. */
export const amended = (changes: Query) =>
  withQuery(location.hash.split("?")[0] || "#/threads", { ...current().query, ...changes });

export function go(link: string) {
  location.assign(link);
  announce();
}

/** Without an entry in the browser's history. */
export function amend(changes: Query) {
  location.replace(amended(changes));
  announce();
}

/** The browser's own event may come after the next key, which would act on the old address. */
const announce = () => dispatchEvent(new Event("hashchange"));
