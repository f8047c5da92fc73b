import { expect } from "@playwright/test";
import { test } from "./support/fixtures";
import { SLICED_GPU } from "./support/lab";
import { button, card, download, openGpu, openLink, openPage } from "./support/page";

const MARKUP = "<img src=x onerror=alert(1)><b>";
const FORMULA = "=1+2;=SUM(A1)";

test("names with markup or a formula stay text, in the pages and in the CSV", async ({
  page,
  host,
}) => {
  await host.run("sim", "start-guest", MARKUP, "--vgpu", "0000:20:00.4");
  await host.run("sim", "start-guest", FORMULA, "--vgpu", "0000:20:00.5");
  await host.run(
    "sim",
    "start-guest",
    "instance-01",
    "--vgpu",
    "0000:20:00.6",
    "--project",
    FORMULA,
    "--instance",
    MARKUP,
  );
  // A template cannot have such a name at all, but its model is free text.
  for (const name of [MARKUP, FORMULA])
    await expect(host.run("template", "create", name, "--duration", "1h")).rejects.toThrow(
      "is not a name",
    );
  await host.run("template", "create", "odd", "--duration", "1h", "--model", MARKUP);
  const dialog = page.getByRole("dialog");
  const expectNoElement = () => expect(page.locator("img, b")).toHaveCount(0);

  await openLink(page, host);
  await openGpu(page, SLICED_GPU);
  for (const name of [MARKUP, FORMULA]) {
    await expect(card(page, "Slice map")).toContainText(name);
    await expect(card(page, "Guests")).toContainText(name);
  }
  await button(page, "Drain").click();
  await expect(dialog).toContainText(MARKUP);
  await expectNoElement();
  await button(dialog, "Cancel").click();

  await openPage(page, "Queue");
  await button(page, "New request").click();
  await dialog.getByLabel("Template").selectOption("odd");
  await expect(dialog).toContainText(MARKUP);
  await expect(dialog.getByRole("alert")).toBeVisible();
  await expectNoElement();
  await button(dialog, "Cancel").click();

  await openPage(page, "Usage");
  for (const name of [`guest ${MARKUP}`, `guest ${FORMULA}`, `project ${FORMULA}`])
    await expect(card(page, "Totals")).toContainText(name);
  await expectNoElement();
  const byUser = await download(page, "CSV of totals");
  await page.getByLabel("Group by").selectOption("Project");
  await expect(card(page, "Totals")).toContainText("(no project)");
  const byProject = await download(page, "CSV of totals");
  expect(byUser).toContain(MARKUP);
  expect(byProject).toContain("'=1+2;'=SUM(A1)");
  expect(byUser + byProject).not.toMatch(/(^|[,;])"?[=+@-]/m);
});
