// The dialogs that make a test of a thread: save a turn as a case, and replay it on today's code.
import { useState } from "preact/hooks";
import { post, studio } from "../api";
import { useLoad } from "../load";
import type { JsonObject, Thread } from "../types";
import { Dialog, Loading, Problem } from "../ui/parts";
import { Form, JsonBox, Labelled } from "./Form";
import { jsonIn } from "./schema";

interface Props {
  thread: Thread;
  onClose: () => void;
}

type Case = JsonObject & { metadata: { turn: number } };

export function SaveCase({ thread: { thread_id: id }, onClose }: Props) {
  const [turn, setTurn] = useState<string>();
  const last = useLoad<Case>(studio("case", { id }));
  const chosen = useLoad<Case>(turn ? studio("case", { id, turn }) : null);
  const { data, error, fresh } = turn ? chosen : last;
  const turns = (last.data?.metadata.turn ?? 0) + 1;
  const save = (form: FormData) => {
    download(`${id}.jsonl`, `${JSON.stringify(jsonIn("The case", form, "case"))}\n`);
    onClose();
  };
  return (
    <Dialog title="Save as test case" onClose={onClose}>
      <p class="muted">
        Correct its outputs to what should have come, and add the line to the cases of perdure eval.
      </p>
      {turns > 1 && (
        <Labelled label="Turn">
          <select
            value={turn ?? turns - 1}
            onChange={(event) => setTurn(event.currentTarget.value)}
          >
            {Array.from({ length: turns }, (_, n) => (
              <option value={n}>{n + 1}</option>
            ))}
          </select>
        </Labelled>
      )}
      <Problem error={error} />
      {data && fresh ? (
        <Form key={turn} onSubmit={save} buttons={<button class="primary">Download</button>}>
          <Labelled label="The case" hint="JSON">
            <JsonBox name="case" value={data} required />
          </Labelled>
        </Form>
      ) : (
        !error && <Loading />
      )}
    </Dialog>
  );
}

function download(name: string, text: string) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const SIGNS: Record<string, string> = { "-": "bad", "+": "ok" };

export function Replay({ thread, onClose }: Props) {
  const [result, setResult] = useState<{ divergence: string | null }>();
  const replay = async () => {
    setResult(undefined);
    setResult(await post(studio("replay", { id: thread.thread_id })));
  };
  const [where, ...diff] = result?.divergence?.split("\n") ?? [];
  return (
    <Dialog title="Replay on this code" wide onClose={onClose}>
      <p class="muted">
        This runs the thread's inputs through the graph that is served now, in memory. No model,
        tool or effect is called, and nothing is stored. A node's own I/O outside an effect still
        runs.
      </p>
      <Form onSubmit={replay} buttons={<button class="primary">Replay</button>}>
        {result && (
          <p class={`notice ${where ? "bad" : "ok"}`} role="status">
            {where ?? "No divergence: this code does what the record says."}
          </p>
        )}
        {where && (
          <pre
            class="diff"
            aria-label="Lines of the record begin with -, and those of this code with +"
          >
            {diff.map((line) => (
              <div class={SIGNS[line[0]!]}>{line}</div>
            ))}
          </pre>
        )}
      </Form>
    </Dialog>
  );
}
