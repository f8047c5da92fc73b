import { defineConfig } from "@playwright/test";
import { launchOptions } from "./chromium.js";

// The limits only end a test that hangs. No test depends on how fast the machine is.
export default defineConfig({
  testDir: "tests",
  outputDir: "../target/console",
  fullyParallel: true,
  forbidOnly: true,
  workers: 2,
  reporter: "list",
  timeout: 240_000,
  expect: { timeout: 45_000 },
  use: {
    launchOptions,
    actionTimeout: 45_000,
    ignoreHTTPSErrors: true,
    screenshot: "only-on-failure",
    viewport: { width: 1280, height: 800 },
    timezoneId: "Europe/Berlin",
  },
  projects: [
    { name: "tests", testMatch: "*.spec.ts" },
    { name: "picture", testMatch: "picture.ts" },
  ],
});
