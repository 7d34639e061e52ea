import { Card } from "../../components/Card";
import { SourceCode } from "../../components/SourceCode";
import type { RunView } from "../run/links";

export function OverviewTab({ overview }: RunView) {
  return (
    <div class="stack">
      {overview.findings.map((finding) => (
        <Card title={finding.message}>{finding.source && <SourceCode source={finding.source} guilty />}</Card>
      ))}
    </div>
  );
}
