import { announce } from "../components/Announcer";
import { Dialog } from "../components/Dialog";
import { CordonNotes, useCordon, type CordonVerb } from "./cordon";
import type { GpuTarget } from "./target";

const WORDS = {
  cordon: {
    label: "Cordon",
    effect: "Nova, the pools and Kubernetes will give this GPU to no new guest. Its guests stay.",
  },
  uncordon: { label: "Uncordon", effect: "This GPU will be offered to new guests again." },
};

export function CordonDialog({
  target,
  verb,
  onClose,
}: {
  target: GpuTarget;
  verb: CordonVerb;
  onClose: () => void;
}) {
  const change = useCordon(target, verb);
  const { label, effect } = WORDS[verb];
  const done = `${target.address} is ${verb}ed.`;
  const run = () =>
    change.mutate(undefined, {
      onSuccess(result) {
        if (result.to_do.length > 0 || result.problems.length > 0) return;
        announce(done);
        onClose();
      },
    });
  const action = { label, run, isReady: !change.isPending, isDestructive: verb === "cordon" };
  return (
    <Dialog
      title={`${label} ${target.address} on ${target.host}`}
      action={change.data ? undefined : action}
      error={change.error}
      onClose={onClose}
    >
      <p>{change.data ? done : effect}</p>
      {change.data && <CordonNotes result={change.data} />}
    </Dialog>
  );
}
