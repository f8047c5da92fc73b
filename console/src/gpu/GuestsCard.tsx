import type { GpuMap, GpuStatus, Guest, UseKind } from "../api/types";
import { Badge } from "../components/Badge";
import { Card } from "../components/Card";
import { Empty } from "../components/Empty";
import type { Tone } from "../components/Icon";
import { Meter } from "../components/Meter";
import { Table, type Column } from "../components/Table";
import { formatMemory, joinFacts } from "../format";

const USE_TONES: Record<UseKind, Tone> = {
  held: "good",
  claimed: "waiting",
  unknown: "warning",
  idle: "neutral",
};

interface DeviceRow {
  type_name: string;
  parent: string;
  uuid?: string | null;
  use: UseKind;
  guests: Guest[];
  cordoned?: boolean;
  load?: GpuMap["vgpu_loads"][number];
}

function GuestName({ guest }: { guest: Guest }) {
  const { platform } = guest;
  const detail = joinFacts(
    platform?.kind === "nova" && `in project ${platform.project}, as ${guest.name}`,
    platform?.kind === "proxmox" && `VM ${platform.vmid}`,
    !guest.running && "shut off",
  );
  return (
    <p>
      <strong>{platform?.kind === "nova" ? platform.instance : guest.name}</strong>
      <small>{detail}</small>
    </p>
  );
}

function Load({ load }: Pick<DeviceRow, "load">) {
  if (load?.percent == null) return <span class="muted">No reading</span>;
  const bytes = load.framebuffer_used_bytes;
  return (
    <>
      {joinFacts(`${load.percent}%`, bytes != null && formatMemory(bytes / 2 ** 20))}
      <Meter value={load.percent} total={100} />
    </>
  );
}

const COLUMNS: Column<DeviceRow>[] = [
  {
    title: "Guest",
    cell: ({ guests }) =>
      guests.length > 0 ? (
        guests.map((guest, index) => <GuestName key={index} guest={guest} />)
      ) : (
        <span class="muted">None</span>
      ),
  },
  {
    title: "Use",
    cell: (row) => (
      <span class="badges">
        <Badge tone={USE_TONES[row.use]}>{row.use}</Badge>
        {row.cordoned && <Badge tone="info">cordoned</Badge>}
      </span>
    ),
  },
  { title: "Type", cell: (row) => row.type_name },
  {
    title: "Device",
    cell: (row) => (
      <span class="mono">
        {row.parent}
        <small>{row.uuid}</small>
      </span>
    ),
  },
  { title: "Load", cell: (row) => <Load load={row.load} /> },
];

export function GuestsCard({ status, map }: { status: GpuStatus; map?: GpuMap }) {
  const keyOf = (row: DeviceRow) => row.uuid ?? row.parent;
  const rows: DeviceRow[] = status.vgpus.map((vgpu) => ({
    ...vgpu,
    load: map?.vgpu_loads.find((load) => load.device === keyOf(vgpu)),
  }));
  if (status.passthrough)
    rows.push({ ...status.passthrough, type_name: "The whole GPU", parent: status.pci_address });
  return (
    <Card title="Guests">
      {rows.length > 0 ? (
        <Table columns={COLUMNS} rows={rows} keyOf={keyOf} />
      ) : (
        <Empty title="The GPU has no vGPUs">
          {status.pool && "Its pool creates them when they are requested."}
        </Empty>
      )}
    </Card>
  );
}
