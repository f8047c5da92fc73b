import type { FleetGpu } from "../api/types";
import { Badge } from "../components/Badge";
import type { Tone } from "../components/Icon";

const STATE_TONES: Record<FleetGpu["state"], Tone> = {
  converged: "good",
  pending: "waiting",
  blocked: "warning",
  invalid: "bad",
  failed: "bad",
  missing: "bad",
  orphaned: "warning",
  unmanaged: "neutral",
};

/** Bad health or a cordon stands in place of a state that would look fine. */
export function GpuBadges({
  state,
  health,
  cordoned,
}: Pick<FleetGpu, "state" | "health" | "cordoned">) {
  const isStateShown =
    (health === "ok" && !cordoned) || !["converged", "unmanaged", health].includes(state);
  return (
    <>
      {health !== "ok" && <Badge tone={health === "failed" ? "bad" : "warning"}>{health}</Badge>}
      {isStateShown && <Badge tone={STATE_TONES[state]}>{state}</Badge>}
      {cordoned && <Badge tone="info">cordoned</Badge>}
    </>
  );
}
