import type { Call } from "../../api/client";
import type { RunState } from "../../api/run";
import { useApi } from "../../api/useApi";
import { StateBadge } from "../../components/Badge";
import { Card } from "../../components/Card";
import { Await, Empty } from "../../components/Status";
import { TopBar } from "../../components/TopBar";
import { go } from "../../routing";
import { runHref } from "../run/links";

const listing: Call<{ runs: { path: string; state: RunState }[] }> = { route: "runs" };

export function RunsPage() {
  const loaded = useApi(listing);
  // The served folder is itself a run.
  if (loaded.data?.runs.length === 1 && loaded.data.runs[0]?.path === ".")
    queueMicrotask(() => go(runHref("."), "replace"));
  return (
    <>
      <TopBar title="Runs" />
      <main class="page">
        <Card title="Runs" flush>
          <Await loaded={loaded}>
            {({ runs }) =>
              runs.length ? (
                <table>
                  <tbody>
                    {runs.map(({ path, state }) => (
                      <tr key={path}>
                        <td>
                          <a href={runHref(path)}>{path}</a>
                        </td>
                        <td>
                          <StateBadge state={state} />
                        </td>
                      </tr>
                    ))}
                  </tbody>
                </table>
              ) : (
                <Empty title="No runs here yet">Record one with `traindbg run train.py`.</Empty>
              )
            }
          </Await>
        </Card>
      </main>
    </>
  );
}
