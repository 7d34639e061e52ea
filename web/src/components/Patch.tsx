import "./Patch.css";

const KINDS: Record<string, string> = { "+": "patch-added", "-": "patch-removed", "@": "soft" };

/** A unified diff. */
export function Patch({ lines }: { lines: string[] }) {
  return (
    <pre class="listing" tabIndex={0}>
      {lines.map((line, index) => (
        <div key={index} class={KINDS[line[0] ?? ""]}>
          {line || " "}
        </div>
      ))}
    </pre>
  );
}

export function PlainText({ text }: { text: string }) {
  return (
    <pre class="listing" tabIndex={0}>
      <div>{text}</div>
    </pre>
  );
}
