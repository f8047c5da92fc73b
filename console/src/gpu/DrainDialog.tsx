import { useQuery } from "@tanstack/preact-query";
import { api, documentOf } from "../api/client";
import { Dialog } from "../components/Dialog";
import { Note, ProblemNotes } from "../components/ProblemNote";
import { QueryView } from "../components/QueryView";
import { CordonNotes, useCordon } from "./cordon";
import { queryOptionsOf, type GpuTarget } from "./target";

export function DrainDialog({
  target,
  isCordoned,
  onClose,
}: {
  target: GpuTarget;
  isCordoned: boolean;
  onClose: () => void;
}) {
  const cordon = useCordon(target, "cordon");
  const query = useQuery({
    ...queryOptionsOf(target, "drain"),
    queryFn: () => documentOf(api.GET("/v1/gpus/{name}/drain", target.call)),
    gcTime: 0,
  });
  const hasBegun = isCordoned || cordon.isSuccess;
  const action = {
    label: "Cordon and drain",
    isDestructive: true,
    isReady: !cordon.isPending,
    run: () => cordon.mutate(),
  };
  return (
    <Dialog
      title={`Drain ${target.address} on ${target.host}`}
      action={hasBegun ? undefined : action}
      error={cordon.error}
      onClose={onClose}
    >
      <p>
        {hasBegun
          ? "The GPU is cordoned."
          : "Draining cordons the GPU, and waits until it is empty."}{" "}
        vgpuctl stops no guest itself.
      </p>

      <div class="stack tight" aria-live="polite">
        <QueryView query={query} what="the GPU's users">
          {(drain) => (
            <>
              {drain.drained && (
                <Note
                  tone={drain.to_do.length > 0 ? "info" : "good"}
                  message={
                    drain.to_do.length > 0
                      ? "The GPU has no user left. Nova keeps scheduling onto it until you have taken these steps."
                      : "The GPU is drained."
                  }
                />
              )}
              {!drain.drained && (
                <h3>
                  {drain.users.length > 0 ? "These have to leave" : "Nothing is known to use it"}
                </h3>
              )}
              {drain.users.map((user) => (
                <div key={`${user.kind} ${user.name}`} class="inset">
                  <p>
                    {user.kind} <strong>{user.name}</strong>
                    <small>{user.detail}</small>
                  </p>
                  {user.command && <code class="command">{user.command}</code>}
                </div>
              ))}
              <CordonNotes result={drain} />
            </>
          )}
        </QueryView>
      </div>
      {cordon.data && <ProblemNotes problems={cordon.data.problems} />}
    </Dialog>
  );
}
