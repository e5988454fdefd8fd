// The selected step beside the end of another branch.
import { useEffect } from "preact/hooks";
import { studio } from "../api";
import { duration, plural, spent, titleOf } from "../format";
import { Labelled } from "../forms/Form";
import { useLoad } from "../load";
import { amend, amended } from "../router";
import type { Comparison, Row, Rows, Step } from "../types";
import { Dialog, Loading, Problem, Some } from "../ui/parts";
import { Changes } from "../ui/Value";

/** In the address, until the newest branch that the step is not on has been found. */
export const OTHER = "other";

interface Props {
  id: string;
  ns: string;
  step: Step;
  /** The last checkpoint of a branch, or `OTHER`. */
  other: string;
}

export function Compare({ id, ns, step, other }: Props) {
  const tree = useLoad<Rows>(studio("timeline", { id, ns, step: step.id, limit: 1 })).data;
  const own = tree?.selected?.branch ?? 0;
  const usual = tree?.branches.findLast((_, n) => n !== own) ?? tree?.branches[own];
  const first = other === OTHER ? usual?.tip : other;
  // So that the link means the same when the thread has grown.
  useEffect(() => void (first && first !== other && amend({ compare: first })), [first, other]);
  const { data, error } = useLoad<Comparison>(
    first ? studio("compare", { id, ns, first, second: step.id }) : null,
  );
  return (
    <Dialog title="Compare" wide onClose={() => amend({ compare: null })}>
      <div class="sides">
        <Labelled label="From">
          <select value={first} onChange={(event) => amend({ compare: event.currentTarget.value })}>
            {tree?.branches.every(({ tip }) => tip !== first) && (
              <option value={first}>Where a branch ended when this link was made</option>
            )}
            {tree?.branches.map(({ tip }, n) => (
              <option value={tip}>Branch {n + 1}, its end</option>
            ))}
          </select>
        </Labelled>
        <Labelled label="To" hint="the selected step">
          <input readOnly value={`Step ${step.step} of branch ${own + 1}: ${titleOf(step)}`} />
        </Labelled>
        {data?.sides.map((side) => (
          <Side side={side} parted={data.parted} />
        ))}
      </div>
      <Problem error={error} />
      <h3>Differences in the state</h3>
      {data ? <Changes diff={data} none="The two states are the same." /> : !error && <Loading />}
    </Dialog>
  );
}

function Side({ side, parted }: { side: Comparison["sides"][0]; parted: Row | null }) {
  return (
    <div class="since">
      <p class="facts">
        <span>
          {plural(side.steps, "step")} {parted && `after step ${parted.step}`}
        </span>
        {side.usage && <span>{spent(side.usage)}</span>}
      </p>
      <Some
        of={side.rows}
        atOnce={8}
        show={(row) => (
          <a href={amended({ step: row.id, compare: null })}>
            <span class="number">{row.step}</span>
            <span class="name">{titleOf(row)}</span>
            <small>{row.seconds !== null && duration(row.seconds)}</small>
          </a>
        )}
      />
    </div>
  );
}
