import { Prose } from "./Prose";
import "./Notes.css";

const MOST_UNFOLDED = 2;

/** Remarks on what an answer leaves out. With a `summary`, many of them fold under it. */
export function Notes({ notes, summary }: { notes: string[]; summary?: string }) {
  if (!notes.length) return null;
  if (summary && notes.length > MOST_UNFOLDED)
    return (
      <details class="notes">
        <summary>
          {summary} ({notes.length} notes)
        </summary>
        <Notes notes={notes} />
      </details>
    );
  return (
    <ul class="notes">
      {notes.map((note, index) => (
        <li key={index}>
          <Prose text={note} />
        </li>
      ))}
    </ul>
  );
}
