// The main flows through the npm client. The server's URL is the first argument.
import assert from "node:assert/strict";
import { Client } from "@langchain/langgraph-sdk";

const client = new Client({ apiUrl: process.argv[2], apiKey: null });
const { assistants, threads, runs, store, crons } = client;
const all = async (stream) => {
  const parts = [];
  for await (const part of stream) parts.push(part);
  return parts;
};

const assistant = await assistants.create({ graphId: "steps", context: { tone: "warm" } });
assert.equal((await assistants.update(assistant.assistant_id, { name: "JS" })).version, 2);
assert.equal((await assistants.getGraph("nested", { xray: true })).nodes.length, 4);

const chat = (await threads.create({ metadata: { from: "js" } })).thread_id;
let made;
const parts = await all(
  runs.stream(chat, "chat", {
    input: { messages: [{ type: "human", content: "hi" }] },
    streamMode: ["messages-tuple", "values"],
    streamResumable: true,
    onRunCreated: (run) => (made = run),
  }),
);
const tokens = parts.filter((part) => part.event === "messages").map((part) => part.data[0].content);
assert.equal(tokens.join(""), "Hello there, friend");
const rest = await all(runs.joinStream(chat, made.run_id, { lastEventId: parts[2].id }));
assert.deepEqual(rest, parts.slice(3));
const values = await all(runs.joinStream(chat, made.run_id, { streamMode: ["values"] }));
assert.equal(values.filter((part) => part.event === "values").length, 2);
assert.equal((await threads.search({ metadata: { from: "js" }, limit: 1 }))[0].thread_id, chat);

const id = (await threads.create()).thread_id;
const input = { do: { ask: ["Sure?"], tell: [] } };
const paused = await runs.wait(id, assistant.assistant_id, { input });
assert.equal(paused.__interrupt__[0].value, "Sure?");
const { checkpoint } = await threads.getState(id);
const answer = { input: null, command: { resume: "yes" }, checkpoint };
const done = await runs.wait(id, assistant.assistant_id, answer);
assert.deepEqual([done.log[1], done.log[2].tone], ["yes", "warm"]);

const edited = await threads.updateState(id, { values: { log: ["edit"] }, asNode: "act" });
const [newest] = await threads.getHistory(id, { limit: 1 });
assert.equal(newest.checkpoint.checkpoint_id, edited.configurable.checkpoint_id);
assert.equal((await threads.getHistory(id, { before: edited }))[0].values.log.length, 3);

const later = await runs.create(id, "steps", { input: {}, afterSeconds: 3600 });
await runs.cancel(id, later.run_id, true);
assert.equal((await runs.get(id, later.run_id)).status, "interrupted");
await assert.rejects(runs.wait(null, "steps", { input: { do: { fail: "no" } } }), /ValueError: no/);

await store.putItem(["js", id], "key", { n: 1 });
assert.deepEqual((await store.getItem(["js", id], "key")).value, { n: 1 });
assert.equal((await store.searchItems(["js", id])).items.length, 1);
await store.deleteItem(["js", id], "key");
assert.equal(await store.getItem(["js", id], "key"), null);

const cron = await crons.createForThread(id, "steps", { schedule: "0 0 1 1 *", input: {} });
assert.equal((await crons.search({ threadId: id }))[0].cron_id, cron.cron_id);
await threads.delete(id);
assert.equal(await crons.count({ threadId: id }), 0);
console.log("done");
