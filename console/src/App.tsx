import { useQuery } from "@tanstack/preact-query";
import { api, documentOf } from "./api/client";
import { isUnauthorized } from "./api/error";
import { CALLER_KEY, POLL } from "./api/polling";
import { isLoopback } from "./api/token";
import type { Caller } from "./api/types";
import { Announcer } from "./components/Announcer";
import { Empty } from "./components/Empty";
import { Page } from "./components/Page";
import { ErrorNote } from "./components/ProblemNote";
import { QueryView, useLastError } from "./components/QueryView";
import { FleetPage } from "./fleet/FleetPage";
import { GpuPage } from "./gpu/GpuPage";
import { Header } from "./Header";
import { QueuePage } from "./queue/QueuePage";
import { useRoute } from "./route";
import { SignIn } from "./SignIn";
import { UsagePage } from "./usage/UsagePage";

function RoutedPage({ caller, page, path }: { caller: Caller; page: string; path: string[] }) {
  const [host, address] = path;
  if (page === "queue") return <QueuePage caller={caller} />;
  if (page === "usage") return <UsagePage caller={caller} />;
  if (!caller.reader && (page === "fleet" || page === "gpu")) {
    return (
      <Page title="For readers only">
        <Empty title="You may not read the hosts' status">
          Ask an administrator for the role, or go to <a href="#/queue">the queue</a>.
        </Empty>
      </Page>
    );
  }
  if (page === "fleet") return <FleetPage />;
  if (page === "gpu" && host && address)
    return <GpuPage key={path.join()} caller={caller} host={host} address={address} />;
  return (
    <Page title="No such page">
      <Empty title="The console has nothing at this address">
        Go back to <a href="#/">the first page</a>.
      </Empty>
    </Page>
  );
}

export function App({ linkError }: { linkError: Error | null }) {
  const query = useQuery({
    queryKey: [CALLER_KEY],
    queryFn: () => documentOf(api.GET("/v1/caller")),
    refetchInterval: ({ state }) =>
      state.data || isUnauthorized(state.error) ? POLL.slow : POLL.host,
  });
  const error = useLastError(query);
  const isSignedOut = isUnauthorized(error);
  const caller = isSignedOut ? undefined : query.data;
  const [named, ...path] = useRoute();
  const page = named || (caller?.reader ? "fleet" : "queue");
  return (
    <>
      <Header caller={caller} page={page === "gpu" ? "fleet" : page} />
      <main>
        {caller && <RoutedPage caller={caller} page={page} path={path} />}
        {isSignedOut && !isLoopback && <SignIn />}
        {isSignedOut && isLoopback && (
          <Page title="Open a new link" isNarrow>
            <ErrorNote error={linkError ?? error} />
          </Page>
        )}
        {!caller && !isSignedOut && (
          <Page title="Console">
            <QueryView query={query} what="the console">
              {() => null}
            </QueryView>
          </Page>
        )}
      </main>
      <Announcer />
    </>
  );
}
