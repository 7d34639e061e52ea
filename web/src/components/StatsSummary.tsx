import { nonFiniteCount, type Statistics } from "../api/tensors";
import { counted, formatCount, formatNumber } from "../format";
import "./StatsSummary.css";

/** A tensor in a few words: its non-finite values first, and then the range of the others. */
export function StatsSummary({ stats }: { stats: Statistics }) {
  const faults = Object.entries({ NaN: stats.nan, "+Inf": stats.pos_inf, "-Inf": stats.neg_inf }).filter(
    ([, count]) => count,
  );
  const hasFinite = stats.min !== null && (stats.count ?? Infinity) > nonFiniteCount(stats);
  const [low, high] = [formatNumber(stats.min), formatNumber(stats.max)];
  const range = low === high ? (stats.count === 1 || faults.length ? low : `all ${low}`) : `${low} to ${high}`;
  return (
    <span class="stats-summary">
      {faults.map(([name, count]) => (
        <b key={name} class="non-finite">
          {formatCount(count!)} {name}
        </b>
      ))}
      {hasFinite && (
        <span>
          {faults.length > 0 && "the rest "}
          {range}
          {low !== high && !!stats.zeros && `, ${counted(stats.zeros, "zero")}`}
        </span>
      )}
      {!hasFinite && !faults.length && <span class="soft">{stats.count === 0 ? "empty" : "not measured"}</span>}
    </span>
  );
}
