import "./Meter.css";

/** A bar beside a number that says the same. `share` is from 0 to 1. */
export function Meter({ share, faint }: { share: number; faint?: boolean }) {
  return (
    <span class={faint ? "meter meter-faint" : "meter"} aria-hidden="true">
      <span style={{ width: `${100 * Math.min(1, Math.max(0, share))}%` }} />
    </span>
  );
}
