import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { formatNumber } from "../format";

interface PagedProps<T> {
  items: T[];
  size: number;
  /** This is the plural of what the items are. */
  what: string;
  children: (items: T[]) => ComponentChildren;
}

/** Draws only one page of a list, which keeps a large fleet fast. */
export function Paged<T>({ items, size, what, children }: PagedProps<T>) {
  const [wanted, setWanted] = useState(0);
  const last = Math.max(0, Math.ceil(items.length / size) - 1);
  const page = Math.min(wanted, last);
  const start = page * size;
  const shown = items.slice(start, start + size);
  return (
    <>
      {children(shown)}
      {last > 0 && (
        <nav class="pager" aria-label={`Pages of ${what}`}>
          <span class="muted" role="status">
            {start + 1} to {start + shown.length} of {formatNumber(items.length)} {what}
          </span>
          <button
            class="small"
            aria-disabled={page === 0}
            onClick={() => setWanted(Math.max(0, page - 1))}
          >
            Previous
          </button>
          <button
            class="small"
            aria-disabled={page === last}
            onClick={() => setWanted(Math.min(last, page + 1))}
          >
            Next
          </button>
        </nav>
      )}
    </>
  );
}
