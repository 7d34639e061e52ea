import { useState } from "preact/hooks";
import { Dialog } from "../../components/Dialog";
import { setParams } from "../../routing";
import { shortName } from "./fields";

interface Props {
  label: string;
  /** The parameter of the address that holds the choice. */
  param: string;
  fields: string[];
  chosen: string[];
}

export function FieldPicker({ label, param, fields, chosen }: Props) {
  const [isOpen, setOpen] = useState(false);
  const toggle = (field: string) => {
    const next = chosen.includes(field) ? chosen.filter((each) => each !== field) : [...chosen, field];
    setParams({ [param]: next.length ? next : "" });
  };
  return (
    <>
      <button onClick={() => setOpen(true)}>{label}</button>
      {isOpen && (
        <Dialog title={label} onClose={() => setOpen(false)}>
          <div class="runs-fields">
            {fields.map((field) => (
              <label key={field} title={field}>
                <input type="checkbox" checked={chosen.includes(field)} onChange={() => toggle(field)} />
                <span class="clipped">{shortName(field, fields)}</span>
              </label>
            ))}
          </div>
          <footer class="row">
            <button onClick={() => setParams({ [param]: null })}>Reset</button>
            <button class="primary" onClick={() => setOpen(false)}>
              Done
            </button>
          </footer>
        </Dialog>
      )}
    </>
  );
}

/** Those of `fields` that the address names, or else `usual`. */
export function chosenFields(params: URLSearchParams, param: string, fields: string[], usual: string[]): string[] {
  return params.has(param) ? params.getAll(param).filter((field) => fields.includes(field)) : usual;
}
