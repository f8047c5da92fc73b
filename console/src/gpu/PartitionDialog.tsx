import { useState } from "preact/hooks";
import type { Gpu } from "../api/types";
import { Dialog, type DialogAction } from "../components/Dialog";
import { choicesOf, SelectField, TextField } from "../components/Field";
import { usePartitionJob } from "./job";
import { JobView } from "./JobView";
import type { GpuTarget } from "./target";

export function PartitionDialog({
  target,
  gpu,
  onClose,
}: {
  target: GpuTarget;
  gpu: Gpu;
  onClose: () => void;
}) {
  const counts = (gpu.properties.partitionDetails?.validPartitionCount ?? [])
    .toSorted((a, b) => a - b)
    .map(String);
  const [count, setCount] = useState(counts[0] ?? "1");
  const [scope, setScope] = useState("gpu");
  const plan = usePartitionJob(target);
  const deployment = usePartitionJob(target);
  const partitionCount = Number(count);

  // A plan holds only for the choices from which it was made.
  const choose = (set: (value: string) => void) => (value: string) => {
    set(value);
    plan.start.reset();
    deployment.start.reset();
  };

  function nextAction(): DialogAction | undefined {
    if (deployment.job) return undefined;
    if (plan.job?.properties.status === "Succeeded") {
      const { gpus, jobId } = plan.job.properties;
      const run = () =>
        deployment.start.mutate({
          properties: { deploymentMode: "Deploy", partitionCount, gpus },
          key: `deploy-${jobId}`,
        });
      return {
        label: "Apply the plan",
        isDestructive: true,
        isReady: !deployment.start.isPending,
        run,
      };
    }
    const gpus = scope === "gpu" ? [target.address] : undefined;
    const run = () =>
      plan.start.mutate({
        properties: { deploymentMode: "Validate", partitionCount, gpus },
        key: crypto.randomUUID(),
      });
    return {
      label: "Show the plan",
      isReady: !plan.start.isPending && plan.status !== "InProgress",
      run,
    };
  }

  const job = deployment.job ?? plan.job;
  const countField = { label: "vGPUs on each GPU", value: count, onChange: choose(setCount) };
  return (
    <Dialog
      title={`Partition ${target.address} on ${target.host}`}
      action={nextAction()}
      error={deployment.error ?? plan.error}
      onClose={onClose}
    >
      <p>
        A job cuts a GPU into equal vGPUs. It removes idle devices that are in the way, and never
        takes one from a guest.
      </p>
      {!deployment.job && !deployment.start.isPending && (
        <div class="fields">
          {counts.length > 0 ? (
            <SelectField {...countField} choices={choicesOf(counts)} />
          ) : (
            <TextField {...countField} type="number" required />
          )}
          <SelectField
            label="GPUs"
            value={scope}
            onChange={choose(setScope)}
            choices={[
              { value: "gpu", label: "This GPU" },
              { value: "host", label: "All of this host's outside pools" },
            ]}
          />
        </div>
      )}
      <div class="stack tight" aria-live="polite">
        {job && <JobView job={job} />}
      </div>
    </Dialog>
  );
}
