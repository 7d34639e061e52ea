import type { Stage } from "../../api/runs";
import { formatValue } from "../runs/fields";
import "./DatasetGraph.css";

const NAMES = ["op_type", "sampler_name", "tensor_op_name"];
const NESTED = ["children", "sampler", "operations"];
const MOST_INPUTS = 12;

const stagesIn = (value: unknown): Stage[] =>
  [value].flat().filter((each): each is Stage => typeof each === "object" && each !== null);

/** Data flows from the sources on the left to the last stage on the right. */
export function DatasetGraph({ stage }: { stage: Stage }) {
  const inputs = stagesIn(stage.children);
  return (
    <div class="dataset">
      {inputs.length > 0 && (
        <ul class="dataset-inputs">
          {inputs.slice(0, MOST_INPUTS).map((input, index) => (
            <li key={index}>
              <DatasetGraph stage={input} />
            </li>
          ))}
          {inputs.length > MOST_INPUTS && <li class="soft">and {inputs.length - MOST_INPUTS} more</li>}
        </ul>
      )}
      <div class="dataset-stage">
        <Part part={stage} />
      </div>
    </div>
  );
}

/** A stage, or its sampler, or one of its operations. */
function Part({ part }: { part: Stage }) {
  const settings = Object.entries(part).filter(([key, value]) => value != null && ![...NAMES, ...NESTED].includes(key));
  return (
    <>
      <b>{formatValue(NAMES.map((key) => part[key]).find(Boolean))}</b>
      {settings.map(([key, value]) => (
        <p key={key} title={`${key}: ${formatValue(value)}`}>
          {key !== "tensor_op_params" && <span class="soft">{key} </span>}
          {Array.isArray(value) ? value.map((each) => formatValue(each)).join(", ") : formatValue(value)}
        </p>
      ))}
      {[...stagesIn(part.sampler), ...stagesIn(part.operations)].map((inner, index) => (
        <div key={index} class="dataset-part">
          <Part part={inner} />
        </div>
      ))}
    </>
  );
}
