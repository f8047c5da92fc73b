import type { PoolRequest } from "../api/types";
import { Badge } from "../components/Badge";
import { Paged } from "../components/Paged";
import { ProblemNotes } from "../components/ProblemNote";
import { Table, type Column } from "../components/Table";
import { formatDuration, joinFacts } from "../format";
import { describeDevices, describeState, describeTime } from "./describe";

export interface RequestAction {
  verb: "extend" | "release";
  request: PoolRequest;
}

function State({ request }: { request: PoolRequest }) {
  const { tone, label } = describeState(request);
  return (
    <>
      <Badge tone={tone}>{label}</Badge>
      <small>
        {joinFacts(
          request.position != null && `place ${request.position}`,
          request.awaits_start && "its guest is starting",
        )}
      </small>
    </>
  );
}

function Devices({ request }: { request: PoolRequest }) {
  const guest = request.guest && <small>for {request.guest}</small>;
  if (request.devices.length === 0)
    return (
      <>
        {describeDevices(request)}
        {guest}
      </>
    );
  return (
    <>
      <details>
        <summary>{describeDevices(request)}</summary>
        {request.devices.map((device, index) => (
          <small key={index} class="mono">
            {joinFacts(
              device.host,
              device.parent,
              device.uuid,
              ...device.guests.map(({ name }) => name),
            )}
          </small>
        ))}
      </details>
      {guest}
    </>
  );
}

const COLUMNS: Column<PoolRequest>[] = [
  {
    title: "Request",
    cell: (request) => (
      <>
        <strong>{request.id}</strong> {request.owner}
        <small>{joinFacts(`pool ${request.pool}`, request.template)}</small>
      </>
    ),
  },
  { title: "State", cell: (request) => <State request={request} /> },
  { title: "Devices", cell: (request) => <Devices request={request} /> },
  {
    title: "When",
    cell: (request) => (
      <>
        {describeTime(request)}
        <small>
          {formatDuration(request.duration_seconds)} at priority {request.priority}
        </small>
        <ProblemNotes problems={request.problems} />
      </>
    ),
  },
];

interface RequestTableProps {
  requests: PoolRequest[];
  what: string;
  onAction?: (action: RequestAction) => void;
}

export function RequestTable({ requests, what, onAction }: RequestTableProps) {
  const actions: Column<PoolRequest> = {
    title: "Actions",
    align: "end",
    cell: (request) => (
      <div class="actions">
        {request.state === "holding" && (
          <button
            class="small"
            aria-label={`Extend request ${request.id}`}
            onClick={() => onAction?.({ verb: "extend", request })}
          >
            Extend
          </button>
        )}
        <button
          class="small"
          aria-label={`Release request ${request.id}`}
          onClick={() => onAction?.({ verb: "release", request })}
        >
          Release
        </button>
      </div>
    ),
  };
  const columns = onAction ? [...COLUMNS, actions] : COLUMNS;
  return (
    <Paged items={requests} size={15} what={what}>
      {(shown) => <Table columns={columns} rows={shown} keyOf={(request) => request.id} />}
    </Paged>
  );
}
