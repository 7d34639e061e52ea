import { Fragment } from "preact";
import type { Finding, Hop } from "../../api/routes";
import { snapshot } from "../../api/snapshot";
import { Badge } from "../../components/Badge";
import { Prose } from "../../components/Prose";
import { SourceCode } from "../../components/SourceCode";
import { Stacks } from "../../components/Stacks";
import { operandStatistics, StatsSummary } from "../../components/StatsSummary";
import { Traceback } from "../../components/Traceback";
import { fileName, formatCount, formatType, shownName } from "../../format";
import type { Params } from "../../query";
import type { RunView } from "../run/links";
import { DependenceMap } from "./DependenceMap";
import "./FindingCard.css";
import { GuiltySample } from "./GuiltySample";

const MOST_HOPS = 8;
const SAVED = new Map([
  ["op", "the op's operands"],
  ["batch", "the batch"],
  ["weights", "the weights"],
]);

export function FindingCard({ finding, view }: { finding: Finding; view: RunView }) {
  const { severity, source, library_source, operands, samples, parameters, path, notes, advice, model, step, rank } =
    finding;
  const { dependence, batch_rows, stacks, traceback } = finding;
  const { batch } = finding.saved;
  const link = (tab: string, params: Params) => view.link(tab, { rank, ...params });
  const tensor = (name: string) =>
    snapshot ? (
      <code>{shownName(model, name)}</code>
    ) : (
      <a class="mono" href={link("tensors", { model, name, step })}>
        {shownName(model, name)}
      </a>
    );
  const tensors = finding.trend.filter((name) => !parameters.slice(0, 4).includes(name));
  const saved = snapshot
    ? []
    : Object.values(finding.saved)
        .filter((file) => file.endsWith(".safetensors") && !fileName(file).startsWith("recent"))
        .map((file) => fileName(file).replace(/\.\w+$/, ""));
  return (
    <article class={`finding finding-${severity}`}>
      <header>
        <Badge tone={severity}>{severity}</Badge>
        <div>
          <h2>
            <Prose text={finding.message} />
          </h2>
          <p class="soft">
            <code>{finding.kind}</code> at {finding.whereabouts}
          </p>
        </div>
        {(finding.module !== null || finding.node !== null || path.length > 0) && (
          <a class="button" href={link("graph", { finding: finding.id })}>
            Show in graph
          </a>
        )}
      </header>
      <div class="finding-columns">
        <div class="stack">
          {source && <SourceCode source={source} guilty={severity === "error"} />}
          {library_source && (
            <SourceCode
              source={{
                ...library_source,
                first_line: library_source.line,
                text: library_source.text.slice(library_source.line - library_source.first_line).slice(0, 1),
              }}
            />
          )}
          {advice && (
            <p class="finding-advice">
              <b>What to do.</b> <Prose text={advice} />
            </p>
          )}
          {notes.length > 0 && (
            <p class="soft">
              <Prose text={notes.join(" ")} />
            </p>
          )}
          {finding.explain && (
            <p class="soft">
              More: <code>{finding.explain}</code>
            </p>
          )}
        </div>
        <dl>
          {dependence && (
            <dd class="finding-picture">
              <DependenceMap dependence={dependence} />
            </dd>
          )}
          {operands.length > 0 && (
            <>
              <dt>{finding.ranks.length > 1 ? `Rank ${rank}'s values` : "Values"}</dt>
              <dd class="finding-values">
                {operands.map((operand, index) => (
                  <Fragment key={index}>
                    <span>{operand.label}</span>
                    <code class="soft">{formatType(operand.dtype, operand.shape)}</code>
                    <StatsSummary stats={operandStatistics(operand)} />
                  </Fragment>
                ))}
              </dd>
            </>
          )}
          {samples.length > 0 && (
            <>
              <dt>Samples</dt>
              <dd>
                dataset {samples.length === 1 ? "index" : "indices"} <b>{samples.slice(0, 24).join(", ")}</b>
                {more(samples, 24)}
              </dd>
            </>
          )}
          {path.length > 0 && (
            <>
              <dt>Path</dt>
              <dd>
                <Path hops={path} end={finding.path_end} />
              </dd>
            </>
          )}
          {parameters.length > 0 && (
            <>
              <dt>Parameters</dt>
              <dd class="finding-list">
                {parameters.slice(0, 4).map(tensor)}
                {more(parameters, 4)}
              </dd>
            </>
          )}
          {tensors.length + saved.length > 0 && (
            <>
              <dt>Tensors</dt>
              <dd class="finding-list">
                {tensors.map(tensor)}
                {saved.map((stem) => (
                  <a key={stem} href={link("tensors", { step, filter: `${stem}/` })}>
                    {SAVED.get(stem) ?? stem}
                  </a>
                ))}
              </dd>
            </>
          )}
          {batch_rows && batch && (
            <dd class="finding-picture">
              <GuiltySample key={batch} finding={finding} found={batch_rows} batch={batch} view={view} />
            </dd>
          )}
        </dl>
      </div>
      <div class="stack finding-details">
        {stacks.length > 0 && (
          <Stacks
            stacks={stacks}
            namesRanks={view.overview.ranks.length > 1 || rank > 0}
            blames={stacks.length > 1 && severity !== "info"}
          />
        )}
        {traceback.length > 0 && <Traceback traceback={traceback} />}
      </div>
    </article>
  );
}

function more(items: unknown[], shown: number) {
  return items.length > shown && <span class="soft"> and {formatCount(items.length - shown)} more</span>;
}

function Path({ hops, end }: { hops: Hop[]; end: string | null }) {
  const items = hops.map(({ op, module, file, line }) => (
    <li title={[module, file && `${fileName(file)}:${line}`].filter(Boolean).join(", ")}>
      <code>{op}</code>
      {module && <span class="soft small"> {module.split(".").slice(-2).join(".")}</span>}
    </li>
  ));
  if (items.length > MOST_HOPS)
    items.splice(
      MOST_HOPS - 4,
      items.length - MOST_HOPS + 1,
      <li class="soft">{formatCount(items.length - MOST_HOPS + 1)} more</li>,
    );
  return (
    <ol class="finding-path">
      {items}
      {end && <li>{end}</li>}
    </ol>
  );
}
