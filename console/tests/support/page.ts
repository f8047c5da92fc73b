// These steps are what a person does in the console.

import { readFileSync } from "node:fs";
import { expect, type Locator, type Page } from "@playwright/test";
import { tokenOf, type Client, type SimHost } from "./host";

export function button(within: Page | Locator, name: string): Locator {
  return within.getByRole("button", { name, exact: true });
}

export function card(page: Page, name: string): Locator {
  return page.getByRole("region", { name, exact: true });
}

export async function signIn(page: Page, host: SimHost, client: Client) {
  await page.goto(host.url);
  await page.getByLabel("Token").fill(tokenOf(client));
  await button(page, "Sign in").click();
  await expect(button(page, "Sign out")).toBeVisible();
}

export async function signOut(page: Page) {
  await button(page, "Sign out").click();
  await expect(page.getByLabel("Token")).toBeVisible();
}

export async function openLink(page: Page, host: SimHost): Promise<string> {
  const link = await host.startConsole();
  await page.goto(link);
  await expect(page.getByRole("heading", { name: "Fleet" })).toBeVisible();
  return link;
}

export async function openPage(page: Page, name: string) {
  await page
    .getByRole("navigation", { name: "Pages", exact: true })
    .getByRole("link", { name })
    .click();
  await expect(page.getByRole("heading", { level: 1 })).toHaveText(name);
}

export async function openGpu(page: Page, address: string, host = "gpu01") {
  await openPage(page, "Fleet");
  await card(page, "Hosts")
    .getByRole("listitem")
    .filter({ hasText: host })
    .getByRole("link", { name: address })
    .click();
  await expect(card(page, "Slice map")).toBeVisible();
}

/** Opens a dialog, and presses the button that confirms it. */
export async function confirm(page: Page, opener: string, action = opener) {
  await button(page, opener).click();
  await button(page.getByRole("dialog"), action).click();
}

export async function download(page: Page, name: string): Promise<string> {
  const started = page.waitForEvent("download");
  await button(page, name).click();
  return readFileSync(await (await started).path(), "utf8");
}

/** Makes a call as another client than the page's. */
export async function post(page: Page, host: SimHost, client: Client, route: string, data: object) {
  const headers = { Authorization: `Bearer ${tokenOf(client)}` };
  return page.request.post(new URL(route, host.url).href, { headers, data });
}
