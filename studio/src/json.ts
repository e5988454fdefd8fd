import type { Json, JsonObject } from "./types";

// Python's integers outgrow a double. Where the browser can, they keep their digits.
const exact = JSON as JSON & {
  rawJSON?: (text: string) => Json;
  isRawJSON?: (value: unknown) => boolean;
};

export function parse(text: string): Json {
  if (!exact.rawJSON || !/[\s:,[]-?\d{16}|^-?\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, context?: { source?: string }) =>
    /^-?\d{16,}$/.test(context?.source ?? "") && !Number.isSafeInteger(value)
      ? exact.rawJSON!(context!.source!)
      : value,
  );
}

export function isObject(value: unknown): value is JsonObject {
  return typeof value === "object" && !!value && !Array.isArray(value) && !exact.isRawJSON?.(value);
}

export const pretty = (value: unknown) => JSON.stringify(value, null, 2);

/** A value in a line of at most `room` characters, without walking all of a large one. */
export function glance(value: Json | undefined, room = 120): string {
  const whole = Array.isArray(value) ? value : isObject(value) ? fieldsOf(value) : null;
  if (!whole)
    return clip(JSON.stringify(typeof value === "string" ? clip(value, room) : value), room);
  let text = "";
  for (const item of whole) {
    if (text.length >= room) break;
    const [key, inner] = Array.isArray(value) ? [null, item] : (item as [string, Json]);
    text += `${text && ", "}${key === null ? "" : `${key}: `}`;
    text += glance(inner as Json, Math.max(room - text.length, 0));
  }
  return clip(Array.isArray(value) ? `[${text}]` : `{${text}}`, room);
}

export const clip = (text = "", room: number) =>
  text.length > room ? `${text.slice(0, room)}…` : text;

/** An object's fields, without the name of the class that it was stored from. */
export const fieldsOf = (value: JsonObject) =>
  Object.entries(value).filter(([key]) => key !== "__type__");

export const classOf = (value: Json | undefined) =>
  isObject(value) && typeof value.__type__ === "string" ? value.__type__.split(/[.:]/).at(-1) : "";
