import type { UseQueryResult } from "@tanstack/preact-query";
import type { ComponentChildren } from "preact";
import { useRef } from "preact/hooks";
import { formatTime } from "../format";
import { ErrorNote } from "./ProblemNote";

/** A query without data forgets its error at each new try. This keeps it, so that the page does not flicker. */
export function useLastError(query: UseQueryResult): Error | null {
  const last = useRef<Error | null>(null);
  if (!query.isPending || query.errorUpdateCount === 0) last.current = query.error;
  return last.current;
}

interface QueryViewProps<T> {
  query: UseQueryResult<T>;
  /** These words complete "Loading …". */
  what: string;
  /** The page already says that it is out of date. */
  isQuiet?: boolean;
  children: (data: T) => ComponentChildren;
}

/** Shows that a query loads, that it has failed, or its data, with a warning if that is stale. */
export function QueryView<T>({ query, what, isQuiet, children }: QueryViewProps<T>) {
  const error = useLastError(query);
  if (query.data === undefined) {
    if (error) return <ErrorNote error={error} heading={`Could not load ${what}. Still trying.`} />;
    return (
      <p class="loading" role="status">
        Loading {what}…
      </p>
    );
  }
  const heading = `Out of date: this is ${what} as of ${formatTime(query.dataUpdatedAt)}. Still trying.`;
  return (
    <>
      {!isQuiet && <ErrorNote error={error} heading={heading} tone="warning" />}
      {children(query.data)}
    </>
  );
}
