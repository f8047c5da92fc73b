import { expect } from "@playwright/test";
import { test } from "./support/fixtures";
import { checkLooks } from "./support/looks";
import { card, download, openPage, post, signIn, signOut } from "./support/page";

test("each role gets the chart and the CSV of the usage that it may see", async ({
  page,
  host,
}) => {
  await signIn(page, host, "alice");
  await openPage(page, "Usage");
  await expect(page.getByText("No usage in this period")).toBeVisible();
  await host.run("sim", "start-guest", "render-1", "--vgpu", "0000:20:00.4");
  for (const client of ["alice", "bob"] as const)
    await expect(
      await post(page, host, client, "/v1/requests", { memory_gb: 10, duration: "1h" }),
    ).toBeOK();

  const seen = [
    { client: "alice", users: ["(others)", "client alice", "guest render-1"] },
    { client: "viewer", users: ["(others)", "guest render-1"] },
    { client: "admin", users: ["client alice", "client bob", "guest render-1"] },
  ] as const;
  const names = card(page, "Totals").locator("td:first-child");
  for (const { client, users } of seen) {
    await signOut(page);
    await signIn(page, host, client);
    await openPage(page, "Usage");
    await expect.poll(async () => (await names.allTextContents()).sort()).toEqual(users);
    const lines = (await download(page, "CSV of totals")).trim().split("\n");
    expect(
      lines
        .slice(1)
        .map((line) => line.split(",")[0])
        .sort(),
    ).toEqual(users);
  }
  await expect(
    card(page, "Device-hours by day").locator("rect:not([height='0'])").first(),
  ).toBeAttached();
  await checkLooks(page, "usage");

  await page.getByLabel("Period").selectOption("Last 24 hours");
  await page.getByLabel("Group by").selectOption("GPU");
  await page.getByLabel("Measure").selectOption("GB-hours");
  await expect(card(page, "GB-hours by hour")).toContainText("gpu01 0000:30:00.0");
  expect(await download(page, "CSV by hour")).toMatch(/^start,host,gpu,device_seconds,/);
});
