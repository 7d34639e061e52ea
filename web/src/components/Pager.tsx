import { formatCount } from "../format";
import { integerParam, setParams } from "../routing";

/** Counts from 0, though the address counts from 1. */
export const chosenPage = (params: URLSearchParams): number => Math.max(0, (integerParam(params, "page") ?? 1) - 1);

export function Pager({ page, size, total }: { page: number; size: number; total: number }) {
  const last = Math.max(0, Math.ceil(total / size) - 1);
  if (!page && !last) return null;
  const turn = (to: number) => () => setParams({ page: to ? to + 1 : null }, "push");
  return (
    <nav class="row small" aria-label="Pages">
      <span class="soft">
        {page <= last && `${formatCount(page * size + 1)} to ${formatCount(Math.min((page + 1) * size, total))} of `}
        {formatCount(total)}
      </span>
      <button aria-label="First page" disabled={!page} onClick={turn(0)}>
        «
      </button>
      <button aria-label="Previous page" disabled={!page} onClick={turn(Math.min(page - 1, last))}>
        ‹
      </button>
      <button aria-label="Next page" disabled={page >= last} onClick={turn(page + 1)}>
        ›
      </button>
      <button aria-label="Last page" disabled={page === last} onClick={turn(last)}>
        »
      </button>
    </nav>
  );
}
