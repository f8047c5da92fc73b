// This module decides what needs attention, and in which order.

import type { Fleet, FleetGpu, FleetHost, Problem } from "../api/types";
import type { Tone } from "../components/Icon";
import { PROBLEM_TONES } from "../components/ProblemNote";

export interface Concern {
  tone: Tone;
  message: string;
  remedy: string;
  host?: string;
  gpu?: string;
}

export interface RankedHost {
  host: FleetHost;
  concerns: Concern[];
}

const RANKS: Record<Tone, number> = {
  bad: 0,
  warning: 1,
  waiting: 2,
  info: 3,
  neutral: 4,
  good: 5,
};
const NAME_ORDER = new Intl.Collator("en", { numeric: true });

function concernOf({ kind, message, remedy }: Problem): Concern {
  return { tone: PROBLEM_TONES[kind], message, remedy };
}

function worstFirst(concerns: Concern[]): Concern[] {
  return concerns.sort((a, b) => RANKS[a.tone] - RANKS[b.tone]);
}

function gpuConcerns(gpu: FleetGpu): Concern[] {
  const concerns = gpu.problems.map(concernOf);
  if (gpu.health === "failed") {
    for (const concern of concerns) concern.tone = "bad";
  }
  // Another host may keep its problems from a reader, and a pending GPU has none.
  if (concerns.length === 0 && gpu.health !== "ok") {
    concerns.push({
      tone: gpu.health === "failed" ? "bad" : "warning",
      message: `its health is ${gpu.health}`,
      remedy: "run `vgpuctl status` on its host",
    });
  }
  if (concerns.length === 0 && gpu.state !== "converged" && gpu.state !== "unmanaged") {
    concerns.push({
      tone: "warning",
      message: `its state is ${gpu.state}`,
      remedy: "run `vgpuctl plan` on its host",
    });
  }
  if (gpu.cordoned) {
    concerns.push({
      tone: "info",
      message: "it is cordoned, and takes no new guest",
      remedy: "uncordon it once the work on it is done",
    });
  }
  return concerns.map((concern) => ({ ...concern, gpu: gpu.pci_address }));
}

function rankHost(host: FleetHost): RankedHost {
  const concerns = [...host.problems.map(concernOf), ...host.gpus.flatMap(gpuConcerns)];
  return {
    host,
    concerns: worstFirst(concerns.map((concern) => ({ ...concern, host: host.name }))),
  };
}

/** Gives the hosts and all concerns, each with the worst first. */
export function rankFleet(fleet: Fleet) {
  const rankOf = ({ concerns }: RankedHost) => RANKS[concerns[0]?.tone ?? "good"];
  const hosts = fleet.hosts.map(rankHost);
  hosts.sort((a, b) => rankOf(a) - rankOf(b) || NAME_ORDER.compare(a.host.name, b.host.name));
  const concerns = [...fleet.problems.map(concernOf), ...hosts.flatMap((host) => host.concerns)];
  return { hosts, concerns: worstFirst(concerns) };
}
