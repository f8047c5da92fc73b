import { POLL } from "../api/polling";
import type { Caller } from "../api/types";

/** This says how to reach one GPU, which may be on another host of the cluster. */
export interface GpuTarget {
  host: string;
  address: string;
  headers: Record<string, string>;
  /** These are the options of a call to one of the GPU's own routes. */
  call: { params: { path: { name: string } }; headers: Record<string, string> };
  pollMs: number;
}

export function targetOf(caller: Caller, host: string, address: string): GpuTarget {
  const isLocal = host === caller.host;
  const headers: Record<string, string> = isLocal ? {} : { "vgpuctl-host": host };
  return {
    host,
    address,
    headers,
    call: { params: { path: { name: address } }, headers },
    pollMs: isLocal ? POLL.host : POLL.cluster,
  };
}

export function queryOptionsOf(target: GpuTarget, part: string) {
  return { queryKey: ["gpu", target.host, target.address, part], refetchInterval: target.pollMs };
}
