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

test("a month runs between midnights, and its totals are those of the command line", async ({
  page,
  host,
}) => {
  await host.run(..."request create --memory 20GB --duration 1h --wait".split(" "));
  await host.run("request", "release", "1");
  await host.run("request", "wait", "1", "--ended");
  await signIn(page, host, "admin");
  await openPage(page, "Usage");
  expect(await download(page, "CSV of totals")).toBe(await host.run("usage", "--csv"));

  // Summer time ends in this month, in the tests' zone.
  await page.clock.setFixedTime(new Date("2026-11-05T12:00:00Z"));
  const asked = page.waitForRequest(
    /since=2026-09-30T22.*until=2026-10-31T23.*time_zone=Europe%2FBerlin/,
  );
  await page.getByLabel("Period").selectOption("Last month");
  await asked;
  const saved = page.waitForEvent("download");
  await download(page, "CSV of totals");
  expect((await saved).suggestedFilename()).toBe("usage-2026-10-01-to-2026-10-31-by-user.csv");

  await page.getByLabel("Period").selectOption("Between two dates");
  await page.getByLabel("Last day").fill("2020-01-01");
  await expect(page.getByText("a last day that is not before it")).toBeVisible();
  await page.getByLabel("First day").fill("2019-01-01");
  await expect(page.getByText("No usage in this period")).toBeVisible();
});

test("each day has its own bar, also in a period whose first day has 25 hours", async ({
  page,
  host,
}) => {
  await signIn(page, host, "admin");
  // The simulated host has no past, so the test adds rows to its answer. Each day's figure is its date.
  const days = Array.from({ length: 30 }, (_, index) => {
    const date = new Date(Date.UTC(2026, 9, 25 + index));
    return {
      start: `${date.toISOString().slice(0, 10)}T00:00:00+0${index === 0 ? 2 : 1}:00`,
      device_hours: date.getUTCDate(),
    };
  });
  await page.route(/\/v1\/usage/, async (route) => {
    const report = (await (await route.fetch()).json()) as object;
    const rows = days.map((day) => ({ ...day, user: "alice", gb_hours: 0, measured_seconds: 0 }));
    await route.fulfill({ json: { ...report, rows } });
  });
  await page.clock.setFixedTime(new Date("2026-11-23T12:00:00Z"));
  await openPage(page, "Usage");
  await expect(card(page, "Device-hours by day").locator("rect title")).toHaveText(
    days.map(({ device_hours: date }) => new RegExp(`\\b${date}\\b.*, alice: ${date}\\b`)),
  );
  await page.unrouteAll({ behavior: "ignoreErrors" });
});

test("a browser whose time zone the daemon does not know still gets its usage", async ({
  page,
  host,
}) => {
  await host.run(..."request create --memory 20GB --duration 1h --wait".split(" "));
  await signIn(page, host, "admin");
  await page.evaluate(() => {
    const options = { ...Intl.DateTimeFormat().resolvedOptions(), timeZone: "+03:00" };
    Intl.DateTimeFormat.prototype.resolvedOptions = () => options;
  });
  const refused = page.waitForResponse((response) => response.status() === 422);
  await openPage(page, "Usage");
  await refused;
  await expect(card(page, "Totals").locator("td:first-child")).toHaveCount(1);
  expect(await download(page, "CSV by day")).toMatch(/^start,user,/);
});
