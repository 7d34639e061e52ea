import { useTheme } from "../theme";
import "./Legend.css";
import { cssGradient, type Ramp } from "./palette";

/** The ends of a ramp, if there is one, and the two patterns of non-finite values. */
export function Legend({ ramp, ends }: { ramp: Ramp; ends?: [string, string] }) {
  const theme = useTheme();
  return (
    <div class="legend">
      {ends && (
        <>
          {ends[0]}
          <span class="legend-ramp" style={{ background: cssGradient(theme, ramp) }} />
          {ends[1]}
        </>
      )}
      <span class="legend-fault legend-nan" />
      NaN
      <span class="legend-fault" />
      Inf
    </div>
  );
}
