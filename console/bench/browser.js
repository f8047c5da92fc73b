// This script is the browser's half of benches/cluster/console.rs.
//   browser.js fleet LINK HOSTS      prints the seconds until the fleet page is usable, and then how many of them
//                                    were not spent waiting for /v1/fleet
//   browser.js tabs LINK COUNT GPU   opens so many consoles, and prints "ready"; once stdin closes, it prints
//                                    how many calls were answered meanwhile

/* global document, requestAnimationFrame */

import { once } from "node:events";
import { performance } from "node:perf_hooks";
import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";
import { URL } from "node:url";
import { chromium } from "@playwright/test";
import { launchOptions } from "../chromium.js";

/** The browser finishes starting in this time, and the daemon forgets its last summary of the fleet. */
const SETTLE_MS = 3000;

const print = (value) => process.stdout.write(`${value}\n`);

/** Playwright's own waits look only every half second. */
function appearance(page, selector) {
  return page.evaluate(async (wanted) => {
    while (!document.querySelector(wanted)) await new Promise(requestAnimationFrame);
  }, selector);
}

/** The page is usable once it counts every host, and its filter has found the last of them. */
async function timeFleet(page, link, hosts) {
  const last = `host-${hosts - 1}`;
  await sleep(SETTLE_MS);
  const began = performance.now();
  await page.goto(link, { waitUntil: "commit" });
  await appearance(page, ".tile");
  await page.locator("input[type=search]").fill(last);
  await appearance(page, `.tile[href*="/${last}/"]`);
  const seconds = (performance.now() - began) / 1000;
  const counted = Number(await page.locator(".stats .figure").first().textContent());
  if (counted < hosts) throw new Error(`the page has only ${counted} hosts`);
  const waited = await page.evaluate(
    () =>
      performance.getEntriesByType("resource").find(({ name }) => name.endsWith("/v1/fleet"))
        .duration,
  );
  print(seconds);
  print(seconds - waited / 1000);
}

/** The tabs show a GPU, the fleet, the queue and the usage in turn. Headless tabs are all visible, so all poll. */
async function keepTabs(first, link, count, gpu) {
  const routes = [`gpu/${gpu}`, "fleet", "queue", "usage"];
  await first.goto(link);
  await first.locator(".tile").first().waitFor();
  for (let index = 0; index < count; index++) {
    const page = index === 0 ? first : await first.context().newPage();
    await page.goto(new URL(`#/${routes[index % routes.length]}`, link).href);
    await page.locator(".card").first().waitFor();
  }
  let answers = 0;
  first.context().on("response", (response) => {
    if (response.ok()) answers += 1;
  });
  print("ready");
  await once(process.stdin.resume(), "end");
  print(answers);
}

const [mode, link, count, gpu] = process.argv.slice(2);
const browser = await chromium.launch(launchOptions);
try {
  const context = await browser.newContext();
  context.setDefaultTimeout(120_000);
  const measure = mode === "fleet" ? timeFleet : keepTabs;
  await measure(await context.newPage(), link, Number(count), gpu);
} finally {
  await browser.close();
}
