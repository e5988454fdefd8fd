// The conventional shapes in which agents ask about tool calls, and the answers that each takes.
import { isObject } from "../json";
import type { Json, JsonObject, Wait } from "../types";

export interface Approval {
  calls: { tool: string; args: Json; description?: string }[];
  /** With the arguments of each call, if they were edited. */
  approve?: (edited?: Json[]) => Json;
  editable: boolean;
  refuse?: (reason: string) => Json;
}

export function approvalIn({ value, response_schema }: Wait): Approval | undefined {
  const items = Array.isArray(value) ? value : [value];
  if (!items.length || !items.every(isObject)) return undefined;
  if (items.every((item) => isObject(item.action_request))) {
    return humanInterrupts(items, Array.isArray(value));
  }
  if (!isObject(value)) return undefined;
  if (value.kind === "approval" && typeof value.tool === "string") return agentApproval(value);
  if (value.type === "tool_approval") {
    const allows = (what: string) => JSON.stringify(response_schema).includes(`"const":"${what}"`);
    return middleware([value], allows, ([decision]) => decision!);
  }
  const { action_requests: requests, review_configs: configs } = value;
  if (!Array.isArray(requests) || !requests.every(isObject) || !Array.isArray(configs))
    return undefined;
  const allows = (what: string) =>
    configs.every((one) => isObject(one) && [one.allowed_decisions].flat().includes(what));
  return middleware(requests, allows, (decisions) => ({ decisions }));
}

const text = (value: Json | undefined) => (typeof value === "string" ? value : "");

/** `perdure.agents`. */
function agentApproval(value: JsonObject): Approval {
  return {
    calls: [{ tool: text(value.tool), args: value.args ?? {} }],
    editable: true,
    approve: (edited) => (edited ? { args: edited[0]! } : true),
    refuse: (reason) => (reason ? { approved: false, reason } : false),
  };
}

/** `HumanInterrupt`, or a list of them. */
function humanInterrupts(items: JsonObject[], listed: boolean): Approval {
  const allows = (what: string) =>
    items.every(({ config }) => !isObject(config) || config[`allow_${what}`] !== false);
  const calls = items.map((item) => {
    const { action, args = {} } = item.action_request as JsonObject;
    return { tool: text(action), args, description: text(item.description) };
  });
  const each = (answer: (index: number) => Json) =>
    listed ? calls.map((_, n) => answer(n)) : answer(0);
  const approve = (edited?: Json[]) =>
    each((n) =>
      edited
        ? { type: "edit", args: { action: calls[n]!.tool, args: edited[n]! } }
        : { type: "accept", args: null },
    );
  const refuse = (reason: string) =>
    each(() =>
      allows("respond") && (reason || !allows("ignore"))
        ? { type: "response", args: reason }
        : { type: "ignore", args: null },
    );
  return {
    calls,
    editable: allows("edit"),
    approve: allows("accept") || allows("edit") ? approve : undefined,
    refuse: allows("respond") || allows("ignore") ? refuse : undefined,
  };
}

/** LangChain's `HumanInTheLoopMiddleware`, which asks about a batch of calls or about each. */
function middleware(
  requests: JsonObject[],
  allows: (what: string) => boolean,
  wrap: (decisions: Json[]) => Json,
): Approval {
  const calls = requests.map(({ name, args = {} }) => ({ tool: text(name), args }));
  const approve = (edited?: Json[]) =>
    wrap(
      calls.map(({ tool }, n): Json =>
        edited
          ? { type: "edit", edited_action: { name: tool, args: edited[n]! } }
          : { type: "approve" },
      ),
    );
  const refuse = (message: string) =>
    wrap(calls.map((): Json => (message ? { type: "reject", message } : { type: "reject" })));
  return {
    calls,
    editable: allows("edit"),
    approve: allows("approve") || allows("edit") ? approve : undefined,
    refuse: allows("reject") ? refuse : undefined,
  };
}
