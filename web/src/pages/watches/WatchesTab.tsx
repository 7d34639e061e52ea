import { useApi } from "../../api/useApi";
import { catalogue } from "../../api/watches";
import { chosenOption, Segmented } from "../../components/Segmented";
import { Await, Empty } from "../../components/Status";
import { setParams, useRoute } from "../../routing";
import { ControlBar } from "../live/ControlBar";
import { isListening } from "../live/useJob";
import type { RunView } from "../run/links";
import { JobWatches } from "./JobWatches";
import { RecordWatches } from "./RecordWatches";
import "./WatchesTab.css";

const SUBJECTS = { job: "Watch the job from now on", record: "Check the steps so far" };

export function WatchesTab(view: RunView) {
  const { followed } = view;
  const loaded = useApi(catalogue);
  const chosen = chosenOption(SUBJECTS, useRoute().params.get("in"));
  const subject = followed.hasEnded ? "record" : chosen;
  return (
    <div class="stack">
      {(followed.status || !followed.hasEnded) && <ControlBar {...view} />}
      {!followed.hasEnded && (
        <div>
          <Segmented
            label="What to watch"
            options={SUBJECTS}
            value={subject}
            onChange={(next) => setParams({ in: next, page: null }, "push")}
          />
        </div>
      )}
      <Await loaded={loaded}>
        {(known) =>
          subject === "record" ? (
            <RecordWatches view={view} catalogue={known} />
          ) : isListening(followed) ? (
            <JobWatches view={view} catalogue={known} />
          ) : (
            followed.state && <Empty title="The job takes no watchpoints now" />
          )
        }
      </Await>
    </div>
  );
}
