import { useQuery } from "@tanstack/preact-query";
import { useMemo } from "preact/hooks";
import { api, documentOf } from "../api/client";
import { POLL } from "../api/polling";
import type { Fleet } from "../api/types";
import { Page } from "../components/Page";
import { QueryView } from "../components/QueryView";
import { Stats, type Stat } from "../components/Stats";
import { formatNumber } from "../format";
import { rankFleet, type Concern } from "./attention";
import { AttentionCard } from "./AttentionCard";
import { HostsCard } from "./HostsCard";

function statsOf(fleet: Fleet, concerns: Concern[]): Stat[] {
  const gpus = fleet.hosts.flatMap((host) => host.gpus);
  const silent = fleet.hosts.filter((host) => host.silent).length;
  const healthy = gpus.filter((gpu) => gpu.health === "ok").length;
  const devices = gpus.reduce((sum, gpu) => sum + gpu.devices, 0);
  const inUse = gpus.reduce((sum, gpu) => sum + gpu.devices_in_use, 0);
  const serious = concerns.filter((concern) => concern.tone === "bad").length;
  return [
    {
      label: "Hosts",
      value: formatNumber(fleet.hosts.length),
      detail: silent > 0 ? `${silent} silent` : "all reporting",
    },
    { label: "GPUs", value: formatNumber(gpus.length), detail: `${formatNumber(healthy)} healthy` },
    { label: "Devices in use", value: formatNumber(inUse), detail: `of ${formatNumber(devices)}` },
    {
      label: "Problems",
      value: formatNumber(concerns.length),
      detail: `${formatNumber(serious)} serious`,
    },
  ];
}

function FleetView({ fleet }: { fleet: Fleet }) {
  const { hosts, concerns } = useMemo(() => rankFleet(fleet), [fleet]);
  return (
    <>
      <Stats stats={statsOf(fleet, concerns)} />
      <AttentionCard concerns={concerns} />
      <HostsCard hosts={hosts} />
    </>
  );
}

export function FleetPage() {
  const query = useQuery({
    queryKey: ["fleet"],
    queryFn: () => documentOf(api.GET("/v1/fleet")),
    refetchInterval: POLL.fleet,
  });
  return (
    <Page title="Fleet" subtitle={`Every host and GPU of ${query.data?.name ?? "the fleet"}`}>
      <QueryView query={query} what="the fleet">
        {(fleet) => <FleetView fleet={fleet} />}
      </QueryView>
    </Page>
  );
}
