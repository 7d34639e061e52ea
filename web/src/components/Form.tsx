import type { ComponentChildren } from "preact";
import "./Form.css";
import { Failure } from "./Status";

interface Props {
  label: string;
  onSubmit: () => void;
  error?: string;
  /** The buttons. */
  footer: ComponentChildren;
  children: ComponentChildren;
}

export function Form({ label, onSubmit, error, footer, children }: Props) {
  return (
    <form class="form" aria-label={label} onSubmit={submitting(onSubmit)}>
      {children}
      {error && <Failure message={error} />}
      <footer class="row">{footer}</footer>
    </form>
  );
}

/** A handler that keeps the browser from sending the form itself. */
export const submitting = (handle: () => void) => (event: Event) => {
  event.preventDefault();
  handle();
};

interface FieldProps {
  label: string;
  value: string;
  onInput: (value: string) => void;
  placeholder?: string;
}

export function TextField({ label, value, onInput, placeholder }: FieldProps) {
  return (
    <label>
      <span class="clipped" title={label}>
        {label}
      </span>
      <input
        value={value}
        placeholder={placeholder}
        spellcheck={false}
        onInput={(event) => onInput(event.currentTarget.value)}
      />
    </label>
  );
}
