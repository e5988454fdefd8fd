// The experiments of the database, and one case by case: alone, or beside an earlier one.
import { studio } from "./api";
import { dollars, duration, number } from "./format";
import { Labelled } from "./forms/Form";
import { useListKeys, useTitle } from "./hooks";
import { clip, glance, isObject } from "./json";
import { useLoad } from "./load";
import { amend, amended, type Route, threadLink } from "./router";
import { conversationIn } from "./thread/messages";
import type { Case, Experiment, Json, Outcome, Summary } from "./types";
import { Empty, Loading, Problem, Time } from "./ui/parts";

const PAGE = 50;

const score = (value?: number) =>
  value === undefined ? "none" : value.toLocaleString("en", { maximumFractionDigits: 3 });
const signed = (value: number) => (value > 0 ? "+" : "") + score(value);
const costOf = ({ cost }: Summary) => (cost === null ? "price unknown" : dollars(cost));
const latencyOf = ({ latency }: Summary) => (latency === null ? "none" : duration(latency));
const isRunning = ({ ended, total }: Summary) => ended < total;

export function Experiments({ name, query }: { name?: string; query: Route["query"] }) {
  const { data, error } = useLoad<Summary[]>(studio("experiments"), {
    every: () => (name ? 0 : 5000),
  });
  useTitle(name ?? "Experiments");
  useListKeys(".sheet a");
  return (
    <main class="screen">
      <Problem error={error} />
      {name ? (
        <Cases
          key={name}
          name={name}
          query={query}
          others={data?.filter((one) => one.name !== name) ?? []}
        />
      ) : !data ? (
        !error && <Loading />
      ) : data.length ? (
        <List experiments={data} />
      ) : (
        <Empty title="No experiments yet">
          <p>Run perdure eval, or perdure.evals.evaluate, on this database.</p>
        </Empty>
      )}
    </main>
  );
}

function List({ experiments }: { experiments: Summary[] }) {
  return (
    <div class="sheet" tabIndex={0}>
      <h1 class="unseen">Experiments</h1>
      <table>
        <thead>
          <tr>
            <th>Experiment</th>
            <th>Scores</th>
            {["Trials", "Failed", "Latency", "Cost", "Began"].map((name) => (
              <th class="right">{name}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {experiments.map((one) => (
            <tr key={one.name}>
              <td>
                <a href={`#/experiments/${encodeURIComponent(one.name)}`}>{one.name}</a>{" "}
                <small>{one.target}</small>
              </td>
              <td>
                <p class="facts">
                  {Object.entries(one.scores).map(([key, value]) => (
                    <span>
                      {key} <b>{score(value)}</b>
                    </span>
                  ))}
                </p>
              </td>
              <td class="right">
                {isRunning(one) && `${number(one.ended)} of `}
                {number(one.total)}
              </td>
              <td class="right">{number(one.failed)}</td>
              <td class="right">{latencyOf(one)}</td>
              <td class="right">{costOf(one)}</td>
              <td class="right">
                <Time at={one.created_at} />
              </td>
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

function Cases({
  name,
  query,
  others,
}: {
  name: string;
  query: Route["query"];
  others: Summary[];
}) {
  const [against, offset] = [query.against ?? "", Number(query.offset) || 0];
  const { data, error } = useLoad<Experiment>(
    studio("experiment", { name, against, offset, limit: PAGE }),
    { every: (data) => (data && isRunning(data.summary) ? 2000 : 0) },
  );
  const page = (label: string, offset: number) => (
    <a
      key={label}
      class="button"
      href={amended({ offset: offset || null })}
      onClick={() => document.querySelector(".screen")!.scrollTo(0, 0)}
    >
      {label}
    </a>
  );
  return (
    <>
      <div class="filters">
        <h1>{name}</h1>
        <Labelled label="Compare with">
          <select
            value={against}
            onChange={(event) => amend({ against: event.currentTarget.value, offset: null })}
          >
            <option value="" />
            {others.map((one) => (
              <option value={one.name}>{one.name}</option>
            ))}
          </select>
        </Labelled>
      </div>
      <Problem error={error} />
      {!data && !error && <Loading />}
      {data && (
        <>
          <Figures experiment={data} />
          <Table experiment={data} />
          <nav class="pager" aria-label="Pages">
            {offset > 0 && page("Previous", Math.max(offset - PAGE, 0))}
            {offset + PAGE < data.count && page("Next", offset + PAGE)}
          </nav>
        </>
      )}
    </>
  );
}

function Figures({ experiment: { summary, earlier, differences } }: { experiment: Experiment }) {
  const figures = {
    Trials: (one: Summary) =>
      (isRunning(one) ? `${number(one.ended)} of ` : "") + number(one.total),
    Failed: (one: Summary) => number(one.failed),
    Latency: latencyOf,
    Cost: costOf,
  };
  return (
    <dl class="figures card">
      {Object.entries(summary.scores).map(([key, mean]) => {
        const change = differences[key];
        if (!change)
          return (
            <div>
              <dt>{key}</dt>
              <dd>{score(mean)}</dd>
            </div>
          );
        const { before, after, difference, low, high, worse, better } = change;
        const tone = high < 0 ? "bad" : low > 0 ? "ok" : "idle";
        return (
          <div>
            <dt>{key}</dt>
            <dd>
              {score(before)} → {score(after)}{" "}
              <span class={`tag ${tone}`}>
                {signed(difference)}
                {tone === "idle" && ", may be chance"}
              </span>
              <br />
              <small>
                95%: {signed(low)} to {signed(high)} · {number(worse.length)} worse ·{" "}
                {number(better.length)} better
              </small>
            </dd>
          </div>
        );
      })}
      {Object.entries(figures).map(([label, of]) => (
        <div>
          <dt>{label}</dt>
          <dd>
            {earlier && `${of(earlier)} → `}
            {of(summary)}
          </dd>
        </div>
      ))}
    </dl>
  );
}

function Table({ experiment: { summary, earlier, cases } }: { experiment: Experiment }) {
  const keys = Object.keys(summary.scores);
  return (
    <div class="sheet cases" tabIndex={0}>
      <table>
        <thead>
          <tr>
            <th>Case</th>
            {keys.map((key) => (
              <th class="right">{key}</th>
            ))}
            {earlier && <th>{earlier.name}</th>}
            <th>{earlier ? summary.name : "Output"}</th>
          </tr>
        </thead>
        <tbody>
          {cases.map((one) => (
            <tr key={one.number}>
              <td class="words">
                <span class="number">{one.number}</span> {gistOf(one.inputs)}
                {one.expected !== null && <p class="muted">Expected: {gistOf(one.expected)}</p>}
              </td>
              {keys.map((key) => (
                <Score of={one} name={key} />
              ))}
              {earlier && <Trials outcome={one.before} />}
              <Trials outcome={one.now} />
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

function Score({ of: { before, now }, name }: { of: Case; name: string }) {
  const [old, value] = [before.scores[name], now.scores[name]];
  if (old === undefined || value === undefined || score(old) === score(value)) {
    return <td class="right">{score(value)}</td>;
  }
  return (
    <td class="right">
      <span class={`tag ${value < old ? "bad" : "ok"}`}>
        {score(old)} → {score(value)}
      </span>
    </td>
  );
}

function Trials({ outcome }: { outcome: Outcome }) {
  return (
    <td class="words">
      {outcome.trials.map(({ thread_id, outputs, comments, error }) => (
        <div key={thread_id}>
          <a
            href={threadLink(thread_id)}
            title="Open this trial's thread"
            class={error ? "bad" : ""}
          >
            {error ? clip(error, 300) : gistOf(outputs) || "(empty)"}
          </a>
          {Object.entries(comments).map(([key, comment]) => (
            <p class="muted">
              {key}: {clip(comment, 300)}
            </p>
          ))}
        </div>
      ))}
    </td>
  );
}

/** The last thing said or, without a conversation, the start of the value. */
function gistOf(value: Json): string {
  const fields = isObject(value) ? Object.values(value) : [value];
  const only = fields.length === 1 && typeof fields[0] === "string" ? fields[0] : undefined;
  return clip(only ?? (conversationIn(value).at(-1)?.text || glance(value, 300)), 300);
}
