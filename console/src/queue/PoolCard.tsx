import type { Pool } from "../api/types";
import { Card } from "../components/Card";
import { Meter } from "../components/Meter";
import { formatCount, formatDuration, formatMemory, formatTime, joinFacts } from "../format";

function describeQuota({ devices, memory_gb, duration_seconds }: Pool["quota"]): string {
  return joinFacts(
    devices != null && formatCount(devices, "device"),
    memory_gb != null && `${memory_gb} GB`,
    duration_seconds != null && formatDuration(duration_seconds),
  );
}

export function PoolCard({ pool }: { pool: Pool }) {
  const use = (
    <span class="muted">
      {formatMemory(pool.allocated_mib)} of {formatMemory(pool.memory_mib)} taken
    </span>
  );
  return (
    <Card title={`Pool ${pool.name}`} aside={use}>
      <Meter value={pool.allocated_mib} total={pool.memory_mib} />
      <dl class="facts">
        <div>
          <dt>Holding</dt>
          <dd>{pool.requests.holding ?? 0}</dd>
        </div>
        <div>
          <dt>Queued</dt>
          <dd>{pool.requests.queued ?? 0}</dd>
        </div>
        <div>
          <dt>Next start</dt>
          <dd>{pool.next_start ? formatTime(pool.next_start) : "None"}</dd>
        </div>
        <div>
          <dt>Quota</dt>
          <dd>{describeQuota(pool.quota) || "None"}</dd>
        </div>
      </dl>
    </Card>
  );
}
