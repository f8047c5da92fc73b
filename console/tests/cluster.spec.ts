import { expect } from "@playwright/test";
import { test } from "./support/fixtures";
import { MIG_GPU } from "./support/lab";
import {
  button,
  card,
  confirm,
  download,
  openGpu,
  openPage,
  signIn,
  signOut,
} from "./support/page";

test("one host's console cordons another's GPU, asks for both hosts, and notices a silent one", async ({
  page,
  lab,
}) => {
  const { gpu01, gpu02 } = await lab.startCluster("gpu01", "gpu02");
  await gpu02.run("sim", "start-guest", "far-away", "--vgpu", "0000:10:00.4");
  await signIn(page, gpu01, "admin");
  const hosts = card(page, "Hosts").getByRole("heading", { level: 3 });
  await expect(hosts).toHaveText(["gpu01", "gpu02"]);
  await openGpu(page, MIG_GPU, "gpu02");
  await expect(card(page, "Slice map")).toContainText("far-away");
  await confirm(page, "Cordon");
  await expect(card(page, "Slice map")).toContainText("cordoned");
  expect(await gpu02.run("status")).toContain("cordoned");
  expect(await gpu01.run("status")).not.toContain("cordoned");

  await signOut(page);
  await signIn(page, gpu01, "alice");
  await openPage(page, "Queue");
  const dialog = page.getByRole("dialog");
  await button(page, "New request").click();
  await dialog.getByLabel("Hosts").fill("2");
  await expect(dialog).toContainText(/It would start now.*on each of 2 hosts/);
  await button(dialog, "Send the request").click();
  await expect(card(page, "Requests")).toContainText("holding");
  await openPage(page, "Usage");
  await expect.poll(() => download(page, "CSV of totals")).toContain("client alice");

  await signOut(page);
  await signIn(page, gpu01, "viewer");
  await gpu02.stopDaemon();
  await expect(
    card(page, "Needs attention").getByRole("listitem").filter({ hasText: "stopped reporting" }),
  ).toContainText(/gpu02.*Remedy: \S/);
  await expect(hosts).toHaveText(["gpu02", "gpu01"]);
});
