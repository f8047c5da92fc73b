import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { defineConfig, type Plugin } from "vite";

function noticeOf(dir: string): string {
  const manifest = readFileSync(join(dir, "package.json"), "utf8");
  const { name, version } = JSON.parse(manifest) as { name: string; version: string };
  const file = readdirSync(dir).find((entry) => /^licen[cs]e/i.test(entry));
  if (!file) throw new Error(`${name} has no licence file`);
  return `${name} ${version}\n\n${readFileSync(join(dir, file), "utf8").trim()}\n`;
}

/** Puts each bundled library's licence in a file for the packages, and in the script for the binary. */
function licenceNotices(): Plugin {
  return {
    name: "licence-notices",
    enforce: "post",
    generateBundle(_, bundle) {
      const script = bundle["console.js"];
      if (script?.type !== "chunk") throw new Error("the bundle has no console.js");
      const dirs = script.moduleIds.flatMap(
        (id) => /^\/.*\/node_modules\/(?:@[^/]+\/)?[^/]+/.exec(id) ?? [],
      );
      const source = [...new Set(dirs)].sort().map(noticeOf).join("\n---\n\n");
      this.emitFile({ type: "asset", fileName: "console-licences.txt", source });
      script.code += `/*!\n${source}*/\n`;
    },
  };
}

// The binary serves exactly index.html, console.js and console.css.
export default defineConfig({
  plugins: [licenceNotices()],
  build: {
    target: "es2022",
    emptyOutDir: true,
    modulePreload: false,
    rollupOptions: { output: { entryFileNames: "console.js", assetFileNames: "console[extname]" } },
  },
});
