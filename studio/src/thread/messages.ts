// Finds a conversation in a state, whether it is of LangChain's messages or of plain dicts.
import { isObject, parse, textOf } from "../json";
import type { Json, JsonObject } from "../types";

export interface Call {
  id: string;
  name: string;
  args: Json;
}

export interface Message {
  id: string;
  role: string;
  name: string;
  text: string;
  /** Content that is no text, such as an image. It is shown as data, and never fetched. */
  blocks: Json[];
  calls: Call[];
  /** The id of the call whose result this is. */
  answers: string;
  failed: boolean;
  partial: boolean;
}

const ROLES = new Map([
  ["human", "user"],
  ["ai", "assistant"],
  ["AIMessageChunk", "assistant"],
  ["tool", "tool"],
  ["system", "system"],
]);

const isText = (part: Json) => typeof part === "string" || (isObject(part) && part.type === "text");

export const isChunk = (given: Json) => isObject(given) && given.type === "AIMessageChunk";

export function messageOf(given: Json): Message | undefined {
  if (!isObject(given) || !("content" in given)) return undefined;
  const role = textOf(given.role) || ROLES.get(textOf(given.type));
  if (!role) return undefined;
  const parts = Array.isArray(given.content) ? given.content : [given.content ?? ""];
  const texts = parts.filter(isText).map((part) => textOf(isObject(part) ? part.text : part));
  const calls = Array.isArray(given.tool_calls) ? given.tool_calls.filter(isObject) : [];
  return {
    id: textOf(given.id),
    role,
    name: textOf(given.name),
    text: texts.join(""),
    blocks: parts.filter((part) => !isText(part) && !(isObject(part) && part.type === "tool_use")),
    calls: calls.map(callOf).filter((call) => call.name),
    answers: textOf(given.tool_call_id),
    failed: given.status === "error",
    partial: isChunk(given) && given.chunk_position !== "last",
  };
}

/** LangChain's, or OpenAI's with its arguments in a string. */
function callOf(call: JsonObject): Call {
  const { name, args, arguments: written } = isObject(call.function) ? call.function : call;
  return { id: textOf(call.id), name: textOf(name), args: args ?? dataIn(textOf(written) || "{}") };
}

/** Tools often answer with JSON in a string. */
export function dataIn(written: string): Json {
  try {
    return /^\s*[[{]/.test(written) ? parse(written) : written;
  } catch {
    return written;
  }
}

export function conversationIn(values: Json | undefined): Message[] {
  const lists = isObject(values) ? [values.messages, ...Object.values(values)] : [values];
  const found = lists.find((list) => Array.isArray(list) && messageOf(list.at(-1) ?? null));
  return Array.isArray(found) ? found.flatMap((one) => messageOf(one) ?? []) : [];
}
