// The threads that a thread has spawned, with those that failed first.
import { useState } from "preact/hooks";
import * as actions from "../actions";
import { studio } from "../api";
import { number } from "../format";
import { Form } from "../forms/Form";
import { useLoad } from "../load";
import { threadLink } from "../router";
import { isLive } from "../standing";
import { latestOf } from "../Threads";
import type { Thread } from "../types";
import { Problem, Status } from "../ui/parts";

const MOST = 1000; // that the server sends

export function Children({ thread }: { thread: Thread }) {
  const { done, failed, waiting } = thread.children;
  const [limit, setLimit] = useState(10);
  const { data, error } = useLoad<{ items: Thread[]; more: boolean }>(
    studio("children", { id: thread.thread_id, limit }),
    {
      every: () => (waiting ? 2000 : 0),
      version: [done, failed, waiting, thread.updated_at].join(),
    },
  );
  if (!data?.items.length && !failed) return null;
  const parts = Object.entries({ bad: failed, ok: done, idle: waiting });
  const retries = failed > 0 && thread.status === "error" && !isLive(thread) && !!thread.graph_id;
  return (
    <section class="children" aria-label="Children">
      <header>
        <h2>Children</h2>
        {done + failed + waiting > 0 && (
          <span class="muted">
            {number(done)} done · {number(failed)} failed · {number(waiting)} to go
          </span>
        )}
      </header>
      <div class="meter" aria-hidden="true">
        {parts.map(([tone, count]) => count > 0 && <i class={tone} style={{ flexGrow: count }} />)}
      </div>
      <Problem error={error} />
      {retries ? (
        <Form
          key={thread.updated_at}
          onSubmit={() => actions.run(thread)}
          buttons={<button>Retry {number(failed)} failed</button>}
        />
      ) : (
        failed > 0 &&
        waiting > 0 && <p class="muted">Failed ones can be retried once all have ended.</p>
      )}
      {data?.items.map((child) => (
        <a key={child.thread_id} href={threadLink(child.thread_id)} title={child.thread_id}>
          <span class="number">{/-(\d+)$/.exec(child.thread_id)?.[1]}</span>
          <span class="name">{latestOf(child) || child.graph}</span>
          <Status thread={child} />
        </a>
      ))}
      {data?.more && limit < MOST && (
        <button class="link more" onClick={() => setLimit(limit * 10)}>
          Show more
        </button>
      )}
    </section>
  );
}
