import "./Prose.css";

/** A sentence whose `quoted` parts are code. */
export function Prose({ text }: { text: string }) {
  return (
    <>{text.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? <code class="prose-code">{piece}</code> : piece))}</>
  );
}
