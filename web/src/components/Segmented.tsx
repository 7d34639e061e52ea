import "./Segmented.css";

interface Props<Value extends string> {
  label: string;
  /** Each value's text. */
  options: Record<Value, string>;
  value: Value;
  onChange: (value: Value) => void;
}

export function Segmented<Value extends string>({ label, options, value, onChange }: Props<Value>) {
  return (
    <div class="segmented" role="group" aria-label={label}>
      {(Object.keys(options) as Value[]).map((option) => (
        <button key={option} type="button" aria-pressed={option === value} onClick={() => onChange(option)}>
          {options[option]}
        </button>
      ))}
    </div>
  );
}

/** `text` if it is one of the options, and else the first of them. */
export function chosenOption<Value extends string>(options: Record<Value, unknown>, text: string | null): Value {
  const values = Object.keys(options) as Value[];
  return values.find((value) => value === text) ?? values[0]!;
}
