import { useMutation } from "@tanstack/preact-query";
import { api, documentOf } from "../api/client";
import { refresh } from "../api/polling";
import type { CordonResult } from "../api/types";
import { ProblemNotes, Prose } from "../components/ProblemNote";
import type { GpuTarget } from "./target";

export type CordonVerb = "cordon" | "uncordon";

export function useCordon(target: GpuTarget, verb: CordonVerb) {
  return useMutation({
    mutationFn: () => documentOf(api.POST(`/v1/gpus/{name}/${verb}`, target.call)),
    onSuccess: () => refresh("gpu", "fleet"),
  });
}

/** Shows what the operator still has to do, such as restarting Nova. */
export function CordonNotes({ result }: { result: Pick<CordonResult, "to_do" | "problems"> }) {
  return (
    <>
      {result.to_do.length > 0 && (
        <div class="inset stack tight">
          <h3>Still to do</h3>
          <ol class="steps">
            {result.to_do.map((task) => (
              <li key={task}>
                <Prose text={task} />
              </li>
            ))}
          </ol>
        </div>
      )}
      <ProblemNotes problems={result.problems} />
    </>
  );
}
