import { useQuery } from "@tanstack/preact-query";
import { useState } from "preact/hooks";
import { api, documentOf } from "../api/client";
import { POLL } from "../api/polling";
import type { Caller, PoolRequest } from "../api/types";
import { Card } from "../components/Card";
import { Empty } from "../components/Empty";
import { Page } from "../components/Page";
import { Note, ProblemNotes } from "../components/ProblemNote";
import { QueryView } from "../components/QueryView";
import { ExtendDialog } from "./ExtendDialog";
import { PoolCard } from "./PoolCard";
import { ReleaseDialog } from "./ReleaseDialog";
import { RequestDialog } from "./RequestDialog";
import { RequestTable, type RequestAction } from "./RequestTable";
import { Timeline } from "./Timeline";

const MAX_REQUESTS = 200;

function isChanging(request: PoolRequest): boolean {
  return request.state === "starting" || request.state === "ending";
}

export function QueuePage({ caller }: { caller: Caller }) {
  const pollMs = caller.cluster ? POLL.cluster : POLL.host;
  const pools = useQuery({
    queryKey: ["queue", "pools"],
    queryFn: () => documentOf(api.GET("/v1/pools")),
    refetchInterval: pollMs,
  });
  const query = useQuery({
    queryKey: ["queue", "requests"],
    queryFn: () =>
      documentOf(
        api.GET("/v1/requests", { params: { query: { all: true, limit: MAX_REQUESTS } } }),
      ),
    refetchInterval: ({ state }) => (state.data?.requests.some(isChanging) ? POLL.host : pollMs),
  });
  const [dialog, setDialog] = useState<RequestAction | { verb: "create" }>();
  const close = () => setDialog(undefined);
  // A dialog describes its request as it is now, which may have started meanwhile.
  const current = (request: PoolRequest) =>
    query.data?.requests.find(({ id }) => id === request.id) ?? request;
  const mayRequest = caller.pools.length > 0;
  return (
    <Page
      title="Queue"
      subtitle={caller.administrator ? "Everyone's holds and requests" : "Your holds and requests"}
      actions={
        mayRequest && (
          <button class="primary" onClick={() => setDialog({ verb: "create" })}>
            New request
          </button>
        )
      }
    >
      <QueryView query={query} what="the queue">
        {({ requests }) => {
          const open = requests.filter((request) => request.state !== "ended");
          const ended = requests.filter((request) => request.state === "ended");
          return (
            <>
              <QueryView query={pools} what="the pools" isQuiet={query.isError}>
                {(list) => (
                  <>
                    <ProblemNotes problems={list.problems} />
                    <div class="columns">
                      {list.pools.map((pool) => (
                        <PoolCard key={pool.name} pool={pool} />
                      ))}
                    </div>
                  </>
                )}
              </QueryView>
              {open.length === MAX_REQUESTS && (
                <Note
                  tone="info"
                  message={`These are the first ${MAX_REQUESTS} requests. \`vgpuctl request list\` has the rest.`}
                />
              )}
              <Card title="Timeline">
                {open.length > 0 ? (
                  <Timeline requests={open} now={query.dataUpdatedAt} />
                ) : (
                  <Empty title="No holds, and nothing is waiting">
                    {mayRequest
                      ? "Choose New request to ask for a GPU."
                      : "No pool is open to you. An administrator can list you among a pool's users."}
                  </Empty>
                )}
              </Card>
              {open.length > 0 && (
                <Card title="Requests">
                  <RequestTable requests={open} what="requests" onAction={setDialog} />
                </Card>
              )}
              {ended.length > 0 && (
                <Card title="Ended">
                  <RequestTable requests={ended} what="ended requests" />
                </Card>
              )}
            </>
          );
        }}
      </QueryView>
      {dialog?.verb === "create" && <RequestDialog caller={caller} onClose={close} />}
      {dialog?.verb === "extend" && (
        <ExtendDialog request={current(dialog.request)} onClose={close} />
      )}
      {dialog?.verb === "release" && (
        <ReleaseDialog request={current(dialog.request)} onClose={close} />
      )}
    </Page>
  );
}
