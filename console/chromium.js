import { execFileSync } from "node:child_process";
import process from "node:process";

/** The tests and the benchmark use the system's Chromium, or the one that $CHROMIUM names. */
export const launchOptions = {
  executablePath:
    process.env.CHROMIUM ??
    execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic", "--no-proxy-server"],
};
