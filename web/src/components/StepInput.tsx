import { setParams } from "../routing";
import "./StepInput.css";

/** Sets `step` in the address. */
export function StepInput({ step }: { step?: number }) {
  return (
    <label class="step-input">
      Step
      <input
        type="number"
        min={0}
        value={step}
        onInput={({ currentTarget: input }) =>
          input.value && input.validity.valid && setParams({ step: input.valueAsNumber })
        }
      />
    </label>
  );
}
