import { useState } from "preact/hooks";
import type { FleetGpu, FleetHost } from "../api/types";
import { Badge } from "../components/Badge";
import { Card } from "../components/Card";
import { Empty } from "../components/Empty";
import { SelectField, TextField } from "../components/Field";
import { Meter } from "../components/Meter";
import { Paged } from "../components/Paged";
import { formatCount, formatDuration, joinFacts } from "../format";
import { GpuBadges } from "../gpu/GpuBadges";
import { gpuLink } from "../route";
import type { RankedHost } from "./attention";

function GpuTile({ host, gpu }: { host: string; gpu: FleetGpu }) {
  const withoutVgpus =
    gpu.mig_instances > 0 ? formatCount(gpu.mig_instances, "MIG instance") : "No devices";
  const use = gpu.devices > 0 ? `${gpu.devices_in_use} of ${gpu.devices} in use` : withoutVgpus;
  return (
    <a class="tile" href={gpuLink(host, gpu.pci_address)}>
      <strong>{gpu.model?.replace(/^NVIDIA /, "") ?? "Unknown model"}</strong>
      <span class="tile-head">
        <span class="mono muted">{gpu.pci_address}</span>
        <span class="badges">
          <GpuBadges {...gpu} />
        </span>
      </span>
      <Meter value={gpu.devices_in_use} total={gpu.devices} />
      <span class="muted">{joinFacts(use, gpu.pool && `pool ${gpu.pool}`)}</span>
    </a>
  );
}

function HostRow({ host }: { host: FleetHost }) {
  return (
    <li class="host">
      <div class="host-name">
        <h3>{host.name}</h3>
        <span class="muted">{formatCount(host.gpus.length, "GPU")}</span>
        {host.silent && (
          <Badge tone="bad">{`silent for ${formatDuration(host.age_seconds)}`}</Badge>
        )}
        {host.paused && <Badge tone="warning">paused</Badge>}
      </div>
      <div class="tiles">
        {host.gpus.map((gpu) => (
          <GpuTile key={gpu.pci_address} host={host.name} gpu={gpu} />
        ))}
      </div>
    </li>
  );
}

function hasWords(host: FleetHost, words: string[]): boolean {
  if (words.length === 0) return true;
  const gpus = host.gpus.map((gpu) =>
    joinFacts(
      gpu.pci_address,
      gpu.model,
      gpu.pool,
      gpu.state,
      gpu.health,
      gpu.cordoned && "cordoned",
    ),
  );
  const text = joinFacts(
    host.name,
    host.silent && "silent",
    host.paused && "paused",
    ...gpus,
  ).toLowerCase();
  return words.every((word) => text.includes(word));
}

export function HostsCard({ hosts }: { hosts: RankedHost[] }) {
  const [filter, setFilter] = useState("");
  const [scope, setScope] = useState("all");
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  const matching = hosts.filter(
    ({ host, concerns }) => (scope === "all" || concerns.length > 0) && hasWords(host, words),
  );
  const controls = (
    <div class="controls inline">
      <TextField
        label="Filter"
        type="search"
        placeholder="Host, model, pool or state"
        value={filter}
        onChange={setFilter}
      />
      <SelectField
        label="Show"
        value={scope}
        onChange={setScope}
        choices={[
          { value: "all", label: "All hosts" },
          { value: "problems", label: "With problems" },
        ]}
      />
    </div>
  );
  return (
    <Card title="Hosts" aside={controls}>
      {hosts.length === 0 && <Empty title="No host has reported yet" />}
      {hosts.length > 0 && matching.length === 0 && (
        <Empty title="No host matches">Change the filter to see more.</Empty>
      )}
      <Paged key={`${scope} ${filter}`} items={matching} size={20} what="hosts">
        {(shown) => (
          <ul>
            {shown.map(({ host }) => (
              <HostRow key={host.name} host={host} />
            ))}
          </ul>
        )}
      </Paged>
    </Card>
  );
}
