import { useEffect, useState } from "preact/hooks";
import { setParams } from "../../routing";
import "./SliceControls.css";

/** The slice as text, and a slider for each axis that it fixes. */
export function SliceControls({ slice, shape }: { slice: string; shape: number[] }) {
  const [typed, setTyped] = useState(slice);
  useEffect(() => setTyped(slice), [slice]);
  const entries = slice
    .replace(/^\s*\[|\]\s*$/g, "")
    .split(",")
    .map((entry) => entry.trim());
  const fixed =
    entries.length === shape.length
      ? [...shape.keys()].filter((axis) => /^\d+$/.test(entries[axis]!) && shape[axis]! > 1)
      : [];
  return (
    <>
      <label class="slice-text">
        Slice
        <input
          class="mono"
          spellcheck={false}
          title="As in NumPy, such as [0, :, 1:5]"
          value={typed}
          onInput={(event) => setTyped(event.currentTarget.value)}
          onChange={() => setParams({ slice: typed.trim() || null })}
        />
      </label>
      {fixed.map((axis) => (
        <label key={axis} class="slice-axis">
          axis {axis}
          <input
            type="range"
            max={shape[axis]! - 1}
            value={entries[axis]}
            onInput={(event) => setParams({ slice: `[${entries.with(axis, event.currentTarget.value).join(", ")}]` })}
          />
        </label>
      ))}
    </>
  );
}
