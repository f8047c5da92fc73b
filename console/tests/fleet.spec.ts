import { expect } from "@playwright/test";
import { test } from "./support/fixtures";
import { MIG_GPU, SLICED_GPU, SPARE_GPU } from "./support/lab";
import { checkLooks } from "./support/looks";
import { button, card, openGpu, openPage, post, signIn } from "./support/page";

test("a reader sees faults arrive, the worst first, each with its remedy", async ({
  page,
  host,
}) => {
  await signIn(page, host, "viewer");
  const attention = card(page, "Needs attention");
  await expect(attention).toContainText("Nothing needs attention.");
  await expect(card(page, "Hosts").getByRole("link")).toHaveCount(4);

  await host.run("cordon", MIG_GPU);
  await host.run("sim", "fault", "xid", "54", "--gpu", SLICED_GPU);
  await host.run("sim", "fault", "xid", "79", "--gpu", SPARE_GPU);
  await expect(attention.getByRole("listitem").filter({ hasText: /Xid|cordoned/ })).toHaveText([
    /40:00.0.*Xid 79.*Remedy: \S/,

    /20:00.0.*Xid 54.*Remedy: \S/,
    /10:00.0.*cordoned.*Remedy: \S/,
  ]);
  await checkLooks(page, "fleet");

  await page.getByLabel("Filter").fill("h100");
  await expect(card(page, "Hosts")).toContainText("No host matches");
  await page.getByLabel("Filter").fill("l40s cordoned");
  await expect(card(page, "Hosts")).toContainText("gpu01");

  await attention.getByRole("link", { name: SPARE_GPU }).first().click();
  await expect(card(page, "Health")).toContainText(/xid-79.*Remedy: \S/);
});

test("a reader sees a GPU's map, guests, load and history, and can change nothing", async ({
  page,
  host,
}) => {
  await host.run(
    "sim",
    "start-guest",
    "instance-01",
    "--vgpu",
    "0000:20:00.4",
    "--project",
    "vision",
    "--instance",
    "render",
  );
  await signIn(page, host, "viewer");
  await openGpu(page, SLICED_GPU);
  await expect(card(page, "Slice map").getByRole("listitem")).toHaveCount(4);
  await expect(card(page, "Guests")).toContainText(/render\s*in project vision, as instance-01/);
  await host.run("sim", "load-guest", "instance-01", "--percent", "64");
  await expect(card(page, "Guests")).toContainText("64%");
  await expect(card(page, "Load")).toContainText("64%");
  await expect(card(page, "Health")).toContainText("The GPU has no fault.");
  await card(page, "History")
    .getByText(/\d+ changes/)
    .click();
  await expect(
    card(page, "History")
      .getByText(/L40S-12Q/)
      .first(),
  ).toBeVisible();
  await expect(page.getByRole("button", { name: /Cordon|Drain|Partition/ })).toHaveCount(0);
  expect((await post(page, host, "viewer", `/v1/gpus/${SLICED_GPU}/cordon`, {})).status()).toBe(
    403,
  );
  await checkLooks(page, "gpu");

  await openGpu(page, MIG_GPU);
  await expect(card(page, "Slice map").getByRole("listitem")).toHaveText([
    /2g.20gb/,
    /2g.20gb/,
    /2g.20gb/,
    /1g.10gb/,
    /unusable/,
  ]);
  await expect(card(page, "Load")).toContainText("There is no reading");

  await openPage(page, "Queue");
  await expect(card(page, "Timeline")).toContainText("No pool is open to you");
  await expect(button(page, "New request")).toHaveCount(0);
});
