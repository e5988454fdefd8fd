// Every request that Studio makes. All addresses are relative to the page.
import { parse } from "./json";

const KEY = "perdure.key";

export class Refusal extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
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

/** A path whose interpolated parts may be any text. */
export const path = (parts: TemplateStringsArray, ...values: string[]) =>
  String.raw(parts, ...values.map(encodeURIComponent));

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

export async function getText(url: string, signal?: AbortSignal): Promise<string> {
  return (await request(url, { signal })).text();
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
