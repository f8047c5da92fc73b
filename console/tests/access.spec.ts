import { once } from "node:events";
import { createServer, request, type IncomingMessage } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { expect, type Page } from "@playwright/test";
import { test } from "./support/fixtures";
import { MIG_GPU } from "./support/lab";
import { checkLooks } from "./support/looks";
import { button, card, openLink, signIn, signOut } from "./support/page";

const CORDON_ROUTE = `/v1/gpus/${MIG_GPU}/cordon`;

/** Opens a page of another origin, which frames the console and has a form that would cordon a GPU. */
async function openOtherOrigin(page: Page, origin: string) {
  const server = createServer((_, response) => {
    response.setHeader("Content-Type", "text/html");
    response.end(
      `<iframe src="${origin}/"></iframe><form method="post" action="${origin}${CORDON_ROUTE}"><button>Send</button></form>`,
    );
  }).unref();
  await once(server.listen(0, "127.0.0.1"), "listening");
  await page.goto(`http://127.0.0.1:${(server.address() as AddressInfo).port}/`);
  server.close();
}

/** Calls the console's port as any local program could. Unlike `fetch`, this sends the path as it is. */
async function statusOf(link: string, method: string, path: string, headers = {}) {
  const call = request({
    host: "127.0.0.1",
    port: new URL(link).port,
    method,
    path,
    headers,
  }).end();
  const [response] = (await once(call, "response")) as [IncomingMessage];
  response.resume();
  return response.statusCode;
}

test("the link works once, leaves the address bar, and serves new tabs", async ({
  page,
  host,
  browser,
}) => {
  const link = await openLink(page, host);
  const origin = new URL(link).origin;
  expect(page.url()).toBe(`${origin}/`);
  expect(await page.context().cookies()).toEqual([]);
  await page.goBack();
  expect(page.url()).toBe("about:blank");
  const tab = await page.context().newPage();
  await tab.goto(origin);
  await expect(card(tab, "Hosts")).toContainText("gpu01");

  const other = await browser.newPage();
  await other.goto(origin);
  await expect(other.getByRole("alert")).toContainText(
    /has not opened the console's link.*Remedy: run/,
  );
  await other.goto(link);
  await expect(other.getByRole("alert")).toContainText(/this link has been used.*Remedy: run/);
  await expect(other.getByRole("navigation")).toHaveCount(0);
  await other.close();
});

test("the port refuses a caller without the token, another name, and routes outside the API", async ({
  page,
  host,
}) => {
  const link = await openLink(page, host);
  const token = await page.evaluate(() => localStorage.getItem("vgpuctl-token"));
  const withToken = { Authorization: `Bearer ${token ?? ""}` };
  const withCode = { Authorization: `Bearer ${link.split("=")[1] ?? ""}` };
  expect(await statusOf(link, "GET", "/v1/status", withToken)).toBe(200);
  for (const headers of [{}, withCode, { Authorization: "Bearer " }]) {
    expect(await statusOf(link, "GET", "/v1/status", headers)).toBe(401);
    expect(await statusOf(link, "POST", CORDON_ROUTE, headers)).toBe(401);
    expect(await statusOf(link, "POST", "/console/session", headers)).toBe(401);
  }
  expect(await statusOf(link, "GET", "/", { Host: "other.example" })).toBe(403);
  expect(await statusOf(link, "POST", CORDON_ROUTE, { ...withToken, Host: "other.example" })).toBe(
    403,
  );
  expect(
    await statusOf(link, "POST", CORDON_ROUTE, { ...withToken, Origin: "http://other.example" }),
  ).toBe(403);
  // The daemon has /metrics, so a 404 for it is the console's own.
  for (const route of ["internal/apply", "metrics"]) {
    for (const prefix of ["/", "/v1/../", "/v1/%2e%2e/"])
      expect(await statusOf(link, "GET", prefix + route, withToken)).toBe(404);
  }
  expect(await host.run("status")).not.toContain("cordoned");
});

test("a page of another origin can read nothing, change nothing and frame nothing", async ({
  page,
  host,
}) => {
  const origin = new URL(await openLink(page, host)).origin;
  const token = await page.evaluate(() => localStorage.getItem("vgpuctl-token"));
  const other = await page.context().newPage();
  await openOtherOrigin(other, origin);

  // Even the token is of no use to that page.
  const outcomes = await other.evaluate(
    async ({ origin, route, token }) => {
      const headers = { Authorization: `Bearer ${token ?? ""}` };
      const calls = [
        fetch(`${origin}/v1/status`),
        fetch(`${origin}/v1/status`, { headers }),
        fetch(origin + route, { method: "POST", headers }),
        fetch(origin + route, { method: "POST", mode: "no-cors", credentials: "include" }),
      ];
      return (await Promise.allSettled(calls)).map(({ status }) => status);
    },
    { origin, route: CORDON_ROUTE, token },
  );
  expect(outcomes).toEqual(["rejected", "rejected", "rejected", "rejected"]);
  expect(await other.evaluate(() => localStorage.length)).toBe(0);
  expect(other.frames().map((frame) => frame.url())).not.toContain(`${origin}/`);
  await button(other, "Send").click();
  await expect(other.locator("body")).toContainText("a page of another origin has sent this call");
  expect(await host.run("status")).not.toContain("cordoned");
});

test("the TLS listener asks for a token, which only its tab keeps", async ({ page, host }) => {
  await page.goto(host.url);
  await page.getByLabel("Token").fill("not-the-token-of-any-client");
  await page.keyboard.press("Enter");
  await expect(page.getByRole("alert")).toContainText(/Remedy: \S/);
  await checkLooks(page, "sign-in");
  await signIn(page, host, "viewer");
  await page.reload();
  await expect(card(page, "Hosts")).toBeVisible();
  expect(await page.evaluate(() => [localStorage.length, sessionStorage.length])).toEqual([0, 1]);
  await signOut(page);
  expect(await page.evaluate(() => sessionStorage.length)).toBe(0);
});

test("a client's certificate needs no token, and is of no use to another origin", async ({
  browser,
  host,
}) => {
  const origin = new URL(host.url).origin;
  const certPath = join(host.dir, "tls/operator.pem");
  const keyPath = join(host.dir, "tls/operator.key");
  const context = await browser.newContext({ clientCertificates: [{ origin, certPath, keyPath }] });
  const page = await context.newPage();
  await openOtherOrigin(page, origin);
  await button(page, "Send").click();
  await expect(page.locator("body")).toContainText("another origin");
  expect(await host.run("status")).not.toContain("cordoned");

  await page.goto(host.url);
  await expect(card(page, "Hosts")).toBeVisible();
  await expect(page.getByRole("banner")).toContainText("operator");
  const status = await page.evaluate(
    async (route) => (await fetch(route, { method: "POST" })).status,
    CORDON_ROUTE,
  );
  expect(status).toBe(200);
  expect(await host.run("status")).toContain("cordoned");
  await context.close();
});
