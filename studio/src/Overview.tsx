import { studio, withQuery } from "./api";
import { dollars, duration, number } from "./format";
import { useTitle } from "./hooks";
import { useLoad } from "./load";
import { amended, type Route } from "./router";
import type { Activity, Figures, Series } from "./types";
import { Empty, Loading, Problem } from "./ui/parts";
import { Plot } from "./ui/Plot";

const PERIODS = { hour: "Hour", day: "Day", week: "Week", month: "30 days" };

const costOf = ({ cost, unpriced }: Figures) => `${unpriced ? "at least " : ""}${dollars(cost)}`;
const timeOf = (seconds: number | null) => (seconds === null ? "none" : duration(seconds));

export function Overview({ query: { period = "day", graph } }: { query: Route["query"] }) {
  const url = studio("overview", { period, zone: new Date().getTimezoneOffset() / -60 });
  const { data, error } = useLoad<Activity>(url, {
    every: (data) => (data?.reading ? 500 : 15_000),
  });
  const chosen = data?.graphs.find(({ name }) => name === graph);
  useTitle("Overview");
  return (
    <main class="screen">
      <div class="filters">
        <h1>
          {chosen?.name ?? "All graphs"} {chosen && <a href={amended({ graph: null })}>Show all</a>}
        </h1>
        <nav class="segments" aria-label="Period">
          {Object.entries(PERIODS).map(([name, label]) => (
            <a href={amended({ period: name })} aria-current={name === period}>
              {label}
            </a>
          ))}
        </nav>
      </div>
      <Problem error={error} />
      {!data ? (
        !error && <Loading />
      ) : !data.threads ? (
        <Empty title="Nothing ran in this period" />
      ) : (
        <>
          <Plots activity={data} series={chosen ?? data.all} />
          <Graphs graphs={data.graphs} />
          {data.read < data.threads && (
            <p class="muted">
              Failures are counted. Runs, latency and cost are estimated from {number(data.read)} of{" "}
              {number(data.threads)} threads{data.reading && ", and more are being read"}.
            </p>
          )}
        </>
      )}
    </main>
  );
}

function Plots({
  activity: { edges, width },
  series: { total, bars },
}: {
  activity: Activity;
  series: Series;
}) {
  const parts: Intl.DateTimeFormatOptions = {
    ...(width > 3600 && { month: "short", day: "numeric" }),
    ...(width < 86_400 && { hour: "2-digit", minute: "2-digit", hourCycle: "h23" }),
  };
  const labels = edges.map((edge) => new Date(edge * 1000).toLocaleString("en", parts));
  const of = (key: Exclude<keyof Figures, "unpriced">, name?: string) => ({
    name,
    values: bars.map((bar) => bar[key]),
  });
  return (
    <div class="plots">
      <Plot
        title="Runs"
        summary={number(total.runs)}
        labels={labels}
        series={[of("runs")]}
        format={number}
      />
      <Plot
        title="Failed threads"
        summary={number(total.failures)}
        labels={labels}
        series={[of("failures")]}
        format={number}
        tone="bad"
      />
      <Plot
        title="Latency"
        summary={`median ${timeOf(total.median)} · p95 ${timeOf(total.p95)}`}
        labels={labels}
        series={[of("median", "median"), of("p95", "p95")]}
        format={duration}
        tone="live"
      />
      <Plot
        title="Cost"
        summary={costOf(total)}
        labels={labels}
        series={[of("cost")]}
        format={dollars}
        tone="wait"
      />
    </div>
  );
}

function Graphs({ graphs }: { graphs: Activity["graphs"] }) {
  return (
    <div class="sheet" tabIndex={0}>
      <table>
        <thead>
          <tr>
            <th>Graph</th>
            {["Runs", "Failed", "Median", "p95", "Cost"].map((name) => (
              <th class="right">{name}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {graphs.map(({ name, total }) => (
            <tr key={name}>
              <td>
                <a href={amended({ graph: name })}>{name}</a>
              </td>
              <td class="right">{number(total.runs)}</td>
              <td class="right">
                {total.failures ? (
                  <a href={withQuery("#/threads", { status: "error", graph: name })}>
                    {number(total.failures)}
                  </a>
                ) : (
                  0
                )}
              </td>
              <td class="right">{timeOf(total.median)}</td>
              <td class="right">{timeOf(total.p95)}</td>
              <td class="right">{costOf(total)}</td>
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}
