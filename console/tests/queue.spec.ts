import { expect, type Locator, type Page } from "@playwright/test";
import { test } from "./support/fixtures";
import { checkLooks } from "./support/looks";
import { button, card, confirm, download, openPage, post, signIn, signOut } from "./support/page";

test("a user sees when a request would start, sends it, extends it and releases it", async ({
  page,
  host,
}) => {
  await host.run("template", "create", "half", "--memory", "40GB", "--duration", "3h");
  await page.goto(await host.startConsoleAsUser());
  await expect(page.getByRole("navigation").getByRole("link")).toHaveText(["Queue", "Usage"]);
  await expect(card(page, "Timeline")).toContainText("No holds, and nothing is waiting");
  const dialog = page.getByRole("dialog");
  const rows = card(page, "Requests").locator("tbody tr");

  await button(page, "New request").click();
  await dialog.getByLabel("Template").selectOption("half");
  await expect(dialog).toContainText(/It would start now.*for 3 h/);
  await expect(dialog.getByLabel("Guest to start")).toContainText("own-vm");
  await button(dialog, "Send the request").click();
  await expect(rows).toHaveText([/half.*holding.*3 h at/]);
  await confirm(page, "Extend request 1", "Extend");
  await expect(rows).toHaveText([/holding.*4 h at/]);

  await button(page, "New request").click();
  await dialog.getByLabel("Duration").fill("3d");
  await expect(dialog.getByRole("alert")).toContainText(/up to 1d.*Remedy: \S/);
  await expect(button(dialog, "Send the request")).toBeDisabled();
  await dialog.getByLabel("Duration").fill("90m");
  await dialog.getByLabel("Memory in GB").fill("80");
  await expect(dialog).toContainText(/It would start in (4 h|3 h \d+ min).*promised/);
  await checkLooks(page, "request");
  await button(dialog, "Send the request").click();
  await expect(card(page, "Timeline").getByRole("img")).toHaveCount(2);
  await expect(card(page, "Timeline").getByRole("img", { name: /^promised/ })).toBeVisible();

  await confirm(page, "Extend request 1", "Extend");
  await expect(dialog.getByRole("alert")).toContainText(/would delay a request.*Remedy: \S/);
  await button(dialog, "Cancel").click();
  await confirm(page, "Release request 1", "Release");
  await expect(rows).toHaveText([/^2 .*holding/]);
  await expect(card(page, "Ended")).toContainText("released");

  await host.run("sim", "start-guest", "of-another", "--vgpu", "0000:20:00.4");
  await openPage(page, "Usage");
  await expect(card(page, "Totals").locator("tbody tr")).toHaveCount(1);
  expect((await download(page, "CSV of totals")).trim().split("\n")).toHaveLength(2);

  await page.goto(new URL("#/fleet", page.url()).href);
  await expect(page.getByRole("heading", { level: 1 })).toHaveText("For readers only");
});

test("a user books ahead and sees only their own, and an administrator releases anyone's", async ({
  page,
  host,
}) => {
  for (const duration of ["5h", "3h", "2h"])
    await expect(await post(page, host, "bob", "/v1/requests", { duration })).toBeOK();
  await signIn(page, host, "alice");
  await openPage(page, "Queue");
  const dialog = page.getByRole("dialog");
  const rows = card(page, "Requests").locator("tbody tr");
  const day = new Date(Date.now() + 2 * 86_400_000).toISOString().slice(0, 10);
  await button(page, "New request").click();
  await dialog.getByLabel("Book from").fill(`${day}T09:30`);
  await expect(dialog).toContainText(/It would start in .*09:30/);
  await button(dialog, "Send the request").click();
  await expect(rows).toHaveText([/alice.*booked.*Promised for .*09:30/]);

  await signOut(page);
  await signIn(page, host, "admin");
  await openPage(page, "Queue");
  await expect(rows).toHaveCount(4);
  await checkLooks(page, "queue");
  await confirm(page, "Release request 2", "Release");
  await expect(card(page, "Ended")).toContainText(/bob.*cancelled/);
});

test("an eviction is announced, a dialog follows its request, and a distant booking takes no room", async ({
  page,
  host,
}) => {
  await host.run(..."template create urgent --duration 1h --priority high --may-evict".split(" "));
  const start_at = new Date(Date.now() + 6 * 86_400_000).toISOString();
  for (const body of [{}, {}, { start_at }])
    await expect(
      await post(page, host, "bob", "/v1/requests", { duration: "2h", ...body }),
    ).toBeOK();
  await signIn(page, host, "admin");
  await openPage(page, "Queue");
  const dialog = page.getByRole("dialog");
  await expect(card(page, "Timeline")).toContainText("Later, from");
  await page.getByLabel("Range").selectOption("Everything");
  await expect(card(page, "Timeline").getByRole("img")).toHaveCount(3);

  await button(page, "New request").click();
  await dialog.getByLabel("Template").selectOption("urgent");
  await expect(dialog).toContainText(/may evict.*It may evict/);
  await expect(button(dialog, "Send, and evict")).toBeEnabled();
  await button(dialog, "Cancel").click();

  await button(page, "Release request 2").click();
  await expect(dialog).toContainText("loses its place");
  await host.run("request", "release", "1");
  await expect(dialog).toContainText("The hold ends");
});

test("a request whose answer was lost is made once, though its dialog is opened again", async ({
  page,
  host,
}) => {
  await signIn(page, host, "alice");
  await openPage(page, "Queue");
  const dialog = page.getByRole("dialog");
  await page.route(
    "**/v1/requests",
    async (route) => {
      await route.fetch();
      await route.abort();
    },
    { times: 1 },
  );
  await confirm(page, "New request", "Send the request");
  await expect(dialog.getByRole("alert")).toContainText("does not answer");
  await button(dialog, "Cancel").click();
  await confirm(page, "New request", "Send the request");
  await expect(dialog).toBeHidden();
  expect(JSON.parse(await host.run("--json", "request", "list"))).toMatchObject({
    requests: [{ id: 1 }],
  });
});

/** Presses Tab until the target has the focus. */
async function tabTo(page: Page, target: Locator) {
  await expect(target).toBeEnabled();
  for (let presses = 0; presses < 40; presses++) {
    if (await target.evaluate((element) => element === document.activeElement)) return;
    await page.keyboard.press("Tab");
  }
  throw new Error("Tab does not lead there");
}

test("the keyboard alone opens a GPU, makes and releases a request, and changes the theme", async ({
  page,
  host,
}) => {
  await page.goto(await host.startConsole());
  const dialog = page.getByRole("dialog");
  const press = async (target: Locator) => {
    await tabTo(page, target);
    await page.keyboard.press("Enter");
  };
  await press(page.getByRole("link", { name: "L40S" }));
  await expect(page.getByRole("heading", { name: "GPU 0000:20:00.0" })).toBeFocused();
  await press(button(page, "Cordon"));
  await expect(button(dialog, "Cancel")).toBeFocused();
  await page.keyboard.press("Escape");
  await expect(button(page, "Cordon")).toBeFocused();

  await press(page.getByRole("link", { name: "Queue" }));
  await press(button(page, "New request"));
  await tabTo(page, dialog.getByLabel("Memory in GB"));
  await page.keyboard.type("20");
  await expect(dialog).toContainText(/It would start now.*20/);
  await page.keyboard.press("Enter");
  await expect(button(page, "New request")).toBeFocused();
  await press(button(page, "Release request 1"));
  await press(button(dialog, "Release"));
  await expect(card(page, "Ended")).toBeVisible();
  await expect(page.getByRole("heading", { name: "Queue" })).toBeFocused();

  await tabTo(page, page.getByLabel("Theme"));
  await page.keyboard.press("End");
  await expect(page.locator("html")).toHaveCSS("color-scheme", "dark");
  await page.reload();
  await expect(page.getByLabel("Theme")).toHaveValue("dark");
  await expect(page.locator("html")).toHaveCSS("color-scheme", "dark");
});
