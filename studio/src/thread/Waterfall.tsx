// A run's steps and recorded calls over time. A call opens to what it was sent and what it gave.
import { useState } from "preact/hooks";
import { studio } from "../api";
import { counted, duration, spent } from "../format";
import { useLoad } from "../load";
import { amended } from "../router";
import type { Json, RecordedCall, Span, Spans } from "../types";
import { Loading, Problem, Some } from "../ui/parts";
import { Value } from "../ui/Value";
import { Transcript } from "./Chat";
import { messagesOf } from "./messages";

const TONES: Record<string, string> = { step: "idle", model: "live", tool: "here", effect: "wait" };

interface Props {
  id: string;
  ns?: string;
  step: string;
  version: string;
  running: boolean;
}

export function Waterfall({ id, ns, step, version, running }: Props) {
  const every = () => (running ? 1000 : 0);
  const { data, error } = useLoad<Spans>(studio("waterfall", { id, ns, step }), { version, every });
  if (!data) return error ? <Problem error={error} /> : <Loading />;
  const { share, shortened } = scaleOf(data.spans);
  const notes = [
    shortened && "Pauses are drawn short.",
    data.cut && "This run has more steps than are drawn.",
    !data.recorded && "Its calls were not recorded: compile with record=True, or pass --record.",
  ];
  return (
    <>
      <div class="waterfall">
        <Some
          of={data.spans}
          atOnce={200}
          show={(span) => (
            <Row
              key={[span.ns, span.step, span.checkpoint, span.number].join()}
              {...{ id, span, share }}
              selected={span.step === step}
            />
          )}
        />
      </div>
      <p class="muted">{notes.filter(Boolean).join(" ")}</p>
    </>
  );
}

/** Maps a moment to its share of the width. An hour's wait must leave room for a second's work. */
function scaleOf(spans: Span[]) {
  const edges = [...new Set(spans.flatMap(({ at, seconds }) => [at, at + seconds]))];
  edges.sort((a, b) => a - b);
  const pauses = spans.filter((span) => span.kind === "step" && span.paused);
  const calls = spans.filter((span) => span.kind !== "step");
  const pieces = edges.slice(1).map((end, n) => {
    const covers = ({ at, seconds }: Span) => at <= edges[n]! && end <= at + seconds;
    const isIdle = !spans.some(covers) || (pauses.some(covers) && !calls.some(covers));
    return { end, seconds: end - edges[n]!, isIdle };
  });
  const busy = pieces.reduce((sum, piece) => sum + (piece.isIdle ? 0 : piece.seconds), 0);
  const longest = Math.max(busy / 10, 0.01);
  const reached = new Map([[edges[0], 0]]);
  let total = 0;
  for (const { end, seconds, isIdle } of pieces) {
    reached.set(end, (total += isIdle ? Math.min(seconds, longest) : seconds));
  }
  return {
    share: (moment: number) => reached.get(moment)! / (total || 1),
    shortened: pieces.some((piece) => piece.isIdle && piece.seconds > longest),
  };
}

function Row(props: { id: string; span: Span; share: (at: number) => number; selected: boolean }) {
  const { id, span, share, selected } = props;
  const { kind, ns, at, seconds, usage } = span;
  const [open, setOpen] = useState(false);
  const [from, to] = [share(at), share(at + seconds)];
  const cells = (
    <>
      <span class="name" style={{ paddingLeft: `${Math.min(span.depth, 6) * 12}px` }}>
        {span.nodes ? (
          counted(span.nodes)
        ) : (
          <>
            <small>{kind}</small> {span.name}
          </>
        )}{" "}
        {usage && !span.nodes && <small>{spent(usage)}</small>}
        {span.failed && <span class="tag bad">failed</span>}
        {span.paused && <span class="tag wait">paused</span>}
      </span>
      <span class={`track ${span.failed ? "bad" : (TONES[kind] ?? "ok")}`}>
        <i style={{ left: `${from * 100}%`, width: `${(to - from) * 100}%` }} />
      </span>
      <small class="took">{duration(seconds)}</small>
    </>
  );
  if (span.step) {
    return (
      <a class="span" href={amended({ ns, step: span.step, tab: "step" })} aria-current={selected}>
        {cells}
      </a>
    );
  }
  const url = studio("call", { id, ns, checkpoint: span.checkpoint, number: span.number });
  return (
    <details onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary class="span">{cells}</summary>
      {open && <CallDetails url={url} />}
    </details>
  );
}

function CallDetails({ url }: { url: string }) {
  const { data, error } = useLoad<RecordedCall>(url);
  const [raw, setRaw] = useState(false);
  if (!data) return error ? <Problem error={error} /> : <Loading />;
  const { messages, tools = [], parameters = {}, reply, request = null, result = null } = data;
  const transcript = (items: Json[]) =>
    raw ? <Value value={items} depth={2} /> : <Transcript messages={items.flatMap(messagesOf)} />;
  return (
    <div class="body recorded">
      {messages ? (
        <>
          <h3>
            Sent, in {data.node}{" "}
            <button class="link" onClick={() => setRaw(!raw)}>
              {raw ? "Show as a chat" : "Show as data"}
            </button>
          </h3>
          {transcript(messages)}
          <Value value={{ tools, parameters }} depth={0} />
          {reply && <h3>Reply</h3>}
          {reply && transcript([reply])}
        </>
      ) : (
        <Value value={data.error ? { request } : { request, result }} />
      )}
      <Problem error={data.error ? `${data.error.type}: ${data.error.message}` : undefined} />
    </div>
  );
}
