import type { Gpu } from "../api/types";
import { Card } from "../components/Card";
import { Note, ProblemNotes } from "../components/ProblemNote";
import { formatMemory, formatTime, joinFacts } from "../format";

export function HealthCard({ gpu }: { gpu: Gpu }) {
  const { health, problems, driver, mig_mode, vfs } = gpu.vgpuctl;
  const bytes = gpu.properties.partitionDetails?.totalVram;
  // A problem may only repeat a fault.
  const others = problems.filter(
    (problem) => !health.faults.some((fault) => problem.message.includes(fault.message)),
  );
  return (
    <Card title="Health">
      {health.state === "ok" && <Note tone="good" message="The GPU has no fault." />}
      {health.faults.map((fault) => (
        <Note
          key={fault.code}
          tone={health.state === "failed" ? "bad" : "warning"}
          heading={`${fault.code}, since ${formatTime(fault.time)}`}
          message={fault.message}
          remedy={fault.remedy}
        />
      ))}
      <ProblemNotes problems={others} />
      <dl class="facts">
        <div>
          <dt>Driver</dt>
          <dd>{joinFacts(driver, gpu.properties.hostDriverVersion) || "None"}</dd>
        </div>
        <div>
          <dt>Memory</dt>
          <dd>{bytes ? formatMemory(Number(bytes) / 2 ** 20) : "Unknown"}</dd>
        </div>
        <div>
          <dt>MIG</dt>
          <dd>{mig_mode ? "On" : "Off"}</dd>
        </div>
        <div>
          <dt>VFs</dt>
          <dd>{vfs}</dd>
        </div>
      </dl>
    </Card>
  );
}
