import type { Overview } from "../../api/run";
import type { Params } from "../../query";
import { href } from "../../routing";

/** What every tab of a run's page is given. */
export interface RunView {
  /** The run's path under the served folder. */
  run: string;
  rank: number;
  /** Refreshed while the job runs. */
  overview: Overview;
  /** A link to a tab of this run and rank. */
  link: (tab: string, params?: Params) => string;
}

export function runHref(run: string, tab = "overview", params?: Params): string {
  return href(`run/${tab}`, { run, ...params });
}
