import type { ComponentChildren } from "preact";
import "./Card.css";

interface Props {
  title: string;
  /** Controls beside the title. */
  tools?: ComponentChildren;
  /** No padding, for a table or a canvas. */
  flush?: boolean;
  children: ComponentChildren;
}

export function Card({ title, tools, flush, children }: Props) {
  return (
    <section class="card" aria-label={title}>
      <header class="card-head">
        <h2 class="clipped" title={title}>
          {title}
        </h2>
        {tools}
      </header>
      <div class={flush ? undefined : "card-body"}>{children}</div>
    </section>
  );
}
