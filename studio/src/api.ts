// Every request that Studio makes. All addresses are relative to the page.
import { parse } from "./json";

const KEY = "perdure.key";
const PATIENCE = 60_000; // milliseconds for one reading

/** Its status is 0 if the server gave none. */
export class Refusal extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }

  get mayPass() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

/** The key lasts as long as the tab, and is never put in an address. */
export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value: string) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export type Query = Record<string, string | number | null | undefined>;

export function withQuery(path: string, query: Query = {}): string {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  const text = new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString();
  return text ? `${path}?${text}` : path;
}

export const studio = (name: string, query?: Query) => withQuery(`studio/api/${name}`, query);

/** A path whose interpolated parts are ids, which may hold any character. */
export function path(parts: TemplateStringsArray, ...ids: string[]): string {
  // A browser resolves these however they are escaped, and the request would go to another route.
  const dots = ids.find((id) => id === "." || id === "..");
  if (dots) throw new Error(`No address can hold the id "${dots}". Use the perdure command.`);
  return String.raw(parts, ...ids.map(encodeURIComponent));
}

async function request(url: string, init: RequestInit): Promise<Response> {
  const secret = key.get();
  const credentials = secret && { "x-api-key": secret, authorization: `Bearer ${secret}` };
  const response = await fetch(url, {
    ...init,
    cache: "no-store",
    headers: { ...credentials, ...init.headers },
  }).catch(() => {
    throw new Refusal(0, "The server does not answer. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const { detail } = await response.json().catch(() => ({}));
  const said = typeof detail === "string" ? detail : `The server answered ${response.status}.`;
  throw new Refusal(response.status, said);
}

export async function getText(url: string): Promise<string> {
  return (await request(url, { signal: AbortSignal.timeout(PATIENCE) })).text();
}

export async function get<T>(url: string): Promise<T> {
  return parse(await getText(url)) as T;
}

export async function post<T>(url: string, body: unknown = {}, signal?: AbortSignal): Promise<T> {
  const headers = { "content-type": "application/json" };
  const response = await request(url, {
    method: "POST",
    headers,
    signal,
    body: JSON.stringify(body),
  });
  return parse((await response.text()) || "null") as T;
}

/** Server-sent events, from the first. EventSource cannot send a key. */
export async function* events(url: string, signal: AbortSignal) {
  const response = await request(url, { signal, headers: { "last-event-id": "-1" } });
  const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const blocks = (unread + chunk.value).split(/\r?\n\r?\n/);
    unread = blocks.pop()!;
    for (const block of blocks) {
      const lines = block.split(/\r?\n/);
      const field = (name: string) =>
        lines.filter((line) => line.startsWith(name)).map((line) => line.slice(name.length).trim());
      const [name] = field("event:");
      if (name) yield { name, data: parse(field("data:").join("\n") || "null") };
    }
  }
}
