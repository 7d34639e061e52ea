import type { RunView } from "../run/links";
import { Findings } from "./Findings";
import { Timeline } from "./Timeline";

export function OverviewTab(view: RunView) {
  return (
    <div class="stack">
      <Findings {...view} />
      <Timeline {...view} />
    </div>
  );
}
