import type { Job } from "../api/types";
import { Note, ProblemNotes } from "../components/ProblemNote";
import { describeStep, isDestructive } from "./steps";

/** Shows a job's plan, or what it has done. */
export function JobView({ job }: { job: Job }) {
  const { deploymentMode, status, error, reportedProperties: reported } = job.properties;
  const isPlan = deploymentMode === "Validate";
  const gpus = (isPlan ? reported.validationStatus : reported.deploymentStatus).steps ?? [];
  const hasGpuProblems = gpus.some((gpu) => gpu.vgpuctl.problems.length > 0);
  return (
    <>
      {status === "InProgress" && (
        <Note
          tone="waiting"
          message={
            isPlan
              ? "The daemon is planning."
              : `The job is ${reported.percentComplete}% done, and goes on if you close this.`
          }
        />
      )}
      {status === "Succeeded" && (
        <Note
          tone={isPlan ? "info" : "good"}
          message={isPlan ? "This is the plan. Nothing has changed yet." : "The job has succeeded."}
        />
      )}
      {status === "Failed" && <h3>{isPlan ? "The job cannot run" : "The job has failed"}</h3>}
      {error && !hasGpuProblems && <ProblemNotes problems={error.details} />}
      {gpus.map(({ vgpuctl: gpu, status: gpuStatus }) => (
        <div key={gpu.pci_address} class="inset stack tight">
          <h3 class="mono">{gpu.pci_address}</h3>
          {gpuStatus === "Success" && gpu.steps.length === 0 && <p>It needs no change.</p>}
          <ol class="steps">
            {gpu.steps.map((step, index) => (
              <li key={index} class={isDestructive(step) ? "destructive" : undefined}>
                {describeStep(step)}
              </li>
            ))}
          </ol>
          <ProblemNotes problems={gpu.problems} />
        </div>
      ))}
    </>
  );
}
