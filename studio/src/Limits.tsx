import { studio } from "./api";
import { dollars, duration, number, plural, shortId } from "./format";
import { useTitle } from "./hooks";
import { useLoad } from "./load";
import { threadLink } from "./router";
import type { Limit, LimitUse } from "./types";
import { Empty, Loading, Problem, Some, Time } from "./ui/parts";

const UNITS = { concurrency: "calls at once", rate: "calls", tokens: "tokens", cost: "" };

export function Limits() {
  const { data, error } = useLoad<LimitUse>(studio("limits"), { every: () => 2000 });
  useTitle("Limits");
  return (
    <main class="screen narrow">
      <h1 class="unseen">Limits</h1>
      <Problem error={error} />
      {!data && !error && <Loading />}
      {data?.limits.map((limit) => (
        <Use
          key={limit.name}
          limit={limit}
          paused={data.paused.filter((one) => one.limit === limit.name)}
        />
      ))}
      {data?.more_paused && <p class="muted">More threads may be paused than are listed here.</p>}
      {data && !data.limits.length && (
        <Empty title="No limit has been used">
          <p>A Limit appears here once a node, task, effect or agent has run under it.</p>
        </Empty>
      )}
    </main>
  );
}

function Use({ limit, paused }: { limit: Limit; paused: LimitUse["paused"] }) {
  const { name, per, amounts, tenants, in_line, closed_for } = limit;
  return (
    <section class="card" aria-label={name}>
      <header>
        <h2>{name}</h2>
        {tenants > 1 && <span class="muted">the busiest of {number(tenants)} tenants</span>}
        <span class="spacer" />
        {closed_for > 0 && (
          <span class="tag bad">its provider asks for {duration(closed_for)} of rest</span>
        )}
        {in_line > 0 && <span class="tag wait">{plural(in_line, "caller")} in line</span>}
      </header>
      {amounts.map(({ kind, used, most }) => {
        const shown = kind === "cost" ? dollars : number;
        return (
          <div>
            <p>
              {shown(used)} of {shown(most)} {UNITS[kind]}{" "}
              {kind !== "concurrency" && `in ${duration(per)}`}
            </p>
            <div class="meter" aria-hidden="true">
              <i
                class={used < most ? "here" : "wait"}
                style={{ width: `${Math.min(used / most, 1) * 100}%` }}
              />
            </div>
          </div>
        );
      })}
      {paused.length > 0 && <h3>{plural(paused.length, "thread")} paused for it</h3>}
      <Some
        of={paused}
        atOnce={10}
        show={({ thread_id, until }) => (
          <p class="facts">
            <a class="id" href={threadLink(thread_id)}>
              {shortId(thread_id)}
            </a>
            <span>
              is due <Time at={until} />
            </span>
          </p>
        )}
      />
    </section>
  );
}
