import { useQuery } from "@tanstack/preact-query";
import { useState } from "preact/hooks";
import { api, documentOf } from "../api/client";
import type { Caller } from "../api/types";
import { Card } from "../components/Card";
import { Page } from "../components/Page";
import { Note } from "../components/ProblemNote";
import { QueryView } from "../components/QueryView";
import { formatDuration, joinFacts } from "../format";
import { CordonDialog } from "./CordonDialog";
import { DrainDialog } from "./DrainDialog";
import { GpuBadges } from "./GpuBadges";
import { GuestsCard } from "./GuestsCard";
import { HealthCard } from "./HealthCard";
import { HistoryCard } from "./HistoryCard";
import { LoadCard } from "./LoadCard";
import { PartitionDialog } from "./PartitionDialog";
import { SliceMap } from "./SliceMap";
import { queryOptionsOf, targetOf, type GpuTarget } from "./target";

/** The daemon does not observe during a run or a pause, so its answer can be older than this. */
const OLD_OBSERVATION_SECONDS = 90;

async function readGpu(target: GpuTarget) {
  const call = api.GET("/v1/gpus/{name}", target.call);
  const gpu = await documentOf(call);
  return { gpu, ageSeconds: Number((await call).response.headers.get("Age")) };
}

export function GpuPage({
  caller,
  host,
  address,
}: {
  caller: Caller;
  host: string;
  address: string;
}) {
  const target = targetOf(caller, host, address);
  const query = useQuery({ ...queryOptionsOf(target, "status"), queryFn: () => readGpu(target) });
  const map = useQuery({
    ...queryOptionsOf(target, "map"),
    queryFn: () => documentOf(api.GET("/v1/gpus/{name}/map", target.call)),
  });
  const [dialog, setDialog] = useState<"cordon" | "uncordon" | "drain" | "partition">();
  const close = () => setDialog(undefined);
  const gpu = query.data?.gpu;
  const status = gpu?.vgpuctl;
  const subtitle = (
    <>
      <a href="#/fleet">Fleet</a> /{" "}
      {joinFacts(host, status?.model, status?.pool && `pool ${status.pool}`)}
    </>
  );
  const actions = caller.administrator && status && (
    <>
      <button onClick={() => setDialog(status.cordoned ? "uncordon" : "cordon")}>
        {status.cordoned ? "Uncordon" : "Cordon"}
      </button>
      <button onClick={() => setDialog("drain")}>Drain</button>
      <button onClick={() => setDialog("partition")}>Partition</button>
    </>
  );
  return (
    <Page title={`GPU ${address}`} subtitle={subtitle} actions={actions}>
      <QueryView query={query} what="the GPU">
        {({ gpu, ageSeconds }) => (
          <>
            {map.data?.paused && (
              <Note
                tone="warning"
                message="vgpuctl is paused on this host, so the GPU shows as it was before. `vgpuctl resume` ends the pause."
              />
            )}
            {ageSeconds > OLD_OBSERVATION_SECONDS && (
              <Note
                tone="waiting"
                message={`The daemon last observed this GPU ${formatDuration(ageSeconds)} ago.`}
              />
            )}
            <Card
              title="Slice map"
              aside={
                <span class="badges">
                  <GpuBadges {...gpu.vgpuctl} health={gpu.vgpuctl.health.state} />
                </span>
              }
            >
              <QueryView query={map} what="the map" isQuiet={query.isError}>
                {(data) => <SliceMap map={data} />}
              </QueryView>
            </Card>
            <div class="columns">
              <HealthCard gpu={gpu} />
              <LoadCard map={map.data} readAt={map.dataUpdatedAt} />
            </div>
            <GuestsCard status={gpu.vgpuctl} map={map.data} />
            <HistoryCard target={target} isQuiet={query.isError} />
          </>
        )}
      </QueryView>
      {(dialog === "cordon" || dialog === "uncordon") && (
        <CordonDialog target={target} verb={dialog} onClose={close} />
      )}
      {dialog === "drain" && status && (
        <DrainDialog target={target} isCordoned={status.cordoned} onClose={close} />
      )}
      {dialog === "partition" && gpu && (
        <PartitionDialog target={target} gpu={gpu} onClose={close} />
      )}
    </Page>
  );
}
