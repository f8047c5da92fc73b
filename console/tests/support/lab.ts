import { writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { BINARY, CHECKOUT, runProgram, SimHost } from "./host";
import { OTHER_USER } from "./other-user";

export const MIG_GPU = "0000:10:00.0";
export const SLICED_GPU = "0000:20:00.0";
export const POOL_GPU = "0000:30:00.0";
export const SPARE_GPU = "0000:40:00.0";

const MODELS = ["a100-80gb", "l40s", "a100-80gb", "l4"];

function configOf(allocator: string): string {
  return `
[[vgpu_definitions]]
pci_address = "${MIG_GPU}"
vgpus = { "A100D-2-20C" = 3, "A100D-1-10C" = 1 }

[[vgpu_definitions]]
pci_address = "${SLICED_GPU}"
vgpus = { "L40S-12Q" = 4 }

[[pools]]
name = "lab"
allocator = "${allocator}"
gpus = ["${POOL_GPU}"]
users = ["${OTHER_USER.uid}"]
clients = ["alice", "bob"]
quota = { duration = "1d", book_ahead = "7d" }
grace = 0
start = ["/usr/share/vgpuctl/start-guest"]
guests = { "${OTHER_USER.uid}" = ["own-vm"] }
`;
}

const CLUSTER_CONFIG = `
[cluster]
name = "lab"
kubeconfig = "/etc/vgpuctl/kubeconfig"
heartbeat = "2s"
`;

/** A test has these hosts, and this store, to itself. */
export class Lab {
  private hosts: SimHost[] = [];
  private hasStore = false;

  constructor(private dir: string) {}

  private async addHost(name: string, config: string): Promise<SimHost> {
    const host = new SimHost(join(this.dir, name));
    this.hosts.push(host);
    await host.init(name, MODELS, config);
    return host;
  }

  private async tool(program: string, ...words: string[]): Promise<string> {
    const path = [
      join(CHECKOUT, "target/cluster/bin"),
      join(CHECKOUT, "scripts"),
      process.env.PATH,
    ];
    const env = { PATH: path.join(delimiter), HOME: this.dir };
    return (await runProgram(program, words, { cwd: this.dir, env })).stdout;
  }

  async startHost(): Promise<SimHost> {
    const host = await this.addHost("gpu01", configOf("host"));
    await host.startDaemon();
    return host;
  }

  /** Gives the hosts by name. */
  async startCluster<Name extends string>(...names: Name[]): Promise<Record<Name, SimHost>> {
    this.hasStore = true;
    await this.tool("cluster-store.sh", "start", "store");
    writeFileSync(
      join(this.dir, "manifests"),
      await this.tool(BINARY, "cluster", "manifests", "--name", "lab", ...names),
    );
    const kubectl = (words: string) =>
      this.tool("kubectl", "--kubeconfig=store/admin.kubeconfig", ...words.split(" "));
    await kubectl("apply -f manifests");
    await kubectl("wait --for condition=established crd --all --timeout 120s");
    const hosts = {} as Record<Name, SimHost>;
    for (const name of names) {
      const host = await this.addHost(name, CLUSTER_CONFIG + configOf("cluster"));
      host.write(
        "etc/vgpuctl/kubeconfig",
        await this.tool("cluster-store.sh", "kubeconfig", "store", "lab", name),
      );
      await host.startDaemon();
      hosts[name] = host;
    }
    return hosts;
  }

  async stop() {
    for (const host of this.hosts) {
      await host.stopConsoles();
      await host.stopDaemon();
    }
    if (this.hasStore) await this.tool("cluster-store.sh", "stop", "store");
  }
}
