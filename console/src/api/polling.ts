import { QueryCache, QueryClient } from "@tanstack/preact-query";
import { isUnauthorized } from "./error";

/** These are the times between two reads, in milliseconds. A hidden tab reads nothing. */
export const POLL = {
  progress: 1000,
  host: 3000,
  fleet: 5000,
  /** Such a call goes through the cluster's store, where each user has a budget. */
  cluster: 10_000,
  slow: 60_000,
};

export const CALLER_KEY = "caller";

export const queryClient: QueryClient = new QueryClient({
  // Loopback still works when the browser believes that it is offline.
  defaultOptions: {
    queries: { retry: false, networkMode: "always" },
    mutations: { networkMode: "always" },
  },
  queryCache: new QueryCache({
    onError(error, query) {
      if (isUnauthorized(error) && query.queryKey[0] !== CALLER_KEY) refresh(CALLER_KEY);
    },
  }),
});

/** Reads again what a change has affected. */
export function refresh(...keys: string[]) {
  for (const key of keys) void queryClient.invalidateQueries({ queryKey: [key] });
}
