import { graphOf, shortId } from "./format";
import { useAnswering } from "./forms/answering";
import { Question } from "./forms/Question";
import { useListKeys, useScrollMemory, useTitle } from "./hooks";
import type { Loaded } from "./load";
import { threadLink } from "./router";
import type { Asked, Page } from "./types";
import { Empty, Loading, Pager, Problem, Time } from "./ui/parts";

export function Inbox({ inbox, after }: { inbox: Loaded<Page<Asked>>; after?: string }) {
  const { data, error } = inbox;
  const questions = useAnswering(data?.items ?? []);
  useTitle("Inbox");
  useListKeys(".question");
  return (
    <main class="screen narrow" {...useScrollMemory(`inbox ${after}`, inbox.fresh)}>
      <h1 class="unseen">Inbox</h1>
      <Problem error={error} />
      {!data && !error && <Loading />}
      {questions.map((open) => (
        <Question key={open.key} open={open}>
          <Origin asked={open.asked} />
        </Question>
      ))}
      {data && !questions.length && (
        <Empty
          title={data.after ? "No question among these threads" : "Nothing is waiting for you"}
        >
          <p>Questions from interrupt(), unknown outcomes and spent budgets appear here.</p>
        </Empty>
      )}
      {data && <Pager page={data} after={after} />}
    </main>
  );
}

function Origin({ asked: { thread, since } }: { asked: Asked }) {
  return (
    <p class="facts">
      {!thread.guest && (
        <a class="id" href={threadLink(thread.thread_id)}>
          {shortId(thread.thread_id)}
        </a>
      )}
      <span>{graphOf(thread)}</span>
      {thread.owner && <span>{thread.owner}</span>}
      {since && (
        <span>
          asked <Time at={since} />
        </span>
      )}
    </p>
  );
}
