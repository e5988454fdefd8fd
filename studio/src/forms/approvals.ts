// The conventional shapes in which agents ask about tool calls, and the answers that each takes.
import { isObject, textOf } from "../json";
import type { Json, JsonObject, Wait } from "../types";

export interface Approval {
  calls: { tool: string; args: Json; description?: string }[];
  /** Each of these makes an answer, and is absent if the question does not allow it. */
  approve?: () => Json;
  edit?: (argsOfEach: Json[]) => Json;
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

/** `perdure.agents`. */
function agentApproval(value: JsonObject): Approval {
  return {
    calls: [{ tool: textOf(value.tool), args: value.args ?? {} }],
    approve: () => true,
    edit: ([args]) => ({ args: args! }),
    refuse: (reason) => (reason ? { approved: false, reason } : false),
  };
}

/** `HumanInterrupt`, or a list of them. */
function humanInterrupts(items: JsonObject[], listed: boolean): Approval {
  const allows = (what: string) =>
    items.every(({ config }) => !isObject(config) || config[`allow_${what}`] !== false);
  const calls = items.map((item) => {
    const { action, args = {} } = item.action_request as JsonObject;
    return { tool: textOf(action), args, description: textOf(item.description) };
  });
  const each = (answer: (index: number) => Json) =>
    listed ? calls.map((_, n) => answer(n)) : answer(0);
  const approve = () => each(() => ({ type: "accept", args: null }));
  const edit = (edited: Json[]) =>
    each((n) => ({ type: "edit", args: { action: calls[n]!.tool, args: edited[n]! } }));
  const refuse = (reason: string) =>
    each(() =>
      allows("respond") && (reason || !allows("ignore"))
        ? { type: "response", args: reason }
        : { type: "ignore", args: null },
    );
  return {
    calls,
    approve: allows("accept") ? approve : undefined,
    edit: allows("edit") ? edit : undefined,
    refuse: allows("respond") || allows("ignore") ? refuse : undefined,
  };
}

/** LangChain's `HumanInTheLoopMiddleware`, which asks about a batch of calls or about each. */
function middleware(
  requests: JsonObject[],
  allows: (what: string) => boolean,
  wrap: (decisions: Json[]) => Json,
): Approval {
  const calls = requests.map(({ name, args = {}, description }) => ({
    tool: textOf(name),
    args,
    // The usual one goes on to repeat the call.
    description: textOf(description).split(`\n\nTool: ${name}\n`)[0],
  }));
  const each = (decide: (index: number) => Json) => wrap(calls.map((_, n) => decide(n)));
  const approve = () => each(() => ({ type: "approve" }));
  const edit = (edited: Json[]) =>
    each((n) => ({ type: "edit", edited_action: { name: calls[n]!.tool, args: edited[n]! } }));
  const refuse = (message: string) => each(() => ({ type: "reject", ...(message && { message }) }));
  return {
    calls,
    approve: allows("approve") ? approve : undefined,
    edit: allows("edit") ? edit : undefined,
    refuse: allows("reject") ? refuse : undefined,
  };
}
