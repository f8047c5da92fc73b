// This module runs the real binary on simulated hosts.

import { execFile, spawn, type ChildProcess } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, mkdirSync, writeFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { expect } from "@playwright/test";
import { OTHER_USER } from "./other-user";

export const CHECKOUT = fileURLToPath(new URL("../../..", import.meta.url));
export const BINARY = resolve(CHECKOUT, process.env.CARGO_TARGET_DIR ?? "target", "debug/vgpuctl");
export const runProgram = promisify(execFile);

/** Alice and Bob are readers who may use the pool. */
export type Client = "alice" | "bob" | "viewer" | "admin";

export function tokenOf(client: Client): string {
  return `${client}-0123456789abcdef`;
}

const API_CONFIG = `
[api]
listen = "127.0.0.1:0"
certificate_file = "/tls/server.pem"
key_file = "/tls/server.key"
client_ca_file = "/tls/authority.pem"
refresh = 1
readers = ["root"]
clients = [
  { name = "alice", role = "reader", token_file = "/tls/alice" },
  { name = "bob", role = "reader", token_file = "/tls/bob" },
  { name = "viewer", role = "reader", token_file = "/tls/viewer" },
  { name = "admin", role = "administrator", token_file = "/tls/admin" },
  { name = "operator", role = "administrator" },
]
`;

async function end(child: ChildProcess | undefined) {
  if (!child || child.exitCode !== null || child.signalCode !== null) return;
  child.kill("SIGKILL");
  await once(child, "exit");
}

export class SimHost {
  /** This is the TLS listener's. */
  url = "";
  private daemon?: ChildProcess;
  private consoles: ChildProcess[] = [];

  constructor(readonly dir: string) {}

  /** Each GPU is a model, which gets the next of the addresses 0000:10:00.0, 0000:20:00.0 and so on. */
  async init(name: string, models: string[], config: string) {
    const gpus = models.map((model, index) => `--gpu=${model}@0000:${index + 1}0:00.0`);
    await this.run("sim", "init", "--hostname", name, ...gpus);
    this.write("etc/vgpuctl/config.toml", config + API_CONFIG);
    for (const client of ["alice", "bob", "viewer", "admin"] as const)
      this.write(`tls/${client}`, tokenOf(client));
    await this.makeCertificate("server", "-subj /CN=localhost");
    await this.makeCertificate("authority", "-subj /CN=authority");
    await this.makeCertificate(
      "operator",
      "-subj /CN=operator -CA authority.pem -CAkey authority.key -addext basicConstraints=CA:FALSE",
    );
  }

  private async makeCertificate(name: string, options: string) {
    const command = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout ${name}.key -out ${name}.pem ${options}`;
    await runProgram("openssl", command.split(" "), { cwd: join(this.dir, "tls") });
  }

  write(path: string, text: string) {
    const file = join(this.dir, path);
    mkdirSync(dirname(file), { recursive: true });
    writeFileSync(file, text, { mode: path.endsWith(".toml") ? 0o644 : 0o600 });
  }

  async run(...words: string[]): Promise<string> {
    return (await runProgram(BINARY, ["--sim", this.dir, ...words])).stdout;
  }

  /** Starts a process, and gives it with the first match in its output. */
  private launch(verb: string, pattern: RegExp, command = [BINARY]) {
    const [program = BINARY, ...words] = command;
    const child = spawn(program, [...words, "--sim", this.dir, verb], { cwd: this.dir });
    const match = new Promise<string>((found, failed) => {
      let output = "";
      const read = (chunk: Buffer) => {
        output += chunk.toString();
        const text = pattern.exec(output)?.[1];
        if (text) found(text);
      };
      child.stdout.on("data", read);
      child.stderr.on("data", read);
      child.on("close", () => failed(new Error(`${verb} has ended: ${output}`)));
    });
    return { child, match };
  }

  /** Returns after the daemon's first run. */
  async startDaemon() {
    const { child, match } = this.launch("daemon", /serving the API on .*?(https:\S+)\s/);
    this.daemon = child;
    this.url = await match;
    await expect(() => this.run("apply")).toPass({ timeout: 60_000 });
  }

  stopDaemon(): Promise<void> {
    return end(this.daemon);
  }

  /** Gives the one-time link. */
  startConsole(command = [BINARY]): Promise<string> {
    const { child, match } = this.launch("console", /(http:\S+)\n/, command);
    this.consoles.push(child);
    return match;
  }

  /** The other user gets a copy of the binary, since the checkout may be closed to them. */
  startConsoleAsUser(): Promise<string> {
    const copy = join(this.dir, "vgpuctl");
    copyFileSync(BINARY, copy);
    return this.startConsole([...OTHER_USER.command, copy]);
  }

  async stopConsoles() {
    await Promise.all(this.consoles.map(end));
  }
}
