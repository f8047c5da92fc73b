import { expect } from "@playwright/test";
import { test } from "./support/fixtures";
import { MIG_GPU, POOL_GPU, SPARE_GPU } from "./support/lab";
import { checkLooks } from "./support/looks";
import { button, card, confirm, openGpu, openPage, signIn } from "./support/page";

test("an administrator cordons, uncordons and drains a GPU", async ({ page, host }) => {
  host.write("etc/nova/nova.conf", "");
  await host.run(
    "sim",
    "start-guest",
    "instance-01",
    "--vgpu",
    "0000:10:00.4",
    "--project",
    "vision",
  );
  await signIn(page, host, "admin");
  await openGpu(page, MIG_GPU);
  const dialog = page.getByRole("dialog");
  await confirm(page, "Cordon", "Cancel");
  expect(await host.run("status")).not.toContain("cordoned");
  await confirm(page, "Cordon");
  await expect(card(page, "Slice map")).toContainText("cordoned");
  expect(await host.run("status")).toContain("cordoned");
  await expect(dialog).toContainText(/Still to do.*nova-compute/);
  await button(dialog, "Close").click();
  await confirm(page, "Uncordon");
  await expect(card(page, "Slice map")).not.toContainText("cordoned");
  await button(dialog, "Close").click();

  await confirm(page, "Drain", "Cordon and drain");
  await expect(dialog).toContainText("The GPU is cordoned.");
  await expect(dialog).toContainText(/These have to leave.*instance-01.*openstack/);
  await checkLooks(page, "drain");
  await host.run("sim", "stop-guest", "instance-01");
  await host.run("sim", "delete-guest", "instance-01");
  await expect(dialog).toContainText("The GPU has no user left.");
  await button(dialog, "Close").click();
  await button(page, "Drain").click();
  await expect(dialog).toContainText(/Nova keeps scheduling onto it.*Still to do.*nova-compute/);
  await button(dialog, "Close").click();
  await expect(card(page, "History")).toContainText("cordon by client admin");

  await openPage(page, "Fleet");
  await openGpu(page, POOL_GPU);
  await confirm(page, "Drain", "Cordon and drain");
  await expect(dialog).toContainText("The GPU is drained.");
  await button(dialog, "Close").click();
  await host.run("pause");
  await expect(page.getByText("vgpuctl is paused on this host")).toBeVisible();
});

test("a partition job shows its plan first, and spares guests and the config's GPUs", async ({
  page,
  host,
}) => {
  await signIn(page, host, "admin");
  await openGpu(page, SPARE_GPU);
  const dialog = page.getByRole("dialog");
  const count = dialog.getByLabel("vGPUs on each GPU");
  await confirm(page, "Partition", "Show the plan");
  await expect(button(dialog, "Apply the plan")).toBeVisible();
  await count.selectOption("4");
  await expect(button(dialog, "Apply the plan")).toHaveCount(0);
  await button(dialog, "Show the plan").click();
  await expect(dialog.getByText(/^Create .*L4-6/)).toHaveCount(4);
  expect(await host.run("status")).not.toContain("L4-6");
  await checkLooks(page, "partition");
  await button(dialog, "Apply the plan").click();
  await expect(dialog).toContainText("The job has succeeded.");
  await button(dialog, "Close").click();
  await expect(card(page, "Guests").getByText(/L4-6/)).toHaveCount(4);

  await host.run("sim", "start-guest", "desk-1", "--vgpu", "0000:40:00.4");
  await button(page, "Partition").click();
  await count.selectOption("2");
  await dialog.getByLabel("GPUs", { exact: true }).selectOption("gpu");
  await button(dialog, "Show the plan").click();
  await expect(dialog).toContainText(/The job cannot run.*desk-1.*Remedy: \S/);
  await expect(button(dialog, "Apply the plan")).toHaveCount(0);
  await button(dialog, "Cancel").click();

  await openGpu(page, MIG_GPU);
  await confirm(page, "Partition", "Show the plan");
  await expect(dialog.getByRole("alert")).toContainText(/config.toml.*Remedy: \S/);
});
