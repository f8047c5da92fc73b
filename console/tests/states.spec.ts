import { expect } from "@playwright/test";
import { test } from "./support/fixtures";
import { MIG_GPU } from "./support/lab";
import { checkLooks } from "./support/looks";
import { card, openGpu, openLink, openPage } from "./support/page";

test("each page says when it is out of date or cannot load, and recovers by itself", async ({
  page,
  host,
}) => {
  const origin = new URL(await openLink(page, host)).origin;
  const alert = page.getByRole("alert");
  await openGpu(page, MIG_GPU);
  await openPage(page, "Queue");
  await expect(card(page, "Pool lab")).toBeVisible();
  await openPage(page, "Usage");
  await expect(page.getByText("No usage in this period")).toBeVisible();

  await host.stopDaemon();
  const stale = /Out of date.*the daemon is not running.*Remedy: see/;
  await expect(alert).toHaveText([stale]);
  await page.getByLabel("Period").selectOption("Last 7 days");
  await expect(alert).toHaveText([
    /Could not load the usage.*the daemon is not running.*Remedy: see/,
  ]);
  await openPage(page, "Queue");
  await expect(alert).toHaveText([stale]);
  await openGpu(page, MIG_GPU);
  await expect(alert).toHaveText([stale]);
  await openPage(page, "Fleet");
  await expect(alert).toHaveText([stale]);
  await checkLooks(page, "stale");
  await page.reload();
  await expect(alert).toContainText("Could not load the console");

  await host.startDaemon();
  await expect(card(page, "Hosts")).toContainText("gpu01");
  await page.goto(`${origin}/#/gpu/gpu01/0000:99:00.0`);
  await expect(alert).toContainText(/Could not load the GPU.*no GPU of that name.*Remedy: \S/);
  await host.stopConsoles();
  await expect(alert).toContainText(/does not answer.*vgpuctl console/);
});

test("each page says that it is loading", async ({ page, host }) => {
  // These calls are never answered.
  await page.route(/\/v1\/(fleet|gpus|requests|usage)/, () => undefined);
  const origin = new URL(await openLink(page, host)).origin;
  const pages = { fleet: "fleet", queue: "queue", usage: "usage", GPU: `gpu/gpu01/${MIG_GPU}` };
  for (const [what, route] of Object.entries(pages)) {
    await page.goto(`${origin}/#/${route}`);
    await expect(page.getByText(`Loading the ${what}…`)).toBeVisible();
  }
});
