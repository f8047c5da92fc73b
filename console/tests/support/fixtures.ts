import { chmodSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test as base, expect } from "@playwright/test";
import type { SimHost } from "./host";
import { Lab } from "./lab";

export const test = base.extend<{ lab: Lab; host: SimHost }>({
  // eslint-disable-next-line no-empty-pattern -- Playwright reads a fixture's needs from this pattern.
  async lab({}, use) {
    const dir = mkdtempSync(join(tmpdir(), "vgpuctl-console-"));
    // The other user has to reach the daemon's socket.
    process.umask(0o022);
    chmodSync(dir, 0o711);
    const lab = new Lab(dir);
    await use(lab);
    await lab.stop();
    rmSync(dir, { recursive: true });
  },
  async host({ lab }, use) {
    await use(await lab.startHost());
  },
  // Every test fails if its page throws, breaks its security policy, or calls another origin.
  async page({ page }, use) {
    const faults: string[] = [];
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (message) => {
      if (message.text().includes("Content Security Policy")) faults.push(message.text());
    });
    page.on("request", (request) => {
      if (
        !request.isNavigationRequest() &&
        new URL(request.url()).origin !== new URL(page.url()).origin
      )
        faults.push(request.url());
    });
    await use(page);
    expect(faults).toEqual([]);
  },
});
