// Bars over time. The pointer and the arrow keys read one off.
import { useState } from "preact/hooks";

interface Props {
  title: string;
  /** What it says while no bar is picked. */
  summary: string;
  labels: string[];
  /** The first is drawn solid, and a second behind it. */
  series: { name?: string; values: (number | null)[] }[];
  format: (value: number) => string;
  tone?: string;
}

export function Plot({ title, summary, labels, series, format, tone = "here" }: Props) {
  const [picked, pick] = useState<number>();
  const top = Math.max(0, ...series.flatMap(({ values }) => values.map((value) => value ?? 0)));
  const reading = (n: number) =>
    series
      .map(({ name = "", values }) => `${name} ${values[n] == null ? "none" : format(values[n])}`)
      .join(" · ");
  const onKeyDown = (event: KeyboardEvent) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by) pick(Math.min(Math.max((picked ?? labels.length) + by, 0), labels.length - 1));
  };
  const leave = () => pick(undefined);
  return (
    <figure
      class={`plot ${tone}`}
      aria-label={title}
      tabIndex={0}
      onKeyDown={onKeyDown}
      onBlur={leave}
    >
      <figcaption>
        <h2>{title}</h2>
        <span aria-live="polite">
          {picked === undefined ? summary : `${labels[picked]}: ${reading(picked)}`}
        </span>
      </figcaption>
      <small>{top ? format(top) : "\u00a0"}</small>
      <div class="bars" onPointerLeave={leave}>
        {labels.map((_, n) => (
          <div class={n === picked ? "picked" : ""} onPointerEnter={() => pick(n)}>
            {series.map(({ values }) => (
              <i
                style={{ height: Number(values[n]) ? `max(${(100 * values[n]!) / top}%, 2px)` : 0 }}
              />
            ))}
          </div>
        ))}
      </div>
      <div class="axis">
        {[0, labels.length >> 1, labels.length - 1].map((n) => (
          <small>{labels[n]}</small>
        ))}
      </div>
    </figure>
  );
}
