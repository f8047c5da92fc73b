// This takes the README's picture, and is no test.

import { join } from "node:path";
import { expect } from "@playwright/test";
import { test } from "./support/fixtures";
import { CHECKOUT } from "./support/host";

import { card, signIn } from "./support/page";

test("the fleet of three simulated hosts", async ({ page, lab }) => {
  const hosts = await lab.startCluster("gpu01", "gpu02", "gpu03");
  const vfs = ["10:00.4", "20:00.4", "10:00.5", "20:00.5", "10:00.6", "20:00.6", "20:00.7"];
  for (const [index, host] of Object.values(hosts).entries()) {
    for (const vf of vfs.slice(0, 7 - 2 * index))
      await host.run("sim", "start-guest", `guest-${vf}`, "--vgpu", `0000:${vf}`);
  }
  await hosts.gpu01.run(
    "request",
    "create",
    "--nodes=3",
    "--size=2",
    "--memory=20GB",
    "--duration=8h",
    "--wait",
  );
  await hosts.gpu02.run("sim", "fault", "xid", "48", "--gpu", "0000:10:00.0");
  await hosts.gpu03.run("cordon", "0000:20:00.0");
  await page.setViewportSize({ width: 1200, height: 900 });
  await signIn(page, hosts.gpu01, "admin");
  await expect(card(page, "Needs attention").getByRole("listitem")).toHaveText([
    /Xid 48/,
    /cordoned/,
  ]);
  await expect(page.getByRole("definition").getByText("15", { exact: true })).toBeVisible();
  await page.mouse.move(0, 0);
  await page.screenshot({ path: join(CHECKOUT, "docs/console.png"), fullPage: true });
});
