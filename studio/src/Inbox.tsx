import { shortId } from "./format";
import { Question, useOpen } from "./forms/Question";
import { type Loaded, useListKeys, useTitle } from "./hooks";
import { threadLink } from "./router";
import type { Asker, Page, Wait } from "./types";
import { Empty, Loading, Pager, Problem, Time } from "./ui/parts";

export type Questions = Page<Wait & { thread: Asker }>;

export function Inbox({
  inbox: { data, error },
  paged,
}: {
  inbox: Loaded<Questions>;
  paged: boolean;
}) {
  useTitle("Inbox");
  useListKeys(".question");
  // Among those without a deadline the oldest come first, so that a new one moves no button.
  const order = (wait: Wait) => (wait.until && !wait.over ? `0${wait.until}` : `1${wait.since}`);
  const urgentFirst = useOpen(data?.items).toSorted((a, b) => (order(a) < order(b) ? -1 : 1));
  return (
    <main class="screen inbox">
      <h1 class="unseen">Inbox</h1>
      <Problem error={error} />
      {!data && !error && <Loading />}
      {urgentFirst.map(({ thread, ...wait }) => (
        <Question key={`${wait.id} ${thread.thread_id}`} wait={wait} thread={thread}>
          <p class="facts">
            {!thread.guest && (
              <a class="id" href={threadLink(thread.thread_id)}>
                {shortId(thread.thread_id)}
              </a>
            )}
            <span>{thread.graph_id ?? thread.graph}</span>
            {thread.owner && <span>{thread.owner}</span>}
            {wait.since && (
              <span>
                asked <Time at={wait.since} />
              </span>
            )}
          </p>
        </Question>
      ))}
      {data && !urgentFirst.length && (
        <Empty
          title={data.after ? "No question among the newest threads" : "Nothing is waiting for you"}
        >
          <p>Questions from interrupt(), unknown outcomes and spent budgets appear here.</p>
        </Empty>
      )}
      {data && <Pager page={data} paged={paged} />}
    </main>
  );
}
